"""The instructions that code may use beyond a processor's baseline, by their names for a compiler."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple


class CpuidBits(NamedTuple):
    """What exported C asks an x86 processor before it uses an extension."""

    basic_features: int = 0  # In ECX of CPUID 1.
    later_features: int = 0  # In EBX of CPUID 7.
    latest_features: int = 0  # In ECX of CPUID 7.
    saved_registers: int = 0  # In XCR0.


class Extension(NamedTuple):
    macro: str  # That a compiler defines when it may use the extension.
    # NumPy detects it by this name, so a machine without a compiler can tell. None if NumPy cannot, or need not.
    detected_as: str | None = None
    cpuid: CpuidBits | None = None  # None if exported C does not use it.


EXTENSIONS = {
    "sse3": Extension("__SSE3__", "SSE3"),
    "ssse3": Extension("__SSSE3__", "SSSE3"),
    "sse4.1": Extension("__SSE4_1__", "SSE41"),
    "sse4.2": Extension("__SSE4_2__", "SSE42"),
    "popcnt": Extension("__POPCNT__", "POPCNT"),
    "avx": Extension("__AVX__", "AVX", CpuidBits(basic_features=1 << 28 | 1 << 27, saved_registers=0b110)),
    "f16c": Extension("__F16C__", "F16C"),
    "fma": Extension("__FMA__", "FMA3", CpuidBits(basic_features=1 << 12)),
    "avx2": Extension("__AVX2__", "AVX2", CpuidBits(later_features=1 << 5)),
    "avxvnni": Extension("__AVXVNNI__"),
    "avx512f": Extension("__AVX512F__", "AVX512F", CpuidBits(later_features=1 << 16, saved_registers=0b11100000)),
    "avx512cd": Extension("__AVX512CD__", "AVX512CD"),
    "avx512vl": Extension("__AVX512VL__", "AVX512VL", CpuidBits(later_features=1 << 31)),
    "avx512bw": Extension("__AVX512BW__", "AVX512BW", CpuidBits(later_features=1 << 30)),
    "avx512dq": Extension("__AVX512DQ__", "AVX512DQ", CpuidBits(later_features=1 << 17)),
    "avx512vnni": Extension("__AVX512VNNI__", "AVX512VNNI", CpuidBits(latest_features=1 << 11)),
    "neon": Extension("__aarch64__"),
    "dotprod": Extension("__ARM_FEATURE_DOTPROD", "ASIMDDP"),
}


def enabled_by(macros: Collection[str]) -> tuple[str, ...]:
    """The extensions of a compiler with these predefined macros."""
    return tuple(name for name, extension in EXTENSIONS.items() if extension.macro in macros)

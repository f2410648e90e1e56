"""The processors that a step can be planned for, and what the source tells a compiler about each."""

from __future__ import annotations

from dataclasses import dataclass, replace

from staticgraph.backends.native.cpu import USUAL_CACHE_BYTES, Cpu, from_macros
from staticgraph.backends.native.toolchain import FLAGS, GCC_FLAGS


@dataclass(frozen=True)
class Processor:
    name: str
    cpu: Cpu | None  # None for that of this machine.
    compiler: str = "cc -O2"
    has_threads: bool = True
    may_have_32_bits: bool = False

    @property
    def is_portable(self) -> bool:
        return self.cpu is not None and self.cpu.portable


def _cpu(*macros: str) -> Cpu:
    return replace(from_macros(macros), cache_bytes=USUAL_CACHE_BYTES)


_WASI = "python -m ziglang cc -target wasm32-wasi -O2 -s -o model.wasm"
PROCESSORS = {
    processor.name: processor
    for processor in (
        Processor("host", None),
        Processor("x86-64-v3", _cpu("__AVX__", "__AVX2__", "__FMA__")),
        Processor("aarch64", _cpu("__aarch64__")),
        Processor("wasm32", _cpu(), _WASI, has_threads=False, may_have_32_bits=True),
        Processor("portable", Cpu(registers=32, portable=True), "cc -std=c11 -O2", False, may_have_32_bits=True),
    )
}

# For each x86 extension, its bits in ECX of CPUID 1, in EBX of CPUID 7, and in XCR0.
_X86_BITS = {
    "avx": (1 << 28 | 1 << 27, 0, 0b110),
    "fma": (1 << 12, 0, 0),
    "avx2": (0, 1 << 5, 0),
    "avx512f": (0, 1 << 16, 0b11100000),
    "avx512dq": (0, 1 << 17, 0),
    "avx512bw": (0, 1 << 30, 0),
    "avx512vl": (0, 1 << 31, 0),
}


def _x86_extensions(cpu: Cpu) -> list[str]:
    return {32: ["avx", "fma", "avx2"][: 3 if cpu.fused_multiply_add else 1], 64: [*_X86_BITS]}.get(
        cpu.vector_bytes, []
    )


def needed_features(cpu: Cpu) -> list[str]:
    """What a load asks an x86 processor for."""
    names = ("BASIC_FEATURES", "LATER_FEATURES", "SAVED_REGISTERS")
    masks = (sum(_X86_BITS[extension][place] for extension in _x86_extensions(cpu)) for place in range(len(names)))
    return [f"#define SG_NEEDS_{name} {mask:#x}u" for name, mask in zip(names, masks, strict=True)]


def compiler_options(cpu: Cpu) -> str:
    """So that a plain ``cc -O2`` builds what the native backend's flags would."""
    flags = (*FLAGS, "-fexcess-precision=standard") if cpu.portable else FLAGS + GCC_FLAGS
    options = [flag.removeprefix("-f") for flag in flags if flag.startswith("-f") and flag != "-fPIC"]
    lines = [
        "#if defined(__clang__)",
        "/* Clang has no pragma for -fno-math-errno, without which no loop with a square root is vectorized. */",
        "float sqrtf(float) __attribute__((const));",
        "double sqrt(double) __attribute__((const));",
        "#define __builtin_sqrtf sqrtf",
        "#define __builtin_sqrt sqrt",
        "#elif defined(__GNUC__)",
        *(f'#pragma GCC optimize("{option}")' for option in options),
        "#endif",
        "#ifdef __GNUC__",
        '#pragma GCC diagnostic ignored "-Wunused-variable" /* An axis of one element leaves its index unread. */',
        "#endif",
        "#ifdef __FAST_MATH__",
        '#error "the kernels count on exact rounding, NaN and infinity: build them without -ffast-math or -Ofast"',
        "#endif",
    ]
    return "\n".join(lines)


def with_instructions(code: str, processor: Processor, cpu: Cpu) -> str:
    """``code`` may use the vector instructions that it was planned for, whatever the compiler's flags."""
    macro, names = ("__wasm__", ["simd128"]) if processor.name == "wasm32" else ("__x86_64__", _x86_extensions(cpu))
    if not names:
        return code
    target = f'target("{",".join(names)}")'

    def by_compiler(clang: str, gcc: str) -> str:
        return f"#if defined({macro}) && defined(__clang__)\n{clang}\n#elif defined({macro})\n{gcc}\n#endif"

    begin = by_compiler(
        f"#pragma clang attribute push(__attribute__(({target})), apply_to = function)",
        f"#pragma GCC push_options\n#pragma GCC {target}",
    )
    return "\n".join([begin, code, by_compiler("#pragma clang attribute pop", "#pragma GCC pop_options")])

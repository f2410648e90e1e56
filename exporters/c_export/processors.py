"""The processors that a step can be planned for, and what the source tells a compiler about each."""

from __future__ import annotations

from dataclasses import dataclass

from staticgraph.backends.native.cpu import Cpu
from staticgraph.backends.native.extensions import EXTENSIONS, CpuidBits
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


_WASI = "python -m ziglang cc -target wasm32-wasi -O2 -s -o model.wasm"
PROCESSORS = {
    processor.name: processor
    for processor in (
        Processor("host", None),
        Processor("x86-64-v3", Cpu(("avx", "fma", "avx2"))),
        Processor("aarch64", Cpu(("neon",))),
        Processor("wasm32", Cpu(), _WASI, has_threads=False, may_have_32_bits=True),
        Processor("portable", Cpu(("portable",)), "cc -std=c11 -O2", False, may_have_32_bits=True),
    )
}


def _x86_extensions(cpu: Cpu) -> dict[str, CpuidBits]:
    return {name: row.cpuid for name, row in EXTENSIONS.items() if name in cpu.features and row.cpuid is not None}


def needed_features(cpu: Cpu) -> list[str]:
    """What a load asks an x86 processor for."""
    needed = _x86_extensions(cpu).values()
    masks = {register: sum(getattr(bits, register) for bits in needed) for register in CpuidBits._fields}
    return [f"#define SG_NEEDS_{register.upper()} {mask:#x}u" for register, mask in masks.items()]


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
    is_wasm = processor.name == "wasm32"
    macro = "__wasm__" if is_wasm else "__x86_64__"
    names = ["simd128"] if is_wasm else list(_x86_extensions(cpu))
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

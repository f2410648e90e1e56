"""The source of an exported step: the native kernels, with static memory and their image as an initializer."""

from __future__ import annotations

import json
import platform
import textwrap
from typing import Any

from staticgraph.backends.native.backend import NativeBackend
from staticgraph.backends.native.contract import Memory
from staticgraph.backends.native.cpu import Cpu
from staticgraph.backends.native.image import Image
from staticgraph.backends.native.source import compose
from staticgraph.backends.native.toolchain import FLAGS, GCC_FLAGS
from staticgraph.backends.native.unit import RUNTIME, Unit
from staticgraph.checkpoint.storage import (
    BLANK_CHECKSUM,
    CHECKSUM_KEY,
    SERVES_KEY,
    VERSION,
    VERSION_KEY,
    escaped,
    header_bytes,
    split,
)
from staticgraph.exporters.c_export.interface import Interface, fill
from staticgraph.ir.program import Access, Buffer, Program
from staticgraph.ir.tensor import Tensor
from staticgraph.runtime.state import Variable

SYSTEM_HEADERS = ("pthread", "sched", "signal", "stdio", "stdlib", "string", "time", "unistd")
# So that a plain `cc -O2` builds what the native backend's flags would.
OPTIONS = [flag.removeprefix("-f") for flag in FLAGS + GCC_FLAGS if flag.startswith("-f") and flag != "-fPIC"]
OPTIMIZE = "\n".join(["#ifndef __clang__", *(f'#pragma GCC optimize("{option}")' for option in OPTIONS), "#endif"])


def _string(data: bytes) -> str:
    """Any bytes as a C literal, in which no text can end the string or form a trigraph."""
    text = [chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in data]
    return "\n    ".join(f'"{"".join(text[start : start + 64])}"' for start in range(0, max(1, len(text)), 64))


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _instructions(cpu: Cpu) -> list[str]:
    """The x86 extensions that the plan counts on."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return []
    fused = ["avx2", "fma"] if cpu.fused_multiply_add else ["avx"]
    return {16: [], 32: fused, 64: [*fused, "avx512f", "avx512vl", "avx512bw", "avx512dq"]}[cpu.vector_bytes]


def _for_instructions(code: str, instructions: list[str]) -> str:
    if not instructions:
        return code
    names = ",".join(instructions)
    begin = f'#pragma clang attribute push(__attribute__((target("{names}"))), apply_to = function)'
    begin += f'\n#elif defined(__x86_64__)\n#pragma GCC push_options\n#pragma GCC target("{names}")'
    end = "#pragma clang attribute pop\n#elif defined(__x86_64__)\n#pragma GCC pop_options"
    clang = "#if defined(__x86_64__) && defined(__clang__)"
    return f"{clang}\n{begin}\n#endif\n{code}\n{clang}\n{end}\n#endif"


class _Memory:
    """Declares each array when it is first named."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.names: dict[Tensor, str] = {}
        self.lines = [f"static char sg_arena[{program.arena_bytes + 1}] __attribute__((aligned(64), unused));"]

    def home(self, node: Tensor) -> str:
        if node not in self.names:
            self.names[node] = name = f"sg_array{len(self.names)}"
            value = "" if isinstance(node, Variable) else f" = {_string(node.op.reference().tobytes())}"
            self.lines.append(f"static char {name}[{node.nbytes + 1}] __attribute__((aligned(64))){value};")
        return self.names[node]

    def start(self, buffer: Buffer) -> str:
        return f"sg_arena + {self.program.offsets[buffer]}" if buffer.home is None else self.home(buffer.home)

    def address(self, access: Access) -> str:
        return self.start(access.buffer) + (f" + {access.offset * access.dtype.itemsize}" if access.offset else "")


def _image(image: Image, memory: _Memory) -> list[str]:
    """Its words, as numbers or as addresses that the linker fills in."""
    words = [f"{{{word}}}" for word in image.words]
    for symbol, places in image.relocations.items():
        for place in places:
            if isinstance(symbol, Unit):
                words[place] = f"{{.function=(void(*)(void)){symbol.symbol}}}"
            else:
                assert not isinstance(symbol, Buffer), "an exported step borrows no array"
                base = f"sg_{symbol.name.lower()}" if isinstance(symbol, Memory) else memory.home(symbol)
                words[place] = f"{{.pointer={base}+{image.words[place]}}}"
    return [
        f"static union {{ sg_int number; void *pointer; void (*function)(void); }} sg_image[{len(words) + 1}] = {{",
        *textwrap.wrap(
            ", ".join([*words, "{0}"]),
            116,
            initial_indent="    ",
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        ),
        "};",
        "static const sg_kernel *const sg_kernels = (const void *)sg_image;\n",
    ]


def _header_texts(header: dict[str, Any]) -> list[str]:
    """The header with a blank checksum, and the texts that loading looks for. No string holds ``,"`` and a letter."""

    def note(key: str, value: str) -> bytes:
        return f",{_compact(key)}:{_compact(value)}".encode()

    blank, checksum = header_bytes(header), note(CHECKSUM_KEY, "")[:-1]
    texts = {
        "header": blank,
        "version": note(VERSION_KEY, str(VERSION)),
        "version_1": note(VERSION_KEY, "1"),
        "checksum_key": checksum,
        "blank_checksum": BLANK_CHECKSUM.encode(),
        "serves_key": note(SERVES_KEY, "")[:-1],
        "serves": note(SERVES_KEY, header["__metadata__"][SERVES_KEY]),
    }
    return [
        f"#define SG_CHECKSUM_AT {blank.index(checksum) + len(checksum)}",
        *(f"static const char sg_{name}[] = {_string(text)};" for name, text in texts.items()),
    ]


def _state_table(interface: Interface, weights: bytes, memory: _Memory) -> list[str]:
    """In the order of the file. Each array is found by the header's text ``before`` and ``after`` its offsets."""
    header, rows = split(weights)[0], []
    stored = {escaped(name): variable for name, variable in interface.step.state.items()}
    for name in sorted(stored, key=lambda name: header[name]["data_offsets"]):
        before, _, after = _compact({name: header[name] | {"data_offsets": [-1]}})[1:-1].rpartition("-1")
        texts = ", ".join(_string(text.encode()) for text in (before, after))
        rows.append(f"    {{{memory.home(stored[name])}, {stored[name].nbytes}, {texts}}},")
    return [
        f"#define SG_ARRAYS {len(rows)}",
        *_header_texts(header),
        "static const struct { char *data; sg_u64 bytes; const char *before, *after; } sg_state[] = {",
        *rows,
        "    {0, 0, 0, 0}};",
    ]


def step_source(interface: Interface, program: Program, backend: NativeBackend, weights: bytes) -> str:
    memory, name = _Memory(program), interface.name
    image = backend.image(program)
    table = _image(image, memory)
    state = _state_table(interface, weights, memory)
    by_name = {x.name: argument for x, argument in zip(interface.step.inputs, interface.inputs, strict=True)}
    feed = [
        f"    memcpy({memory.address(access)}, {by_name[x.name].name}, {x.nbytes});"
        for x, access in program.inputs.items()
        if x.nbytes
    ]
    collect = [
        f"    if ({argument.name}) memcpy({argument.name}, {memory.address(access)}, {node.nbytes});"
        for argument, (node, access) in zip(interface.outputs, program.outputs, strict=True)
        if node.nbytes
    ]
    instructions = _instructions(backend.cpu)
    calls = fill(
        "state.c.in",
        name=name,
        NAME=name.upper(),
        cpu_fits=" && ".join(f'SG_CPU_HAS("{extension}")' for extension in instructions) or 1,
        threads=image.threads,
        step=interface.signature,
        feed="\n".join(feed),
        collect="\n".join(collect),
        setup=program.setup,
        kernels=len(program.kernels),
    )
    return "\n".join(
        [
            f"/* {name}.c: generated by staticgraph. See {name}.h. */",
            "#define _DEFAULT_SOURCE",
            *(f"#include <{header}.h>" for header in SYSTEM_HEADERS),
            f'#include "{name}.h"',
            "#define SG_EXPORT static __attribute__((unused))",
            "#ifdef __x86_64__\n#define SG_CPU_HAS __builtin_cpu_supports\n#else\n#define SG_CPU_HAS(x) 1\n#endif",
            OPTIMIZE,
            _for_instructions(compose([RUNTIME, *image.units], backend.cpu, pragmas=True), instructions),
            *memory.lines,
            f"static char sg_scratch[{image.threads * image.scratch_pitch + 1}] __attribute__((aligned(64), unused));",
            "static sg_i64 sg_fault[2] __attribute__((unused));",
            *state,
            *table,
            calls,
        ]
    )

"""The source of an exported step: the native kernels, with static memory and their tables as initializers."""

from __future__ import annotations

import json
import platform
import textwrap
from collections.abc import Iterable

from staticgraph.backends.native.backend import NativeBackend
from staticgraph.backends.native.cpu import LINE_BYTES, Cpu
from staticgraph.backends.native.executable import RUNTIME, flushes_denormals
from staticgraph.backends.native.launch import Launch
from staticgraph.backends.native.source import compose
from staticgraph.backends.native.toolchain import FLAGS, GCC_FLAGS
from staticgraph.checkpoint.storage import LENGTH_BYTES, VERSION, VERSION_KEY, escaped
from staticgraph.exporters.c_export.interface import Interface, fill
from staticgraph.ir.program import Access, Buffer, Kernel, Program
from staticgraph.ir.tensor import Tensor
from staticgraph.ir.variable import Variable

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


def _listed(kind: str, items: Iterable[object]) -> str:
    return "\n        ".join(textwrap.wrap(f"({kind}[]){{{', '.join(map(str, items)) or 0}}}", 110))


def _kernel(program: Program, kernel: Kernel, launch: Launch, memory: _Memory) -> str:
    members = []
    for slot, part in launch.parts.items():
        args, streams = _listed("void *const", map(memory.address, part.args)), _listed("const long", part.streams)
        members.append(f".{slot} = {{(void (*)(void)){part.unit.symbol}, {args}, {streams}}}")
    members.append(f".params = {_listed('const long', launch.params)}")
    members.append(f".workspace = {'sg_arena' if kernel.workspace is None else memory.start(kernel.workspace)}")
    members.append(".scratch = sg_scratch[0], .scratch_pitch = sizeof *sg_scratch")
    members.append(
        f".fault = sg_fault, .threads = {launch.threads}, .flush = {int(flushes_denormals(program, kernel))}"
    )
    return "    {" + ",\n     ".join(members) + "},"


def _state_table(interface: Interface, weights: bytes, memory: _Memory) -> list[str]:
    """In the order of the file. Each array is found by the header's text ``before`` and ``after`` its offsets."""
    end = LENGTH_BYTES + int.from_bytes(weights[:LENGTH_BYTES], "little")
    header, rows = json.loads(weights[LENGTH_BYTES:end]), []
    stored = {escaped(name): variable for name, variable in interface.step.state.items()}
    for name in sorted(stored, key=lambda name: header[name]["data_offsets"]):
        before, _, after = _compact({name: header[name] | {"data_offsets": [-1]}})[1:-1].rpartition("-1")
        texts = ", ".join(_string(text.encode()) for text in (before, after))
        rows.append(f"    {{{memory.home(stored[name])}, {stored[name].nbytes}, {texts}}},")
    return [
        f"#define SG_ARRAYS {len(rows)}",
        f"static const char sg_header[] = {_string(weights[:end])};",
        "static const struct { char *data; sg_u64 bytes; const char *before, *after; } sg_state[] = {",
        *rows,
        "    {0, 0, 0, 0}};",
    ]


def step_source(interface: Interface, program: Program, backend: NativeBackend, weights: bytes) -> str:
    memory, name = _Memory(program), interface.name
    launches = [launch for launch in backend.launches(program) if launch is not None]
    units = [RUNTIME, *(part.unit for launch in launches for part in launch.parts.values())]
    kernels = [_kernel(program, *pair, memory) for pair in zip(program.kernels, launches, strict=True)]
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
    threads = max((launch.threads for launch in launches), default=1)
    scratch = max(LINE_BYTES, backend.scratch_pitch(program))
    calls = fill(
        "state.c.in",
        name=name,
        NAME=name.upper(),
        version=_string(_compact({VERSION_KEY: str(VERSION)})[1:-1].encode()),
        cpu_fits=" && ".join(f'SG_CPU_HAS("{extension}")' for extension in instructions) or 1,
        threads=threads,
        step=interface.signature,
        feed="\n".join(feed),
        collect="\n".join(collect),
        setup=program.setup,
        kernels=len(kernels),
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
            _for_instructions(compose(units, backend.cpu, pragmas=True), instructions),
            *memory.lines,
            f"static char sg_scratch[{threads}][{scratch}] __attribute__((aligned(64), unused));",
            "static sg_i64 sg_fault[2];",
            *state,
            "static const sg_kernel sg_kernels[] = {",
            *kernels,
            "    {.params = 0}};\n",
            calls,
        ]
    )

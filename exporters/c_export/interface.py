"""What the user of exported C reads: the header, and a program that shows how to call it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from staticgraph.exporters.c_export.planning import Export
from staticgraph.exporters.c_export.text import fill
from staticgraph.ir.dtypes import HALVES, DType, is_float
from staticgraph.ir.sizes import evaluate
from staticgraph.ir.tensor import Tensor
from staticgraph.runtime.step import Step

FLOAT_TYPES = {
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    "float32": "float",
    "float64": "double",
    "bool": "uint8_t",
}


class Argument(NamedTuple):
    name: str  # Only letters, digits and underscores of the user's own name get into C.
    dtype: DType
    shape: str  # For a comment.
    elements: int  # At most.

    @property
    def kind(self) -> str:
        return FLOAT_TYPES.get(self.dtype.name, f"{self.dtype.name}_t")


class NamedSize(NamedTuple):
    name: str
    low: int
    high: int

    @property
    def is_free(self) -> bool:
        return self.low < self.high


def _identifier(role: str, place: int, label: str | None) -> str:
    return "_".join([f"{role}{place}", *re.findall(r"[A-Za-z0-9]+", label or "")])[:48]


def _shape_text(x: Tensor, fixed: Mapping[str, int] | None) -> str:
    """It holds nothing that could end a comment."""
    shape = x.shape if fixed is None else [evaluate(size, fixed) for size in x.shape]
    text = f"({', '.join(map(str, shape))}{',' * (x.ndim == 1)})"
    return re.sub(r"[^\w ()+\-*/%,]", "_", text, flags=re.ASCII).replace("*/", "* /").replace("/*", "/ *")


def _listed(parts: Mapping[str, int]) -> str:
    return "\n".join(f" * {nbytes:10}  {part}" for part, nbytes in parts.items())


class Interface:
    def __init__(self, name: str, step: Step, export: Export) -> None:
        self.name, self.export = name, export
        bounds = dict(zip(step.size_names, export.bounds, strict=True))
        self.sizes = [NamedSize(_identifier("size", place, own), *bounds[own]) for place, own in enumerate(bounds)]
        self.free_sizes = [size for size in self.sizes if size.is_free]
        fixed = None if self.free_sizes else {own: low for own, (low, _) in bounds.items()}
        names = [_identifier("in", place, x.name) for place, x in enumerate(step.inputs)]
        names += [_identifier("out", place, label) for place, label in enumerate(step.output_names)]
        arguments = [
            Argument(name, x.dtype, _shape_text(x, fixed), nbytes // x.dtype.itemsize)
            for name, x, nbytes in zip(names, step.inputs + step.outputs, export.needs.arguments, strict=True)
        ]
        self.inputs, self.outputs = arguments[: len(step.inputs)], arguments[len(step.inputs) :]

    @property
    def signature(self) -> str:
        parameters = [f"long {size.name}" for size in self.free_sizes]
        parameters += [f"const {a.kind} *{a.name}" for a in self.inputs]
        parameters += [f"{a.kind} *{a.name}" for a in self.outputs]
        return f"int {self.name}_step({', '.join(parameters) or 'void'})"

    @property
    def command(self) -> str:
        libraries = "-lm -pthread" if self.export.threads > 1 else "-lm"
        return f"{self.export.processor.compiler} main.c {self.name}.c {libraries}"

    def _macro(self, argument: Argument | NamedSize, suffix: str) -> str:
        return f"{self.name}_{argument.name}_{suffix}".upper()

    def _count(self, argument: Argument) -> str:
        return self._macro(argument, "count")

    def header(self, macros: str) -> str:
        counts = (
            f"#define {self._count(a)} {a.elements} /* {a.dtype} {a.shape} */" for a in self.inputs + self.outputs
        )
        return fill(
            "header.h.in",
            self.name,
            processor=self.export.processor.name,
            sizes=macros + self._bounds(),
            counts="\n".join(counts),
            saved_bytes=self.export.saved.nbytes,
            step=self.signature,
            own=self._own_declarations(),
        )

    def _bounds(self) -> str:
        lines = [
            f"#define {self._macro(size, end)} {value}\n"
            for size in self.free_sizes
            for end, value in (("min", size.low), ("max", size.high))
        ]
        return "".join(["/* The bounds of the sizes that the step takes. */\n", *lines, "\n"]) if lines else ""

    def _own_declarations(self) -> str:
        if (footprint := self.export.footprint) is None:
            return fill("hosted.h.in", self.name)
        ram, flash = footprint.ram, footprint.flash(4)
        return fill(
            "portable.h.in",
            self.name,
            ram=sum(ram.values()),
            ram_parts=_listed(ram),
            stack=footprint.stack,
            flash=sum(flash.values()),
            flash_parts=_listed(flash),
            wide_flash=sum(footprint.flash(8).values()),
        )

    def main(self) -> str:
        every = self.inputs + self.outputs
        arrays = [f"static {a.kind} {a.name}[{self._count(a)}{' + 1' * (not a.elements)}];" for a in every]
        lines = []
        for place, a in enumerate(self.inputs):
            read = f"fread({a.name}, sizeof *{a.name}, {self._count(a)}, files[{place}])"
            lines.append(f"if (argc > 1 && {read} != {self._count(a)}) break;")
            if is_float(a.dtype) and a.dtype not in HALVES:
                noise = f"{a.name}[i] = rand() / (RAND_MAX + 1.0);"
                lines.append(f"for (long i = 0; argc <= 1 && i < {self._count(a)}; i++) {noise}")
        sizes = [str(size) for size, own in zip(self.export.largest, self.sizes, strict=True) if own.is_free]
        call = f"{self.name}_step({', '.join(sizes + [a.name for a in every])})"
        lines += [f'if ({call}) return fail("an index or a label is out of range", "");', 'printf("step %ld", step);']
        for a in self.outputs:
            lines.append(f'printf("  {a.name}{" (bits)" * (a.dtype in HALVES)}");')
            lines.append(f'for (long i = 0; i < {min(a.elements, 10)}; i++) printf(" %.9g", (double){a.name}[i]);')
        body = "\n".join(f"        {line}" for line in lines)
        loads = not self.export.processor.is_portable
        return fill(
            "main.c.in",
            self.name,
            build=self.command,
            inputs=len(self.inputs),
            arrays="\n".join(arrays),
            start=fill("main_load.c.in", self.name) if loads else "",
            load='    if (load(argc ? argv[0] : "")) return 1;' if loads else "",
            body=body,
        )

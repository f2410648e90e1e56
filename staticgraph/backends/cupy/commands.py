"""What a kernel of the plan becomes on the GPU: launches of CUDA kernels, and calls of cuBLAS."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from importlib import resources
from typing import NamedTuple, TypeAlias

from staticgraph.ir.dtypes import INT64
from staticgraph.ir.program import Access, Buffer

BLOCK = 256  # The threads of every block.
SCRATCH = Buffer(0)  # Stands for the workspace of the kernel at hand, which is planned only once its size is known.
FLAG = Access(Buffer(16), INT64, (2,), (1,))  # Stands for the program's record of a bad index.


class Launch(NamedTuple):
    name: str
    text: str  # CUDA that defines it, after the prelude.
    blocks: int
    args: tuple[Access | int, ...]  # Each is a pointer or an sg_i64.


class Gemm(NamedTuple):
    """``c = a @ b`` or ``c += a @ b``, for stacks of matrices that each lie by rows or by columns."""

    a: Access
    b: Access
    c: Access
    accumulate: bool = False


Command: TypeAlias = Launch | Gemm


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@functools.cache
def kernel_file(name: str) -> str:
    return (resources.files(__package__) / "kernels" / name).read_text(encoding="utf-8")


def compose(texts: Iterable[str]) -> str:
    """One text that compiles."""
    return "\n".join([f"#define SG_BLOCK {BLOCK}", kernel_file("prelude.cuh"), *dict.fromkeys(texts)])

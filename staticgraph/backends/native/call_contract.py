"""The structs of call.h. Unlike those of contract.py, no export needs them."""

from __future__ import annotations

from typing import Annotated, TypeAlias

from staticgraph.backends.native.contract import Address
from staticgraph.backends.native.record import Longs, Record

Object: TypeAlias = Annotated[int, "void *{}"]  # The ``id`` of something that Python keeps alive.


class Api(Record):
    """What call.h uses of CPython and NumPy. It is passed in, so that saved code is tied to no release of either."""

    header_bytes: int  # Of an object. Its type is the last word.
    array_type: Object
    byte_dtype: Object
    new_array: Annotated[int, "void *(*{})(void *, void *, int, const sg_int *, const sg_int *, void *, int, void *)"]
    new_function: Annotated[int, "void *(*{})(const void *, void *, void *)"]
    length: Annotated[int, "sg_int (*{})(void *)"]  # Of a tuple.
    item: Annotated[int, "void *(*{})(void *, sg_int)"]
    append: Annotated[int, "int (*{})(void *, void *)"]
    list_item: Annotated[int, "void *(*{})(void *, sg_int)"]
    compare: Annotated[int, "int (*{})(void *, void *, int)"]
    to_int: Annotated[int, "sg_int (*{})(void *)"]
    from_int: Annotated[int, "void *(*{})(sg_int)"]
    hold: Annotated[int, "void (*{})(void *)"]
    drop: Annotated[int, "void (*{})(void *)"]
    clear_error: Annotated[int, "void (*{})(void)"]
    release_gil: Annotated[int, "void *(*{})(void)"]
    take_gil: Annotated[int, "void (*{})(void *)"]


class Passed(Record):
    """An input or a result. Both are dense and row-major."""

    dtype: Object
    item_bytes: int
    axes: int
    shape: Longs
    buffer: Annotated[Address, "char *{}"]
    offset: int  # In elements.
    users: Longs  # If the caller's array can stand in for it: each word that points into it, and the offset. Then -1.


class Call(Record):
    image: Annotated[Address, "void *{}"]
    setup: int
    end: int
    inputs: int
    results: int
    passed: Annotated[list[int], "const sg_passed *{}"]
    grids: Longs


class Gate(Record):
    """The arguments that a program takes unchecked. Its sizes follow from theirs."""

    call: Annotated[int, "const sg_call *{}"]
    arguments: int
    signature: Annotated[int, "const sg_int *{}"]  # The dtype, the axes and the shape of each. ~n is the named size n.
    used: Annotated[int, "const sg_int *{}"]  # The argument for each input.
    names: int
    sizes: Annotated[int, "sg_i64 *{}"]  # Those that the image is filled for, and room for the next.
    formulas: Annotated[int, "const void *{}"]
    values: Annotated[int, "sg_i64 *{}"]
    patches: Annotated[int, "const void *{}"]

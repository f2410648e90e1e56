"""Attention layers on ``(batch, time, size)``, and the cache that they decode with."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import ArgumentError, DTypeError, ShapeError
from staticgraph.functions.attention import attention_mask
from staticgraph.functions.checks import Operand, at_least, floats, integers, share
from staticgraph.functions.indexing import run_from
from staticgraph.ir.dtypes import BOOL, INT64
from staticgraph.ir.sizes import Dim
from staticgraph.ir.tensor import Tensor
from staticgraph.nn.dense import Dense
from staticgraph.nn.module import Module
from staticgraph.nn.normalization import LayerNormalization, RMSNormalization
from staticgraph.ops.cast import expect
from staticgraph.ops.indexing import CheckIndex, Put
from staticgraph.ops.leaves import as_tensor
from staticgraph.ops.updates import Replacement
from staticgraph.runtime.state import Variable, write_variables

NORMS = {"layer": LayerNormalization, "rms": RMSNormalization}


def _count(where: str, name: str, value: Any) -> int:
    return at_least(where, name, value, 1)


class KeyValueCache:
    """The keys and values of up to ``length`` tokens, for every layer that is called with it.

    Each call of a compiled function appends its tokens in place, and moves ``position``, a state, past them.

    Assign to ``position.value`` to go back; what the cache holds beyond that position reaches no result. For prompts of
    different lengths, pad on the left, and pass a ``mask`` over all the cache's places. The cache is state, so it is
    exported with a function, and several functions may share it. A layer can use one cache once in a function, and not
    inside ``sg.scan``.
    """

    def __init__(self, length: int, batch: int = 1) -> None:
        self.length, self.batch = _count("KeyValueCache", "length", length), _count("KeyValueCache", "batch", batch)
        self._stored: dict[tuple[Module | None, str], Variable] = {}
        self._ends: dict[Dim, Tensor] = {}
        self.position = self._state(None, "position", (), INT64)

    def _state(self, layer: Module | None, role: str, shape: tuple[Any, ...], dtype: Any) -> Variable:
        if (layer, role) not in self._stored:
            self._stored[layer, role] = Variable(np.broadcast_to(np.zeros((), dtype), shape))
            self._stored[layer, role].role = f"cache.{role}"
        return self._stored[layer, role]

    def reset(self) -> None:
        """Forget all tokens."""
        write_variables({state: np.zeros(state.dims, state.dtype) for state in self._stored.values()})

    def positions(self, time: Dim) -> Tensor:
        """Those of a call's ``time`` tokens. A call whose tokens do not fit raises ``sg.BoundsError``."""
        return run_from(f"KeyValueCache of length {self.length}", self.position, time, self.length)

    def _appended(self, layer: Module, role: str, new: Tensor) -> Tensor:
        """All that is stored, once ``new`` of ``(batch, heads, time, width)`` is."""
        _, heads, time, width = new.shape
        new = expect(new, (self.batch, heads, time, width), f"KeyValueCache of batch {self.batch}: the new {role}")
        state = self._state(layer, role, (self.batch, heads, self.length, width), new.dtype)
        stored = Put(2)(state, self.positions(time), new)
        end = self._ends.setdefault(time, self.position + time)  # One tensor, so that the layers' updates are one.
        return Replacement()(Replacement()(stored, state, stored), self.position, end)


class MultiHeadAttention(Module):
    """The ``Dense`` layers ``query``, ``key``, ``value`` and ``output`` around ``F.scaled_dot_product_attention``.

    Keys and values have ``kv_heads`` heads. ``rotary`` is true, or the base, for ``F.rotary_embedding``.
    """

    def __init__(
        self,
        size: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_size: int | None = None,
        causal: bool = False,
        rotary: bool | float = False,
        dropout: float = 0.0,
        nobias: bool = False,
        dtype: Any = "float32",
    ) -> None:
        where = "MultiHeadAttention"
        self.size, self.heads = _count(where, "size", size), _count(where, "heads", heads)
        self.kv_heads = _count(where, "kv_heads", heads if kv_heads is None else kv_heads)
        if heads % self.kv_heads:
            raise ShapeError(f"{where}: got heads={heads} and kv_heads={kv_heads}, expected a multiple in heads")
        if head_size is None and size % heads:
            raise ShapeError(f"{where}: got size={size} and heads={heads}, expected a multiple in size, or head_size")
        self.head_size = _count(where, "head_size", size // heads if head_size is None else head_size)
        self.causal, self.rotary, self.dropout = causal, rotary, share(where, "dropout", dropout)
        dense = functools.partial(Dense, nobias=nobias, dtype=dtype)
        self.query = dense(size, heads * self.head_size)
        self.key, self.value = (dense(size, self.kv_heads * self.head_size) for _ in range(2))
        self.output = dense(heads * self.head_size, size)

    def _sequence(self, name: str, given: Operand) -> Tensor:
        x = floats("MultiHeadAttention", given)
        if x.ndim != 3:
            raise ShapeError(f"MultiHeadAttention: got {name} of shape {x.shape}, expected (batch, time, {self.size})")
        return x

    def _by_heads(self, x: Tensor, heads: int) -> Tensor:
        return F.transpose(F.reshape(x, (*x.shape[:2], heads, self.head_size)), (0, 2, 1, 3))

    def _turned(self, x: Tensor, positions: Any) -> Tensor:
        if positions is not None and (positions := as_tensor(positions, "MultiHeadAttention")).ndim == 2:
            positions = positions[:, None]
        return F.rotary_embedding(x, positions, base=10000.0 if self.rotary is True else self.rotary)

    def forward(
        self,
        x: Operand,
        memory: Operand | None = None,
        *,
        mask: Operand | None = None,
        lengths: Operand | None = None,
        cache: KeyValueCache | None = None,
        positions: Operand | None = None,
    ) -> Tensor:
        """x attends to itself, or to ``memory``, whose rows end at ``lengths``.

        ``mask`` is ``(queries, keys)``, or broadcasts to ``(batch, heads, queries, keys)``. With a cache, the keys are
        all its places. ``positions``, of ``(time,)`` or ``(batch, time)``, replaces the count for ``rotary``.

        Whatever the padding beyond ``lengths`` holds, even NaN, reaches no value or gradient. A mask of three axes is
        refused, since its first could be the batch or the heads.
        """
        x = self._sequence("x", x)
        source = x if memory is None else self._sequence("memory", memory)
        if cache is not None and not isinstance(cache, KeyValueCache):
            raise DTypeError(f"MultiHeadAttention: got {type(cache).__name__} as cache, expected an nn.KeyValueCache")
        if memory is not None and (cache is not None or self.rotary):
            raise ArgumentError("MultiHeadAttention: got memory, but a cache and rotary positions are for x alone")
        if positions is not None and not self.rotary:
            raise ArgumentError("MultiHeadAttention: got positions, which only a layer with rotary=True uses")
        if lengths is not None and cache is not None:
            raise ArgumentError("MultiHeadAttention: got lengths and a cache; pad on the left, and pass a mask")
        visible = None
        if lengths is not None:
            source, inside = _without_padding(source, lengths)
            x, visible = source if memory is None else x, inside[:, None, None]
        q = self._by_heads(self.query(x), self.heads)
        k, v = (self._by_heads(layer(source), self.kv_heads) for layer in (self.key, self.value))
        places = None if cache is None else cache.positions(x.shape[1])
        if self.rotary:
            q, k = (self._turned(part, places if positions is None else positions) for part in (q, k))
        if cache is not None and places is not None:
            k, v = cache._appended(self, "keys", k), cache._appended(self, "values", v)
            last = places[:, None] if self.causal else cache.position + (x.shape[1] - 1)
            visible = F.arange(cache.length, dtype=INT64) <= last
        causal, dropout = self.causal and cache is None, self.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, _joined(mask, visible), causal=causal, dropout=dropout)
        y = F.transpose(y, (0, 2, 1, 3))
        result: Tensor = self.output(F.reshape(y, (*y.shape[:2], self.heads * self.head_size)))
        return result


def _without_padding(x: Tensor, given: Operand) -> tuple[Tensor, Tensor]:
    """x with zeros in place of whatever the padding holds, even NaN; and where its rows are, as ``(batch, time)``."""
    where, time = "MultiHeadAttention", x.shape[1]
    lengths = expect(integers(where, given, "lengths"), x.shape[:1], f"{where}: lengths")
    inside = F.arange(time, dtype=lengths.dtype) < CheckIndex(0, time + 1, f"{where}: length")(lengths)[:, None]
    return F.where(inside[..., None], x, 0), inside


def _joined(given: Operand | None, visible: Tensor | None) -> Tensor | None:
    """The user's mask, with nothing else to attend to than what is ``visible``."""
    if given is None:
        return visible
    mask = attention_mask("MultiHeadAttention", given)
    if mask.ndim == 3:
        raise ShapeError(
            f"MultiHeadAttention: got a mask of {mask.shape}, whose first axis could be the batch or the heads; "
            "expected (queries, keys), or four axes that broadcast to (batch, heads, queries, keys)"
        )
    if visible is None:
        return mask
    return mask & visible if mask.dtype == BOOL else F.where(visible, mask, -np.inf)


class TransformerBlock(Module):
    """Self-attention, then a network of one hidden layer, each with a norm and a residual connection.

    ``hidden`` defaults to ``4 * size``. ``norm`` is ``"layer"`` or ``"rms"``. Without ``norm_first`` the norms follow
    the sums, as in BERT. With ``gated`` the hidden layer is ``activation(gate(x)) * up(x)``, as in Llama.
    Other options, and those of a call, are those of ``MultiHeadAttention``.

    Its parts are ``attention``, ``up``, ``down``, ``norm1`` and ``norm2``. A call takes no ``memory``. These options
    give the blocks of well-known models:

    - GPT has ``causal=True``.
    - BERT has ``norm_first=False``, and is called with ``lengths``.
    - Llama has ``causal=True``, ``rotary=True``, ``kv_heads``, ``norm="rms"``, ``activation=F.silu``, ``gated=True``
      and ``nobias=True``.
    """

    def __init__(
        self,
        size: int,
        heads: int,
        hidden: int | None = None,
        *,
        norm: str = "layer",
        norm_first: bool = True,
        eps: float = 1e-5,
        activation: Callable[[Tensor], Tensor] = F.gelu,
        gated: bool = False,
        dropout: float = 0.0,
        nobias: bool = False,
        dtype: Any = "float32",
        **options: Any,
    ) -> None:
        if norm not in NORMS:
            raise ArgumentError(f"TransformerBlock: got norm={norm!r}, expected 'layer' or 'rms'")
        if not callable(activation):
            raise DTypeError(f"TransformerBlock: got activation={activation!r}, expected a function such as F.gelu")
        self.attention = MultiHeadAttention(size, heads, dropout=dropout, nobias=nobias, dtype=dtype, **options)
        self.norm1, self.norm2 = (NORMS[norm](size, eps, dtype=dtype) for _ in range(2))
        hidden = _count("TransformerBlock", "hidden", 4 * size if hidden is None else hidden)
        dense = functools.partial(Dense, nobias=nobias, dtype=dtype)
        self.gate = dense(size, hidden) if gated else None
        self.up, self.down = dense(size, hidden), dense(hidden, size)
        self.norm_first, self.activation, self.dropout = norm_first, activation, dropout

    def _network(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.up(x)) if self.gate is None else self.activation(self.gate(x)) * self.up(x)
        result: Tensor = self.down(hidden)
        return result

    def forward(self, x: Operand, **options: Any) -> Tensor:
        h = floats("TransformerBlock", x)
        if options.get("memory") is not None:
            raise ArgumentError("TransformerBlock: got memory, but it attends to x alone; add a MultiHeadAttention")
        if options.get("lengths") is not None and h.ndim == 3:
            h, _ = _without_padding(h, options["lengths"])
        parts: list[Callable[[Tensor], Tensor]] = [functools.partial(self.attention, **options), self._network]
        for norm, part in zip((self.norm1, self.norm2), parts, strict=True):
            h = h + F.dropout(part(norm(h) if self.norm_first else h), self.dropout if self.training else 0)
            h = h if self.norm_first else norm(h)
        return h

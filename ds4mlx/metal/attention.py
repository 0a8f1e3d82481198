"""Attention over packed rows, each of which is both key and value for every head."""

from __future__ import annotations

from functools import reduce

import mlx.core as mx

from ds4mlx.metal.op import Op
from ds4mlx.metal.packing import rotate
from ds4mlx.metal.tiles import tiled
from ds4mlx.quant.rows import Rows, unpack

SELECTION_UNIT = 512
"""A selection whose width follows the context is padded to a multiple of this. Whole units of padding change no bit."""


def attend(
    q: mx.array,
    turn: mx.array,
    recent: mx.array,
    selected: mx.array | None,
    window: Rows,
    table: Rows | None,
    sink: mx.array,
    query_eps: float | None,
) -> mx.array:
    """One softmax over the `recent` rows of `window`, the `selected` rows of `table` and a sink with no value.

    q and the result are [rows, heads * width]; the row lists are int32 [rows, ·], where -1 is no row; `sink` is float32
    [heads]. Each head of q is normed, if there is a `query_eps`, and rotated by `turn`; each output is rotated back.
    """

    def tile(q: mx.array, turn: mx.array, recent: mx.array, selected: mx.array | None) -> mx.array:
        heads = mx.unflatten(q, 1, (len(sink), -1)).astype(mx.float32)
        if query_eps is not None:
            heads = mx.fast.rms_norm(heads, None, query_eps)
        heads = rotate(heads, turn) * heads.shape[2] ** -0.5
        lists = [(window, recent)]
        if table is not None and selected is not None:
            lists += [(table, selected[:, i : i + SELECTION_UNIT]) for i in range(0, selected.shape[1], SELECTION_UNIT)]
        rows = [_gather(source, ids) for source, ids in lists]
        logits = [
            mx.where(ids[:, None] >= 0, heads @ keys.swapaxes(1, 2), -mx.inf)
            for keys, (_, ids) in zip(rows, lists, strict=True)
        ]
        peak = reduce(mx.maximum, (part.max(axis=2, keepdims=True) for part in logits), sink[:, None])
        total, output = mx.exp(sink[:, None] - peak), mx.array(0.0)
        for part, values in zip(logits, rows, strict=True):
            shares = mx.exp(part - peak)
            total, output = total + shares.sum(axis=2, keepdims=True), output + shares @ values
        return rotate(output / total, turn, back=True).flatten(1).astype(q.dtype)

    listed = recent.shape[1] + (0 if selected is None else selected.shape[1])
    return tiled(tile, 4 * max(listed * window.format.width, q.shape[1]), q, turn, recent, selected)


def _gather(source: Rows, ids: mx.array) -> mx.array:
    """float32 [*ids.shape, width], unpacking whichever is smaller: the source or the gathered rows."""
    ids = mx.maximum(ids, 0)
    if ids.size > len(source.data):
        return unpack(source.data, source.format)[ids]
    return unpack(source.data[ids], source.format)


ATTEND = Op(attend, row_args=4)

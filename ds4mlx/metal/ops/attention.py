"""Attention over packed rows, each of which is both key and value for every head."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS, Config
from ds4mlx.metal.examples import RandomInputs
from ds4mlx.metal.launch import MOST_THREADS, Constant, Launch, Launcher, Shape, spread
from ds4mlx.metal.op import PREFILL_ROWS, Arguments, Op
from ds4mlx.metal.ops.packing import format_constants, rotate
from ds4mlx.metal.tiles import invariant, tiled
from ds4mlx.quant.rows import RowFormat, Rows, attention_formats, dots, unpack

SELECTION_UNIT = 512
"""A selection whose width follows the context is padded to a multiple of this. Whole units of padding change no bit."""

_SPLIT = 64  # entries of a row list for each threadgroup of a step


def attend(
    q: mx.array,
    cos_sin: mx.array,
    window_indices: mx.array,
    topk_indices: mx.array | None,
    window: Rows,
    table: Rows | None,
    sink: mx.array,
    query_eps: float | None,
) -> mx.array:
    """One softmax over `window[window_indices]`, `table[topk_indices]` and a sink with no value.

    q and the result are [rows, heads * width]; the row lists are int32 [rows, ·], where -1 is no row; `sink` is float32
    [heads]. Each head of q is normed, if there is a `query_eps`, and rotated by `cos_sin`; each output is rotated back.
    """

    def tile(q: mx.array, cos_sin: mx.array, window_indices: mx.array, topk_indices: mx.array | None) -> mx.array:
        heads = mx.unflatten(q, 1, (len(sink), -1)).astype(mx.float32)
        if query_eps is not None:
            heads = mx.fast.rms_norm(heads, None, query_eps)
        heads = rotate(heads, cos_sin) * heads.shape[2] ** -0.5
        lists = [(window, window_indices)]
        if table is not None and topk_indices is not None:
            lists += [
                (table, topk_indices[:, i : i + SELECTION_UNIT])
                for i in range(0, topk_indices.shape[1], SELECTION_UNIT)
            ]
        formats = [source.format for source, _ in lists]
        listed = [array for source, ids in lists for array in (_gather(source, ids), ids[:, None] >= 0)]
        output = invariant(partial(_weighted_values, sink, formats), heads, *listed)
        return rotate(output, cos_sin, back=True).flatten(1).astype(q.dtype)

    entries = window_indices.shape[1] + (0 if topk_indices is None else topk_indices.shape[1])
    return tiled(tile, 4 * max(entries * window.format.width, q.shape[1]), q, cos_sin, window_indices, topk_indices)


def _weighted_values(sink: mx.array, formats: list[RowFormat], heads: mx.array, *listed: mx.array) -> mx.array:
    """Softmax attention for scaled queries. `listed` alternates between some keys and the mask of those that count."""
    keys = listed[0::2]
    masks = listed[1::2]
    products = [_product(heads, part, format, True) for part, format in zip(keys, formats, strict=True)]
    logits = [mx.where(mask, part, -mx.inf) for part, mask in zip(products, masks, strict=True)]
    peak = reduce(mx.maximum, (part.max(axis=2, keepdims=True) for part in logits), sink[:, None])
    total = mx.exp(sink[:, None] - peak)
    outputs = []
    for part, values, format in zip(logits, keys, formats, strict=True):
        shares = mx.exp(part - peak)
        total = total + shares.sum(axis=2, keepdims=True)
        outputs.append(_product(shares, values, format, False))
    return reduce(mx.add, outputs) / total


def _gather(source: Rows, ids: mx.array) -> mx.array:
    """The listed rows. A CPU leaves 4-bit ones packed, as unpacking would cost it more than their products.

    Otherwise they are float32 [*ids.shape, width], by unpacking the source or the gathered rows, whichever is smaller.
    """
    ids = mx.maximum(ids, 0)
    if source.format.bits == 4 and mx.default_device() == mx.cpu:
        return source.data[ids]
    if ids.size > len(source.data):
        return unpack(source.data, source.format)[ids]
    return unpack(source.data[ids], source.format)


def _product(x: mx.array, rows: mx.array, format: RowFormat, transpose: bool) -> mx.array:
    """x times what `_gather` gave."""
    if rows.dtype == mx.uint8:
        return dots(x, rows, format, transpose)
    return x @ (rows.swapaxes(1, 2) if transpose else rows)


def _launch(gpu: Launcher, q: mx.array, cos_sin: mx.array, *rest: Any) -> mx.array:
    """A step needs many splits to fill the GPU: the release's 640 rows and 64 heads make 80 threadgroups."""
    sizes, inputs, sink = _operands(q, cos_sin, *rest)
    sums, softmaxes = gpu(_plan_splits, sizes)(inputs)
    return gpu(_plan_merge, sizes)([sums, softmaxes, sink, cos_sin])[0]


def _launch_whole(plan: Callable[[_Sizes], Launch | None], gpu: Launcher, *args: Any) -> mx.array:
    """Prefill fills the GPU with positions, and each split would only add a float32 copy of the output."""
    sizes, inputs, sink = _operands(*args)
    return gpu(plan, sizes)([*inputs, sink])[0]


class _Sizes(NamedTuple):
    """All that a launch depends on."""

    shape: Shape  # of q
    dtype: mx.Dtype
    rotary: int
    window: RowFormat
    table: RowFormat | None
    splits: int  # of both lists, in a step
    query_eps: float | None

    @property
    def heads(self) -> int:
        return self.shape[1] // self.window.width

    @property
    def inputs(self) -> tuple[str, ...]:
        names = "q", "cos_sin", "window_indices", "window"
        return (*names, "topk_indices", "table") if self.table else names

    @property
    def head_constants(self) -> dict[str, Constant]:
        return {"T": self.dtype, "HEADS": self.heads, "WIDTH": self.window.width, "ROTARY": self.rotary}

    @property
    def constants(self) -> dict[str, Constant]:
        constants = self.head_constants | format_constants("WINDOW", self.window) | {"SELECTS": bool(self.table)}
        if self.table:
            constants |= format_constants("TABLE", self.table)
        if self.query_eps is not None:
            constants["QUERY_EPS"] = self.query_eps
        return constants


def _operands(
    q: mx.array,
    cos_sin: mx.array,
    window_indices: mx.array,
    topk_indices: mx.array | None,
    window: Rows,
    table: Rows | None,
    sink: mx.array,
    query_eps: float | None,
) -> tuple[_Sizes, list[mx.array], mx.array]:
    """A call's sizes, the arrays that `_Sizes.inputs` names, and its sink."""
    inputs = [q, cos_sin, window_indices, window.data]
    splits = math.ceil(window_indices.shape[1] / _SPLIT)
    table_format = None
    if table is not None and topk_indices is not None:
        inputs += [topk_indices, table.data]
        splits += math.ceil(topk_indices.shape[1] / _SPLIT)
        table_format = table.format
    return _Sizes(q.shape, q.dtype, cos_sin.shape[1], window.format, table_format, splits, query_eps), inputs, sink


def _plan_splits(sizes: _Sizes, whole: bool = False) -> Launch | None:
    rows = sizes.shape[0]
    width = sizes.window.width
    threads = max(count for count in range(32, MOST_THREADS + 1, 32) if width % count == 0)
    if width > 4 * threads:  # the keys would not fit in registers
        return None
    constants = sizes.constants | {"WHOLE": whole, "SPLIT": _SPLIT, "THREADS": threads}
    head_groups = math.ceil(sizes.heads / 8)
    if whole:
        out = {"out": (sizes.shape, sizes.dtype)}
        return Launch("attend", (*sizes.inputs, "sink"), out, constants, (head_groups, 1, rows), threads)
    unfinished = {
        "sums": ((rows, sizes.heads, sizes.splits, width), mx.float32),
        "softmaxes": ((rows, sizes.heads, sizes.splits, 2), mx.float32),
    }
    return Launch("attend", sizes.inputs, unfinished, constants, (head_groups, sizes.splits, rows), threads)


def _plan_tensor(sizes: _Sizes) -> Launch | None:
    width = sizes.window.width
    channels = math.gcd(width, 64)  # of each SIMD group
    threads = 32 * width // channels
    if sizes.dtype != mx.bfloat16 or threads > MOST_THREADS:
        return None
    out = {"out": (sizes.shape, sizes.dtype)}
    grid = math.ceil(sizes.heads / 16), sizes.shape[0], 1
    return Launch("tensor_attend", (*sizes.inputs, "sink"), out, sizes.constants | {"SLICE": channels}, grid, threads)


def _plan_merge(sizes: _Sizes) -> Launch:
    inputs = "sums", "softmaxes", "sink", "cos_sin"
    threads = spread(sizes.window.width // 4, sizes.heads, sizes.shape[0])
    return Launch("attend_merge", inputs, {"out": (sizes.shape, sizes.dtype)}, sizes.head_constants, *threads)


def _examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    draw = RandomInputs()
    heads = config.num_attention_heads
    k = config.index_topk
    window_format, table_format = attention_formats(config)
    window = draw.rows(config.sliding_window + MAX_DECODE_TOKENS, window_format)
    table = draw.rows(2 * k, table_format)
    q = draw.normal(rows, heads * config.head_dim, dtype=dtype, spread=3)
    cos_sin = draw.cos_sin(rows, config.layers[0].rope.dims)
    window_indices = draw.ids(rows, config.sliding_window, len(window.data))
    sink = draw.normal(heads, mean=2)
    query_eps = config.rms_norm_eps if config.generation.query_norm else None
    yield q, cos_sin, window_indices, None, window, None, sink, query_eps
    yield q, cos_sin, window_indices, draw.ids(rows, k, 2 * k), window, table, sink, query_eps
    if config.draft:
        block = config.draft.block_size
        slots = draw.ids(rows, block, block, padded=False)
        yield q, cos_sin, window_indices, slots, window, draw.rows(block, window_format), sink, query_eps


ATTEND: Op[..., mx.array] = Op(attend, row_args=4, launch=_launch, examples=_examples, batch_invariant=True)
PREFILL_ATTEND = replace(
    ATTEND,
    launch=partial(_launch_whole, partial(_plan_splits, whole=True)),
    prefill_rows=PREFILL_ROWS,
    suffix=" in prefill",
)
TENSOR_ATTEND = replace(PREFILL_ATTEND, launch=partial(_launch_whole, _plan_tensor), suffix=" on tensor units")

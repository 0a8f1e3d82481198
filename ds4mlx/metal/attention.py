"""Attention over packed rows, each of which is both key and value for every head."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce

import mlx.core as mx

from ds4mlx.config import STEP_ROWS, Config
from ds4mlx.metal.grids import MOST_THREADS, spread
from ds4mlx.metal.launch import Constant, Launch, Launcher
from ds4mlx.metal.op import Arguments, Op
from ds4mlx.metal.packing import attention_formats, format_constants, rotate
from ds4mlx.metal.samples import Samples
from ds4mlx.metal.tiles import tiled
from ds4mlx.quant.rows import RowFormat, Rows, unpack

SELECTION_UNIT = 512
"""A selection whose width follows the context is padded to a multiple of this. Whole units of padding change no bit."""

_SPLIT = 64  # entries of a row list for each threadgroup of a step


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


def _launch(
    gpu: Launcher,
    q: mx.array,
    turn: mx.array,
    recent: mx.array,
    selected: mx.array | None,
    window: Rows,
    table: Rows | None,
    sink: mx.array,
    query_eps: float | None,
) -> mx.array:
    sizes = q.shape, q.dtype, turn.shape[1], window.format
    if table is None or selected is None:
        launch = gpu[_plan, *sizes, None, recent.shape[1], 0, query_eps]
        inputs = [q, turn, recent, window.data]
    else:
        launch = gpu[_plan, *sizes, table.format, recent.shape[1], selected.shape[1], query_eps]
        inputs = [q, turn, recent, window.data, selected, table.data]
    if len(q) > STEP_ROWS:
        return launch(inputs=[*inputs, sink])[0]
    sums, softmaxes = launch(inputs=inputs)
    return gpu[_plan_merge, *sizes](inputs=[sums, softmaxes, sink, turn])[0]


def _sizes(shape: tuple[int, int], dtype: mx.Dtype, rotary: int, width: int) -> dict[str, Constant]:
    return {"T": dtype, "HEADS": shape[1] // width, "WIDTH": width, "ROTARY": rotary}


def _plan(
    shape: tuple[int, int],
    dtype: mx.Dtype,
    rotary: int,
    window: RowFormat,
    table: RowFormat | None,
    recent: int,
    selected: int,
    query_eps: float | None,
) -> Launch | None:
    rows, width, heads = shape[0], window.width, shape[1] // window.width
    threads = max(count for count in range(32, MOST_THREADS + 1, 32) if width % count == 0)
    if width > 4 * threads:  # the keys would not fit in registers
        return None
    # A step needs many splits to fill the GPU: the release's 640 rows and 64 heads make 80 threadgroups.
    # A prefill fills it with positions, and each split would only add a float32 copy of the output.
    whole = rows > STEP_ROWS
    splits = 1 if whole else math.ceil(recent / _SPLIT) + math.ceil(selected / _SPLIT)
    constants = _sizes(shape, dtype, rotary, width) | format_constants("WINDOW", window)
    constants |= {"SELECTS": table is not None, "WHOLE": whole, "SPLIT": _SPLIT, "THREADS": threads}
    if table:
        constants |= format_constants("TABLE", table)
    if query_eps is not None:
        constants["QUERY_EPS"] = query_eps
    unfinished = {
        "sums": ((rows, heads, splits, width), mx.float32),
        "softmaxes": ((rows, heads, splits, 2), mx.float32),
    }
    return Launch(
        "attend",
        inputs=("q", "turn", "recent", "window") + ("selected", "table") * bool(table) + ("sink",) * whole,
        outputs={"out": (shape, dtype)} if whole else unfinished,
        constants=constants,
        threadgroups=(math.ceil(heads / 8), splits, rows),
        threads=threads,
    )


def _plan_merge(shape: tuple[int, int], dtype: mx.Dtype, rotary: int, window: RowFormat) -> Launch:
    rows, width, heads = shape[0], window.width, shape[1] // window.width
    inputs, constants = ("sums", "softmaxes", "sink", "turn"), _sizes(shape, dtype, rotary, width)
    return Launch("attend_merge", inputs, {"out": (shape, dtype)}, constants, *spread(width // 4, heads, rows))


def _examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    draw, heads, k = Samples(), config.num_attention_heads, config.index_topk
    window_format, table_format = attention_formats(config)
    window, table = draw.rows(config.sliding_window + STEP_ROWS, window_format), draw.rows(2 * k, table_format)
    q, turn = (
        draw.normal(rows, heads * config.head_dim, dtype=dtype, spread=3),
        draw.turn(rows, config.layers[0].rope.dims),
    )
    recent, sink = draw.ids(rows, config.sliding_window, len(window.data)), draw.normal(heads, mean=2)
    query_eps = config.rms_norm_eps if config.model_type == "deepseek_v4" else None
    yield q, turn, recent, None, window, None, sink, query_eps
    yield q, turn, recent, draw.ids(rows, k, 2 * k), window, table, sink, query_eps
    if config.draft:
        block = config.draft.block_size
        slots = draw.ids(rows, block, block, padded=False)
        yield q, turn, recent, slots, window, draw.rows(block, window_format), sink, query_eps


ATTEND = Op(attend, row_args=4, launch=_launch, examples=_examples, most_rows=math.inf)

"""The indexer's scores: how much each position wants each compressed row, and each block of rows.

`visible`, int32 [rows], counts the compressed rows that each position may see.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import mlx.core as mx

from ds4mlx.config import Config
from ds4mlx.metal.examples import RandomInputs
from ds4mlx.metal.launch import Launch, Launcher, Shape, spread
from ds4mlx.metal.op import PREFILL_ROWS, Arguments, Op
from ds4mlx.metal.ops.packing import format_constants
from ds4mlx.metal.tiles import tiled
from ds4mlx.quant.rows import RowFormat, Rows, dots, q4p, unpack


def index_scores(
    queries: mx.array,
    weights: mx.array,
    visible: mx.array,
    blocks: mx.array | None,
    keys: Rows,
    count: int,
    block_size: int,
) -> mx.array:
    """The sum over heads of weight * max(0, query · key), float32 [rows, count]; -inf for a key that is not visible.

    `queries` is uint8 [rows, heads * nbytes], packed like the keys, and `weights` float32 [rows, heads]. The keys are
    the first `count`, or those of each row's `blocks`, int32 [rows, count / block_size], where -1 is no block.
    """
    heads = weights.shape[1]
    format = keys.format

    def tile(queries: mx.array, weights: mx.array, visible: mx.array, blocks: mx.array | None) -> mx.array:
        ids = (
            mx.arange(count) if blocks is None else (blocks[..., None] * block_size + mx.arange(block_size)).flatten(1)
        )
        scored = keys.data[:count] if blocks is None else keys.data[mx.clip(ids, 0, len(keys.data) - 1)]
        products = dots(unpack(mx.unflatten(queries, 1, (heads, -1)), format), scored, format)
        scores = (weights[:, None] @ mx.maximum(products, 0)).squeeze(1)
        return mx.where((ids >= 0) & (ids < visible[:, None]), scores, -mx.inf)

    per_key = heads if blocks is None else heads + format.width
    return tiled(tile, 4 * count * per_key, queries, weights, visible, blocks)


def block_scores(scores: mx.array, visible: mx.array, block_size: int) -> mx.array:
    """Each block's best score, [rows, ceil(count / block_size)]; +inf for the block of the newest visible row."""
    padded = mx.pad(scores, [(0, 0), (0, -scores.shape[1] % block_size)], constant_values=-mx.inf)
    best = mx.unflatten(padded, 1, (-1, block_size)).max(axis=2)
    newest = mx.where(visible > 0, (visible - 1) // block_size, -1)
    return mx.where(mx.arange(best.shape[1]) == newest[:, None], mx.inf, best)


def _launch_scores(
    plan: Callable[[Shape, RowFormat, int, int], Launch | None],
    gpu: Launcher,
    queries: mx.array,
    weights: mx.array,
    visible: mx.array,
    blocks: mx.array | None,
    keys: Rows,
    count: int,
    block_size: int,
) -> mx.array:
    inputs = [queries, weights, visible, keys.data, count]
    if blocks is None:
        return gpu(plan, weights.shape, keys.format, count, 0)(inputs)[0]
    return gpu(plan, weights.shape, keys.format, count, block_size)([*inputs, blocks])[0]


def _launch_blocks(gpu: Launcher, scores: mx.array, visible: mx.array, block_size: int) -> mx.array:
    return gpu(_plan_blocks, scores.shape, block_size)([scores, visible])[0]


def _plan_scores(shape: Shape, format: RowFormat, count: int, block_size: int) -> Launch | None:
    tiles = min(256 // format.width, 2)  # keys get 64 of a lane's registers
    return _scoring("index_scores", 8 * tiles, shape, format, count, block_size) if tiles else None


def _plan_tensor_scores(shape: Shape, format: RowFormat, count: int, block_size: int) -> Launch | None:
    if format.width > 128:  # the queries would not fit in registers
        return None
    return _scoring("tensor_index_scores", 256, shape, format, count, block_size)


def _scoring(source: str, keys: int, shape: Shape, format: RowFormat, count: int, block_size: int) -> Launch:
    """A launch in which each SIMD group scores `keys` keys for one row."""
    rows, heads = shape
    groups = 4
    sizes = {"HEADS": heads, "WIDTH": format.width, "BLOCK_SIZE": block_size, "KEYS": keys, "THREADS": 32 * groups}
    return Launch(
        source,
        inputs=("queries", "weights", "visible", "keys", "count") + (("blocks",) if block_size else ()),
        outputs={"scores": ((rows, count), mx.float32)},
        constants=format_constants("KEY", format) | sizes,
        threadgroups=(rows, math.ceil(count / (groups * keys)), 1),
        threads=32 * groups,
    )


def _plan_blocks(shape: Shape, block_size: int) -> Launch:
    rows = shape[0]
    blocks = math.ceil(shape[1] / block_size)
    outputs = {"best": ((rows, blocks), mx.float32)}
    return Launch("block_scores", ("scores", "visible"), outputs, {"BLOCK_SIZE": block_size}, *spread(blocks, rows))


def _score_examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    draw = RandomInputs()
    heads = config.index_n_heads
    format = q4p(config.index_head_dim)
    count = 256 * math.ceil(config.index_topk / 128)
    queries = draw.rows(rows * heads, format).data.reshape(rows, -1)
    keys = draw.rows(count, format)
    shared = queries, draw.normal(rows, heads), count - 1 - 21 * mx.arange(rows) % count
    yield *shared, None, keys, count, 1
    if spec := config.candidates:
        blocks = min(spec.topk_blocks, count // spec.block_size)
        yield *shared, draw.ids(rows, blocks, count // spec.block_size), keys, blocks * spec.block_size, spec.block_size


def _block_examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    if spec := config.candidates:
        count = 2 * spec.topk_blocks * spec.block_size + 1
        yield RandomInputs().normal(rows, count), count - count * mx.arange(rows) // rows, spec.block_size


INDEX_SCORES: Op[..., mx.array] = Op(
    index_scores,
    row_args=4,
    launch=partial(_launch_scores, _plan_scores),
    examples=_score_examples,
    both_phases=True,
    activations=(1,),
)
TENSOR_INDEX_SCORES = replace(
    INDEX_SCORES,
    launch=partial(_launch_scores, _plan_tensor_scores),
    prefill_rows=PREFILL_ROWS,
    suffix=" on tensor units",
)
BLOCK_SCORES = Op(
    block_scores,
    row_args=2,
    launch=_launch_blocks,
    examples=_block_examples,
    both_phases=True,
    batch_invariant=True,
)

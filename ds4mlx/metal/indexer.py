"""The indexer's scores: how much each position wants each compressed row, and each block of rows.

`visible`, int32 [rows], counts the compressed rows that each position may see.
"""

from __future__ import annotations

import mlx.core as mx

from ds4mlx.metal.op import Op
from ds4mlx.quant.rows import Rows, unpack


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
    if blocks is None:
        ids, scored = mx.arange(count), keys.data[:count]
    else:
        ids = (blocks[..., None] * block_size + mx.arange(block_size)).flatten(1)
        scored = keys.data[mx.clip(ids, 0, len(keys.data) - 1)]
    q = unpack(mx.unflatten(queries, 1, (weights.shape[1], -1)), keys.format)
    dots = q @ unpack(scored, keys.format).swapaxes(-1, -2)
    scores = (weights[:, None] @ mx.maximum(dots, 0)).squeeze(1)
    return mx.where((ids >= 0) & (ids < visible[:, None]), scores, -mx.inf)


def block_scores(scores: mx.array, visible: mx.array, block_size: int) -> mx.array:
    """Each block's best score, [rows, ceil(count / block_size)]; +inf for the block of the newest visible row."""
    padded = mx.pad(scores, [(0, 0), (0, -scores.shape[1] % block_size)], constant_values=-mx.inf)
    best = mx.unflatten(padded, 1, (-1, block_size)).max(axis=2)
    newest = mx.where(visible > 0, (visible - 1) // block_size, -1)
    return mx.where(mx.arange(best.shape[1]) == newest[:, None], mx.inf, best)


INDEX_SCORES = Op(index_scores, row_args=4)
BLOCK_SCORES = Op(block_scores, row_args=2)

"""The k best of many scores."""

from __future__ import annotations

import math

import mlx.core as mx

from ds4mlx.metal.op import Op

_ABSENT = 2**31 - 1


def top_k(scores: mx.array, blocks: mx.array | None, k: int, block_size: int) -> mx.array:
    """The ids of each row's k highest float32 scores, int32 [rows, k], ascending, then -1 for each that is missing.

    A score of -inf is never chosen, and the lower id wins a tie. A score's id is its column, or, where the columns are
    the rows of ascending `blocks` as in `index_scores`, that row.
    """
    if (missing := k - scores.shape[1]) > 0:
        scores = mx.pad(scores, [(0, 0), (0, missing)], constant_values=-mx.inf)
    columns = ids = mx.argpartition(-scores, k - 1, axis=1)[:, :k].astype(mx.int32)
    if blocks is not None:
        holders = mx.minimum(columns // block_size, blocks.shape[1] - 1)
        ids = mx.take_along_axis(blocks, holders, axis=1) * block_size + columns % block_size
    ids = mx.sort(mx.where(mx.take_along_axis(scores, columns, axis=1) > -mx.inf, ids, _ABSENT), axis=1)
    return mx.where(ids == _ABSENT, -1, ids)


TOP_K = Op(top_k, row_args=2, most_rows=math.inf)  # on Metal the twin's argpartition is a full sort

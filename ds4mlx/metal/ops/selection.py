"""The k best of many scores."""

from __future__ import annotations

import math
from collections.abc import Iterator

import mlx.core as mx

from ds4mlx.config import Config
from ds4mlx.metal.examples import RandomInputs
from ds4mlx.metal.launch import Launch, Launcher, Shape, threads_for
from ds4mlx.metal.op import Arguments, Op
from ds4mlx.metal.tiles import tiled

_ABSENT = 2**31 - 1
_PER_THREAD = 64  # the most scores in a thread's registers


def top_k(scores: mx.array, blocks: mx.array | None, k: int, block_size: int) -> mx.array:
    """The ids of each row's k highest float32 scores, int32 [rows, k], ascending, then -1 for each that is missing.

    A score of -inf is never chosen, and the lower id wins a tie. A score's id is its column, or, where the columns are
    the rows of ascending `blocks` as in `index_scores`, that row.
    """

    def tile(scores: mx.array, blocks: mx.array | None) -> mx.array:
        if (missing := k - scores.shape[1]) > 0:
            scores = mx.pad(scores, [(0, 0), (0, missing)], constant_values=-mx.inf)
        columns = ids = mx.argpartition(-scores, k - 1, axis=1)[:, :k].astype(mx.int32)
        if blocks is not None:
            holders = mx.minimum(columns // block_size, blocks.shape[1] - 1)
            ids = mx.take_along_axis(blocks, holders, axis=1) * block_size + columns % block_size
        ids = mx.sort(mx.where(mx.take_along_axis(scores, columns, axis=1) > -mx.inf, ids, _ABSENT), axis=1)
        return mx.where(ids == _ABSENT, -1, ids)

    return tiled(tile, 16 * scores.shape[1], scores, blocks)  # a sort on Metal keeps four copies


def _launch(gpu: Launcher, scores: mx.array, blocks: mx.array | None, k: int, block_size: int) -> mx.array:
    """Each chunk gives its k best, and those are chosen among in turn, with their ids as blocks of one."""
    if blocks is None:  # a placeholder that is long enough to be passed as blocks are, so that one compile serves
        blocks = mx.array([[0] * 8])
        block_size = 0
    while True:
        ids, scores = gpu(_plan, scores.shape, k)([scores, blocks, block_size])
        if ids.shape[1] == k:
            return ids
        blocks = ids
        block_size = 1


def _plan(shape: Shape, k: int) -> Launch | None:
    rows, count = shape
    threads = threads_for(k)
    if 2 * k > threads * _PER_THREAD:  # a round would not halve what is left
        return None
    chunks = math.ceil(count / (threads * _PER_THREAD))
    return Launch(
        "top_k",
        inputs=("scores", "blocks", "block_size"),
        outputs={"ids": ((rows, chunks * k), mx.int32), "kept": ((rows, chunks * k), mx.float32)},
        constants={"KEPT": k, "THREADS": threads, "PER_THREAD": _PER_THREAD},
        threadgroups=(chunks, rows, 1),
        threads=threads,
    )


def _examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    draw = RandomInputs()
    k = config.index_topk
    yield draw.normal(rows, 4 * k), None, k, 1
    two_chunks = threads_for(k) * _PER_THREAD + 8 * k
    yield mx.round(draw.normal(rows, two_chunks, spread=8)), None, k, 1  # with many ties
    if spec := config.candidates:
        blocks = draw.ids(rows, spec.topk_blocks, 4 * spec.topk_blocks)
        listed = mx.repeat(blocks >= 0, spec.block_size, axis=1)
        yield mx.where(listed, draw.normal(*listed.shape), -mx.inf), blocks, k, spec.block_size
        yield draw.normal(rows, 2 * spec.topk_blocks), None, spec.topk_blocks, 1


# On Metal the reference's argpartition is a full sort.
TOP_K = Op(
    top_k,
    row_args=2,
    launch=_launch,
    examples=_examples,
    both_phases=True,
    batch_invariant=True,
)

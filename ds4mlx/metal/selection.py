"""The k best of many scores."""

from __future__ import annotations

import math
from collections.abc import Iterator

import mlx.core as mx

from ds4mlx.config import Config
from ds4mlx.metal.launch import Launch, Launcher
from ds4mlx.metal.op import Arguments, Op
from ds4mlx.metal.samples import Samples

_ABSENT = 2**31 - 1
_LAYOUTS = (32, 8), (256, 16), (256, 64)  # threads, and scores in each one's registers; few, as each is a compile
_CHUNK = math.prod(_LAYOUTS[-1])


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


def _launch(gpu: Launcher, scores: mx.array, blocks: mx.array | None, k: int, block_size: int) -> mx.array:
    """Each chunk gives its k best, and those are chosen among in turn, with their ids as blocks of one."""
    if 2 * k > _CHUNK:  # a round would not halve what is left
        return top_k(scores, blocks, k, block_size)
    while True:
        launch = gpu[_plan, scores.shape, k, 0 if blocks is None else block_size]
        ids, scores = launch(inputs=[scores] if blocks is None else [scores, blocks])
        if ids.shape[1] == k:
            return ids
        blocks, block_size = ids, 1


def _plan(shape: tuple[int, int], k: int, block_size: int) -> Launch:
    rows, count = shape
    threads, per_thread = next((layout for layout in _LAYOUTS if count <= math.prod(layout)), _LAYOUTS[-1])
    chunks = math.ceil(count / _CHUNK)
    return Launch(
        "top_k",
        inputs=("scores", "blocks") if block_size else ("scores",),
        outputs={"ids": ((rows, chunks * k), mx.int32), "kept": ((rows, chunks * k), mx.float32)},
        constants={"KEPT": k, "BLOCK_SIZE": block_size, "THREADS": threads, "PER_THREAD": per_thread},
        threadgroups=(chunks, rows, 1),
        threads=threads,
    )


def _examples(config: Config, rows: int, dtype: mx.Dtype) -> Iterator[Arguments]:
    draw, k = Samples(), config.index_topk
    yield draw.normal(rows, 4 * k), None, k, 1
    yield mx.round(draw.normal(rows, 40 * k, spread=8)), None, k, 1  # with many ties
    if spec := config.candidates:
        blocks = draw.ids(rows, spec.topk_blocks, 4 * spec.topk_blocks)
        listed = mx.repeat(blocks >= 0, spec.block_size, axis=1)
        yield mx.where(listed, draw.normal(*listed.shape), -mx.inf), blocks, k, spec.block_size
        yield draw.normal(rows, 2 * spec.topk_blocks), None, spec.topk_blocks, 1


# On Metal the twin's argpartition is a full sort.
TOP_K = Op(top_k, row_args=2, launch=_launch, examples=_examples, most_rows=math.inf)

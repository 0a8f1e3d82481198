"""A model's distinct calls of the operations, and stressful arguments of the same sizes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.metal.examples import RandomInputs
from ds4mlx.metal.op import Arguments, Op
from ds4mlx.quant.matrix import Matrix
from ds4mlx.quant.rows import Rows, pack

_DISTINCT_ROWS = 251  # of a made-up cache; a prime, so that no stride of a kernel meets the same row again


class Call(NamedTuple):
    """An operation with the arguments of one real call."""

    op: Op[..., Any]
    args: Arguments

    @property
    def signature(self) -> Hashable:
        """All that decides which kernel variant runs, but for the number of rows."""
        per_row = (arg if arg is None else (arg.shape[1:], arg.dtype) for arg in self.args[: self.op.row_args])
        return self.op, *per_row, _described(self.args[self.op.row_args :])

    @property
    def row_counts(self) -> Sequence[int]:
        """Each length of a step and, if the kernel takes prefill chunks too, one that stands for those."""
        if self.op.prefill_rows:
            return self.op.prefill_rows
        if not self.op.row_args:
            return range(1, 2)
        return range(1, MAX_DECODE_TOKENS + 1 + (self.op.most_rows > MAX_DECODE_TOKENS))

    def heavy_tailed(self, rows: int) -> Arguments:
        """The same weights and indices for `rows` rows, with random activations and cache rows that have outliers."""
        op = self.op
        draw = RandomInputs(rows)
        args = list(op.select(self.args, -1 - mx.arange(rows) % len(self.args[0])))
        for place, arg in enumerate(args):
            if place in op.activations and arg is not None:  # -inf marks a score that is masked
                args[place] = mx.where(mx.isinf(arg), arg, draw.heavy_tailed(*arg.shape, dtype=arg.dtype))
            elif isinstance(arg, Rows):
                distinct = pack(draw.heavy_tailed(min(len(arg.data), _DISTINCT_ROWS), arg.format.width), arg.format)
                args[place] = Rows(distinct[mx.arange(len(arg.data)) % len(distinct)], arg.format)
        if op.routed:  # only slots that the real call used are sure to hold an expert
            slots = mx.where(args[1] < 0, mx.maximum(self.args[1].max(), 0), args[1])
            args[1] = mx.stack([mx.roll(slots[row], row) for row in range(rows)])
        return tuple(args)


def _described(arg: Any) -> Hashable:
    if isinstance(arg, mx.array):
        return arg.shape, arg.dtype
    if isinstance(arg, Matrix):
        return arg.form
    if isinstance(arg, Rows):
        return arg.format
    return tuple(map(_described, arg)) if isinstance(arg, tuple) else str(arg)

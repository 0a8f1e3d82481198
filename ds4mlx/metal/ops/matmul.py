"""Prefill's matmuls, which are MLX's own, with a check against the decode path.

MLX picks another kernel for each range of sizes, and some have given wrong results in silence on some chips.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Generic

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.metal.op import Arguments, Op, R, close
from ds4mlx.metal.selfcheck import FAILURES, Call, evenly_spaced, expected_result, reason, rows_of
from ds4mlx.metal.tiles import in_pieces

_TILE = 64  # MLX has other kernels for a row count that is no multiple of its tile
_SLACK = 4  # MLX's matrix kernels round weights and partial sums to the activations' dtype


class CheckedMatmul(Generic[R]):
    """An operation on more rows than a step has. The first call of each shape and size has some rows checked.

    `fast` does all rows at once. After a fault, `safe` takes over for good, on a step's worth of rows at a time.
    `on_check` is given each check's finding, and returns the one that stands.
    """

    def __init__(
        self,
        op: Op[..., R],
        fast: Callable[..., R],
        safe: Callable[..., R],
        on_check: Callable[[str | None, Arguments], str | None],
    ) -> None:
        self._op = op
        self._fast = fast
        self._safe = safe
        self._on_check = on_check
        self._passed: set[Hashable] = set()
        self._failed = False

    def __call__(self, *args: Any, **options: Any) -> R:
        op = self._op
        if not self._failed:
            result = self._fast(*args, **options)
            kind = Call(op, args).signature, self._size_class(args, **options)
            if kind in self._passed:
                return result
            if not self._on_check(self._fault(result, args), args):
                self._passed.add(kind)
                return result
            self._failed = True
        shared = args[op.row_args :]
        return in_pieces(lambda *piece: self._safe(*piece, *shared), MAX_DECODE_TOKENS, *args[: op.row_args])

    def _size_class(self, args: Arguments, absent: int = 0) -> Hashable:
        """Row counts of one class get the same kernel. For experts, MLX goes by the rows that each has on average."""
        rows = args[1].size - absent if self._op.routed else len(args[0])
        experts = args[2].w1.shape[0] if self._op.routed else 1
        return rows.bit_length(), (rows // experts).bit_length(), rows % _TILE == 0

    def _fault(self, result: R, args: Arguments) -> str | None:
        some = mx.array(evenly_spaced(len(args[0]), MAX_DECODE_TOKENS))
        if self._op.routed:  # with the row that comes last once they are sorted by expert
            some[1] = len(args[0]) - 1 - mx.argmax(args[1].max(axis=1)[::-1]).astype(mx.int32)
        sample = self._op.select(args, some)
        shared = args[self._op.row_args :]
        expected = in_pieces(
            lambda *row: expected_result(self._op, (*row, *shared), result), 1, *sample[: self._op.row_args]
        )
        try:
            mx.eval(result)
        except FAILURES as error:
            return reason(error)
        agrees = close(rows_of(result, some), expected, sample, _SLACK)
        return None if agrees else "its rows differ from the same rows in a step"

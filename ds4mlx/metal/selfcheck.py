"""The self-checks: a kernel computes what its reference does, and is batch-invariant.

A failure of the GPU itself says nothing about a kernel. It passes through all of these as the error that MLX raised.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.metal.errors import gpu_failure
from ds4mlx.metal.examples import RandomInputs
from ds4mlx.metal.op import PREFILL_ROWS, Arguments, Op, R, arrays
from ds4mlx.metal.tiles import ROW_TILE, in_equal_pieces, invariant, rows_of, whole_tiles
from ds4mlx.quant.matrix import Matrix
from ds4mlx.quant.rows import Rows, pack

FAILURES = RuntimeError, ValueError
"""What MLX raises for a kernel that does not build or has too many threads. Pass one that is caught to `reason`."""

_CHECKED_ROWS = 16  # of a prefill chunk: its reference's temporaries would not fit a memory plan made for the kernel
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
        """A row count for each variant of the kernel."""
        if self.op.prefill_rows:
            return self.op.prefill_rows
        if self.op.both_phases:
            return PREFILL_ROWS
        return range(1, MAX_DECODE_TOKENS + 1) if self.op.row_args else (1,)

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


def batch_invariant_reference(op: Op[..., R]) -> Callable[..., R]:
    """The reference, such that in a step a row's bits do not depend on the other rows.

    On the CPU, references see to that themselves. A GPU picks its reductions by shape, so there each row runs alone.
    """
    if mx.default_device() == mx.cpu or op.batch_invariant or not op.row_args:
        return op.reference

    def reference(*args: Any) -> R:
        return invariant(lambda *row: op.reference(*row, *args[op.row_args :]), *args[: op.row_args])

    return reference


def prefill_reference(op: Op[..., R]) -> Callable[..., R]:
    """The reference, such that in prefill a row's bits do not depend on the other rows, however few they are.

    On the CPU, references see to that themselves. On a GPU, rows are padded to whole tiles, so that no branch for a
    step is taken, and a reference that is not batch-invariant by itself gets one tile at a time.
    """
    if mx.default_device() == mx.cpu or not op.row_args:
        return op.reference

    def reference(*args: Any) -> R:
        def tile(*rows: mx.array | None) -> R:
            return op.reference(*rows, *args[op.row_args :])

        size = whole_tiles(len(args[0])) if op.batch_invariant else ROW_TILE
        return in_equal_pieces(tile, size, *args[: op.row_args], lazy=False)

    return reference


def fault_of(op: Op[..., Any], result: Any, args: Arguments) -> str | None:
    """What is wrong with a kernel's lazy `result`, if anything."""
    if op.row_args and len(args[0]) > _CHECKED_ROWS:
        some = mx.array(evenly_spaced(len(args[0]), _CHECKED_ROWS))
        args = op.select(args, some)
        result = rows_of(result, some)
    expected = expected_result(op, args, result)
    mx.eval(expected)  # first, so that a failure upstream is not blamed on this kernel
    try:
        mx.eval(result)  # Metal compiles here
    except FAILURES as error:
        return reason(error)
    return None if op.agrees(result, expected, args) else "its result differs from its reference's"


def expected_result(op: Op[..., Any], args: Arguments, like: Any) -> Any:
    """The reference's result.

    A matmul's is computed from float32 and given the dtype of `like`. For some formats MLX's GPU rounds partial sums
    to x's dtype, and a good kernel would be blamed for that.
    """
    if not op.is_matmul:
        return op.reference(*args)
    precise = op.reference(args[0].astype(mx.float32), *args[1:])
    return precise.astype(like.dtype) if isinstance(precise, mx.array) else precise


def evenly_spaced(rows: int, count: int) -> list[int]:
    """`count` row numbers, the first and the last among them."""
    return [i * (rows - 1) // (count - 1) for i in range(count)]


def independent(op: Op[..., Any], run: Callable[..., Any], args: Arguments, whole: Any, counts: Iterable[int]) -> bool:
    """Whether the last rows of `args`, run by themselves in each of these `counts`, repeat their bits in `whole`."""
    return all(
        mx.array_equal(alone, together[-count:], equal_nan=True).item()
        for count in counts
        for alone, together in zip(arrays(run(*op.select(args, slice(-count, None)))), arrays(whole), strict=True)
    )


def reason(error: Exception) -> str:
    """A kernel's fault, in one line. If the GPU failed and not the kernel, `error` is raised again.

    MLX's own first line says only that the build failed; the compiler's first complaint says why.
    """
    if gpu_failure(error):
        raise error
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line[line.index("error:") :] for line in lines if "error:" in line), lines[0])

"""The self-checks: a kernel computes what its reference does, and is batch-invariant.

A failure of the GPU itself says nothing about a kernel. It passes through all of these as the error that MLX raised.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx

from ds4mlx.metal.compare import arrays
from ds4mlx.metal.errors import gpu_failure
from ds4mlx.metal.op import Arguments, Op, R
from ds4mlx.metal.tiles import invariant

FAILURES = RuntimeError, ValueError
"""What MLX raises for a kernel that does not build or has too many threads. Pass one that is caught to `reason`."""

_CHECKED_ROWS = 16  # of a prefill chunk: its reference's temporaries would not fit a memory plan made for the kernel


def batch_invariant_reference(op: Op[..., R]) -> Callable[..., R]:
    """The reference, such that in a step a row's bits do not depend on the other rows.

    On the CPU, references see to that themselves. A GPU picks its reductions by shape, so there each row runs alone.
    """
    if mx.default_device() == mx.cpu or op.batch_invariant or not op.row_args:
        return op.reference

    def reference(*args: Any) -> R:
        return invariant(lambda *row: op.reference(*row, *args[op.row_args :]), *args[: op.row_args])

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


def rows_of(result: Any, rows: mx.array) -> Any:
    return result[rows] if isinstance(result, mx.array) else tuple(array[rows] for array in result)


def independent(op: Op[..., Any], run: Callable[..., Any], args: Arguments, whole: Any, counts: Iterable[int]) -> bool:
    """Whether the last rows of `args`, run by themselves in each of these `counts`, repeat their bits in `whole`."""
    return all(
        mx.array_equal(alone, together[-count:]).item()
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

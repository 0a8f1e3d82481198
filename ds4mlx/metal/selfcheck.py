"""The self-checks: a kernel computes what its reference does, and is batch-invariant."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.metal.op import Arguments, Op, R, arrays
from ds4mlx.metal.tiles import by_row

FAILURES = RuntimeError, ValueError
"""What MLX raises for a kernel that does not build, and for one with more threads than the chip gives it."""

_CHECKED_ROWS = 16  # of a prefill chunk: its reference's temporaries would not fit a memory plan made for the kernel


def batch_invariant_reference(op: Op[..., R]) -> Callable[..., R]:
    """The reference, such that in a step a row's bits do not depend on the other rows.

    On the CPU, references see to that themselves. A GPU picks its reductions by shape, so there each row runs alone.
    """
    if mx.default_device() == mx.cpu or not op.row_args:
        return op.reference

    def reference(*args: Any) -> R:
        if len(args[0]) > MAX_DECODE_TOKENS:
            return op.reference(*args)
        return by_row(lambda *row: op.reference(*row, *args[op.row_args :]), *args[: op.row_args])

    return reference


def fault_of(op: Op[..., Any], result: Any, args: Arguments) -> str | None:
    """What is wrong with a kernel's lazy `result`, if anything."""
    if op.row_args and (rows := len(args[0])) > _CHECKED_ROWS:
        some = mx.array([i * (rows - 1) // (_CHECKED_ROWS - 1) for i in range(_CHECKED_ROWS)])
        args = op.select(args, some)
        result = result[some] if isinstance(result, mx.array) else tuple(array[some] for array in result)
    expected = op.reference(*args)
    mx.eval(expected)  # first, so that a failure upstream is not blamed on this kernel
    try:
        mx.eval(result)  # Metal compiles here
    except FAILURES as error:
        return reason(error)
    return None if op.agrees(result, expected, args) else "its result differs from its reference's"


def independent(op: Op[..., Any], run: Callable[..., Any], args: Arguments, whole: Any, counts: Iterable[int]) -> bool:
    """Whether the last rows of `args`, run by themselves in each of these `counts`, repeat their bits in `whole`."""
    return all(
        mx.array_equal(alone, together[-count:]).item()
        for count in counts
        for alone, together in zip(arrays(run(*op.select(args, slice(-count, None)))), arrays(whole), strict=True)
    )


def reason(error: Exception) -> str:
    """One line. MLX's own first line says only that the build failed; the compiler's first complaint says why."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line[line.index("error:") :] for line in lines if "error:" in line), lines[0])

"""An operation: a plain-MLX reference that says what it computes, and a launcher for the kernel that does it fast."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS, Config
from ds4mlx.metal.launch import Launcher

P = ParamSpec("P")
R = TypeVar("R")
Arguments = tuple[Any, ...]


def arrays(result: Any) -> Sequence[mx.array]:
    """An operation's result, one array or a tuple of them, as a sequence."""
    return (result,) if isinstance(result, mx.array) else result


def close(got: Any, expected: Any, args: Arguments) -> bool:
    """Integers, infinities and NaNs are equal; other floats agree to a few roundings of the coarsest dtype involved."""
    coarse = any(isinstance(a, mx.array) and a.dtype == mx.bfloat16 for a in (args[0], *arrays(expected)))
    for a, b in zip(arrays(got), arrays(expected), strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        if mx.issubdtype(b.dtype, mx.floating):
            a = a.astype(mx.float32)
            b = b.astype(mx.float32)
            peak = mx.where(mx.isfinite(b), mx.abs(b), 0).max()
            same = mx.all(
                (a == b) | (mx.isnan(a) & mx.isnan(b)) | (mx.abs(a - b) <= peak * (2**-6 if coarse else 1e-4))
            )
        else:
            same = mx.array_equal(a, b)
        if not same.item():
            return False
    return True


@dataclass(frozen=True, eq=False)
class Op(Generic[P, R]):
    """Arguments are positional. The first `row_args` of them, like the results, have one entry for each row."""

    reference: Callable[P, R]
    row_args: int
    launch: Callable[Concatenate[Launcher, P], R] | None = None
    examples: Callable[[Config, int, mx.Dtype], Iterable[Arguments]] | None = None  # (config, rows, dtype)
    agrees: Callable[[R, R, Arguments], bool] = close  # (kernel's result, reference's result, arguments)
    most_rows: float = MAX_DECODE_TOKENS  # longer inputs go to the reference, whose large matmuls MLX does better
    native: Callable[P, R] | None = None  # where the reference takes a step row by row: the same for all rows at once
    routed: bool = False  # its second argument is each row's slots in a stack of experts
    version: int = 1  # raise it on mending a wrong result, and stored state that the kernel made is computed again

    @property
    def name(self) -> str:
        return self.reference.__name__

    def select(self, args: Arguments, rows: slice | mx.array) -> Arguments:
        """The arguments for some of the rows."""
        return *(arg if arg is None else arg[rows] for arg in args[: self.row_args]), *args[self.row_args :]

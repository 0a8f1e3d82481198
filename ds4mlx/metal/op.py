"""An operation: a plain-MLX reference, a launcher for the kernel that does it fast, and how the two are compared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.config import MAX_DECODE_TOKENS, Config
from ds4mlx.metal.errors import to_numpy
from ds4mlx.metal.launch import Launcher

P = ParamSpec("P")
R = TypeVar("R")
Arguments = tuple[Any, ...]

PREFILL_ROWS = tuple(range(1, MAX_DECODE_TOKENS + 2))
"""The row counts for which a kernel may be compiled separately. The last stands for all larger ones."""

_SHORT_ROW = 8  # fewer values than this can all be small by chance, so they give no scale
_OUTLIERS = 32  # one value in this many is left out of a row's RMS
_UNDERFLOW = 1e-30  # a GPU flushes denormals to zero


def arrays(result: Any) -> Sequence[mx.array]:
    """An operation's result, one array or a tuple of them, as a sequence."""
    return (result,) if isinstance(result, mx.array) else result


def same_bits(a: Any, b: Any) -> bool:
    """Whether two results are equal in every array."""
    return all(mx.array_equal(x, y, equal_nan=True).item() for x, y in zip(arrays(a), arrays(b), strict=True))


def close(got: Any, expected: Any, args: Arguments, slack: float = 1) -> bool:
    """Integers, infinities and NaNs are equal; other floats agree to a few roundings of the coarsest dtype involved."""
    coarse = any(isinstance(a, mx.array) and a.dtype == mx.bfloat16 for a in (args[0], *arrays(expected)))
    tolerance = slack * (2**-6 if coarse else 1e-4)
    for a, b in zip(arrays(got), arrays(expected), strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        if mx.issubdtype(b.dtype, mx.floating):
            same = _rows_close(_rows(a), _rows(b), tolerance)
        else:
            same = bool(mx.array_equal(a, b))
        if not same:
            return False
    return True


def _rows(x: mx.array) -> NDArray[np.float64]:
    """On the host, so that the GPU does not judge itself. A vector is one row."""
    return to_numpy(x.astype(mx.float32)).astype(np.float64).reshape(len(x) if x.ndim > 1 else 1, -1)


def _rows_close(got: NDArray[np.float64], expected: NDArray[np.float64], tolerance: float) -> bool:
    """Each error is small beside its row's peak, and each row's RMS error is small beside its RMS.

    Activations have outliers hundreds of times their RMS, which would hide any error in the other values. So both
    RMS figures leave out the row's largest values.
    """
    finite = np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return False
    sizes = np.abs(np.where(finite, expected, 0))
    errors = np.abs(np.where(finite, got, 0) - np.where(finite, expected, 0))
    counts = finite.sum(axis=1)
    peaks = np.where(counts < _SHORT_ROW, sizes.max(), sizes.max(axis=1))
    if not (errors <= tolerance * peaks[:, None] + _UNDERFLOW).all():
        return False
    for row in np.flatnonzero(counts >= _OUTLIERS):
        ordinary = np.argsort(-sizes[row])[counts[row] // _OUTLIERS :]
        if np.linalg.norm(errors[row, ordinary]) > tolerance * np.linalg.norm(sizes[row, ordinary]) + _UNDERFLOW:
            return False
    return True


@dataclass(frozen=True, eq=False)
class Op(Generic[P, R]):
    """An operation's reference and kernel, with what is needed to check one against the other.

    Arguments are positional. The first `row_args` of them, like the results, have one row for each token.
    """

    reference: Callable[P, R]
    row_args: int
    launch: Callable[Concatenate[Launcher, P], R]
    examples: Callable[[Config, int, mx.Dtype], Iterable[Arguments]] | None = None  # (config, rows, dtype)
    agrees: Callable[[R, R, Arguments], bool] = close  # (kernel's result, reference's result, arguments)
    both_phases: bool = False  # prefill runs the same kernel as a decode step
    native: Callable[..., R] | None = None  # the same by MLX's products on all rows at once, unlike the reference
    prefill_rows: tuple[int, ...] = ()  # if only prefill calls it: a row count for each of its variants
    routed: bool = False  # its second argument is each row's slots in a stack of experts
    activations: tuple[int, ...] = (0,)  # the places of the arguments that a check may fill with any floats
    batch_invariant: bool = False  # the reference is so by itself, on a GPU too
    suffix: str = ""  # of its name, if another operation has the same reference
    version: int = 1  # raise it when the kernel's bits change, so that stored state that it made is computed again

    @property
    def name(self) -> str:
        return self.reference.__name__ + self.suffix

    @property
    def is_matmul(self) -> bool:
        """Whether it multiplies its first argument by weights."""
        return self.routed or self.native is not None

    def select(self, args: Arguments, rows: slice | mx.array) -> Arguments:
        """The arguments for some of the rows."""
        return *(arg if arg is None else arg[rows] for arg in args[: self.row_args]), *args[self.row_args :]

"""An operation: a plain-MLX reference that says what it computes, and a launcher for the kernel that does it fast."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS, Config
from ds4mlx.metal.compare import close
from ds4mlx.metal.launch import Launcher

P = ParamSpec("P")
R = TypeVar("R")
Arguments = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Op(Generic[P, R]):
    """An operation's reference and kernel, with what is needed to check one against the other.

    Arguments are positional. The first `row_args` of them, like the results, have one row for each token.
    """

    reference: Callable[P, R]
    row_args: int
    launch: Callable[Concatenate[Launcher, P], R] | None = None
    examples: Callable[[Config, int, mx.Dtype], Iterable[Arguments]] | None = None  # (config, rows, dtype)
    agrees: Callable[[R, R, Arguments], bool] = close  # (kernel's result, reference's result, arguments)
    most_rows: float = MAX_DECODE_TOKENS  # longer inputs go to MLX, which does large matmuls better
    native: Callable[..., R] | None = None  # the same by MLX's products on all rows at once, unlike the reference
    prefill_rows: tuple[int, ...] = ()  # if only prefill calls it: a row count for each of its variants
    routed: bool = False  # its second argument is each row's slots in a stack of experts
    activations: tuple[int, ...] = (0,)  # the places of the arguments that a check may fill with any floats
    batch_invariant: bool = False  # the reference is so by itself, on a GPU too
    fallback_launches: int = 0  # about how many the reference adds to a V4.1-Flash step or draft; a test counts them
    version: int = 1  # raise it when the kernel's bits change, so that stored state that it made is computed again

    @property
    def name(self) -> str:
        return self.reference.__name__

    @property
    def is_matmul(self) -> bool:
        """Whether it multiplies its first argument by weights."""
        return self.routed or self.native is not None

    def select(self, args: Arguments, rows: slice | mx.array) -> Arguments:
        """The arguments for some of the rows."""
        return *(arg if arg is None else arg[rows] for arg in args[: self.row_args]), *args[self.row_args :]

"""Running a function over a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.metal.op import arrays

R = TypeVar("R")

TILE_BYTES = 1 << 28
"""The size that a tile's largest temporary is kept to."""

ROW_TILE = 64
"""Prefill pads the rows that it gives to MLX to a multiple of this."""


def whole_tiles(rows: int) -> int:
    return -(-rows // ROW_TILE) * ROW_TILE


def by_row(function: Callable[..., R], *per_row: mx.array | None) -> R:
    """`function` of each row alone. MLX picks kernels by shape, so only this keeps a row's bits from its neighbours."""
    return _joined([function(*piece) for piece in _pieces(per_row, 1)])


def invariant(function: Callable[..., R], *per_row: Any) -> R:
    """`function`, batch-invariant in a step: on a GPU, which picks its reductions by shape, each row runs alone."""
    if mx.default_device() == mx.cpu or len(per_row[0]) > MAX_DECODE_TOKENS:
        return function(*per_row)
    return by_row(function, *per_row)


def tiled(function: Callable[..., R], row_bytes: int, *per_row: mx.array | None) -> R:
    """`function` of as many rows at a time as keep a temporary of `row_bytes` a row in TILE_BYTES. A step is whole.

    Their number is a power of two, so that whole tiles of rows leave no short piece.
    """
    most = max(MAX_DECODE_TOKENS, TILE_BYTES // row_bytes)
    return in_pieces(function, 1 << (most.bit_length() - 1), *per_row)


def in_pieces(function: Callable[..., R], rows: int, *per_row: mx.array | None, lazy: bool = False) -> R:
    """`function` of `rows` rows at a time. Unless `lazy`, each of several pieces is evaluated before the next."""
    pieces = _pieces(per_row, rows)
    results = []
    for piece in pieces:
        results.append(function(*piece))
        if len(pieces) > 1 and not lazy:  # MLX would go breadth first, and hold many pieces' temporaries at once
            mx.eval(results[-1])
    return _joined(results)


def in_equal_pieces(function: Callable[..., R], rows: int, *per_row: Any, lazy: bool = True) -> R:
    """`in_pieces`, with the last piece filled up by copies of the last row. So MLX sees one shape for any length."""
    count = len(per_row[0])
    if count % rows == 0:
        return in_pieces(function, rows, *per_row, lazy=lazy)
    places = mx.array(np.minimum(np.arange(count + -count % rows, dtype=np.int32), count - 1))
    padded = (array if array is None else array[places] for array in per_row)
    return rows_of(in_pieces(function, rows, *padded, lazy=lazy), slice(count))


def rows_of(result: Any, rows: slice | mx.array) -> Any:
    """Some rows of an operation's result."""
    return result[rows] if isinstance(result, mx.array) else tuple(array[rows] for array in result)


def _pieces(per_row: Sequence[Any], size: int) -> list[Sequence[Any]]:
    rows = len(per_row[0])
    if rows <= size:
        return [per_row]
    return [[a if a is None else a[start : start + size] for a in per_row] for start in range(0, rows, size)]


def _joined(results: list[Any]) -> Any:
    if len(results) == 1:
        return results[0]
    joined = tuple(mx.concatenate(list(parts)) for parts in zip(*map(arrays, results), strict=True))
    return joined[0] if isinstance(results[0], mx.array) else joined

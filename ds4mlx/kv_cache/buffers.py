"""The two kinds of storage. Both are indexed by position, so rows past the cache's length are simply not there.

MLX updates an array in place only while nothing else holds it. So a step writes first and reads after, and a
`copy.copy` of an array costs nothing until the next write.
"""

from __future__ import annotations

import copy

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.quant.rows import RowFormat, Rows

SPARE_ROWS = 16
"""How far a ring can be rolled back: over the step that was queued ahead, and the block before it.

Session files hold rings as they lie in memory, so this number is part of their format.
"""
assert SPARE_ROWS >= 2 * MAX_DECODE_TOKENS

TABLE_UNIT = 256
"""Tables hold, and the indexer scores, a multiple of this many rows."""


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


class RingBuffer:
    """A ring buffer with one row for each of the last `reach` positions, and some spare."""

    __slots__ = ("data",)

    def __init__(self, data: mx.array) -> None:
        self.data = data

    @classmethod
    def empty(cls, reach: int, width: int, dtype: mx.Dtype) -> RingBuffer:
        return cls(mx.zeros((reach + SPARE_ROWS, width), dtype))

    def copy(self) -> RingBuffer:
        return RingBuffer(copy.copy(self.data))

    def write(self, rows: mx.array, start: int) -> mx.array:
        """Store the rows of positions `start` onward. Returns them and all in their reach, placed as `slots` says."""
        count = len(rows)
        capacity = len(self.data)
        if count > MAX_DECODE_TOKENS:
            both = mx.concatenate([self.data, rows])
            end = start + count
            newest = end - 1 - (end - 1 - np.arange(capacity)) % capacity
            self.data = both[mx.array(slots(newest, start, count, capacity).clip(0))]
            return both
        first = start % capacity
        if (room := capacity - first) >= count:
            self.data[first : first + count] = rows
        else:
            self.data[first:] = rows[:room]
            self.data[: count - room] = rows[room:]
        return self.data


def slots(positions: NDArray[np.int64], start: int, count: int, capacity: int) -> NDArray[np.int32]:
    """Where `positions` lie in the array that a ring's write of `count` rows at `start` returned; -1 if negative."""
    places = positions % capacity
    if count > MAX_DECODE_TOKENS:
        places = np.where(positions < start, places, positions - start + capacity)
    return np.where(positions < 0, -1, places).astype(np.int32)


class CompressedCache:
    """An append-only table with one packed row for every `ratio` positions, from the first."""

    __slots__ = ("data", "format", "ratio")

    def __init__(self, format: RowFormat, ratio: int) -> None:
        self.format = format
        self.ratio = ratio
        self.data = mx.zeros((0, format.nbytes), mx.uint8)

    @property
    def rows(self) -> Rows:
        return Rows(self.data, self.format)

    def reserve(self, positions: int) -> None:
        if (missing := round_up(positions // self.ratio + 1, TABLE_UNIT) - len(self.data)) > 0:
            self.data = mx.pad(self.data, [(0, missing), (0, 0)])
            mx.eval(self.data)  # now, so that only one table at a time exists twice

    def write(self, rows: mx.array, start: int) -> None:
        """Store the rows of the groups that positions `start` onward complete."""
        first = start // self.ratio
        self.data[first : first + len(rows)] = rows

"""Everything that the model remembers of one sequence, and the snapshot that can take it back."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import mlx.core as mx

from ds4mlx.kv_cache.buffers import SPARE_ROWS, TABLE_UNIT, CompressedCache, RingBuffer

_LEAST_CAPACITY = 1024


@dataclass(slots=True)
class LayerCache:
    """One layer's KV cache. Only a layer that compresses has more than a window."""

    window: RingBuffer
    rows: CompressedCache | None = None
    keys: CompressedCache | None = None
    row_group: list[RingBuffer] = field(default_factory=list)  # the projections of positions not yet pooled into a row
    key_group: list[RingBuffer] = field(default_factory=list)  # and into a key

    @property
    def rings(self) -> list[RingBuffer]:
        return [self.window, *self.row_group, *self.key_group]

    @property
    def tables(self) -> list[CompressedCache]:
        return [table for table in (self.rows, self.keys) if table]

    @property
    def arrays(self) -> list[mx.array]:
        return [ring.data for ring in self.rings] + [table.data for table in self.tables]

    def branch(self) -> LayerCache:
        """With rings of its own but the same tables, which may be written past the length at no risk."""
        row_group, key_group = ([ring.copy() for ring in group] for group in (self.row_group, self.key_group))
        return LayerCache(self.window.copy(), self.rows, self.keys, row_group, key_group)


@dataclass(frozen=True)
class Snapshot:
    """A copy of the ring buffers at one length. With the compressed rows up to there, that is the whole state."""

    length: int
    min_prompt_length: int  # as in Cache
    rings: tuple[mx.array, ...]

    @classmethod
    def of(cls, layers: Iterable[LayerCache], length: int, min_prompt_length: int) -> Snapshot:
        return cls(length, min_prompt_length, tuple(copy.copy(ring.data) for layer in layers for ring in layer.rings))

    @cached_property
    def nbytes(self) -> int:
        return sum(ring.nbytes for ring in self.rings)


class Cache:
    """One sequence's KV cache: the state after the first `length` of `tokens`. Later tokens have yet to be run.

    Prefill leaves out the windows that the end of its prompt does not need. So in mid-prompt the state is partial:
    it serves only runs that go on to `min_prompt_length` or further. Once `min_prompt_length` is `length`, it is whole.
    """

    def __init__(self, layers: list[LayerCache], context: int) -> None:
        self.layers = layers  # the backbone's, then the drafter's
        self.context = context
        self.tokens: list[int] = []
        self.length = self.min_prompt_length = 0
        self.min_length = 0  # the length can be moved back this far with nothing lost
        self.capacity = 0
        self.rings = [ring for layer in layers for ring in layer.rings]
        self.tables = [table for layer in layers for table in layer.tables]
        self._zero = mx.array(0, mx.uint8)  # `mx.zeros` would allocate one
        mx.eval(self.arrays)

    @property
    def arrays(self) -> list[mx.array]:
        return [ring.data for ring in self.rings] + [table.data for table in self.tables]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def reserve(self, positions: int) -> None:
        """Make room for this many positions. Capacity doubles, so a row is moved once on average."""
        if positions > self.capacity:
            capacity = max(positions, min(max(2 * self.capacity, _LEAST_CAPACITY), self.context))
            for table in self.tables:
                table.reserve(capacity)
            self.capacity = capacity

    def set_tables(self, tables: Sequence[mx.array], length: int) -> None:
        """Take these arrays as the tables, good for `length` positions. Room far beyond that is given up."""
        self.capacity = 0
        for table, data in zip(self.tables, tables, strict=True):
            roomy = len(data) * table.ratio > 4 * max(length, _LEAST_CAPACITY, TABLE_UNIT * table.ratio)
            table.data = data[: length // table.ratio] if roomy else copy.copy(data)
            table.reserve(length)
        self.capacity = min((len(table.data) * table.ratio - 1 for table in self.tables), default=0)

    def begin_step(self, rows: int) -> None:
        """Call before a step writes `rows` positions past the length."""
        assert self.min_prompt_length == self.length
        self.reserve(self.length + rows)
        self.min_length = max(self.min_length, self.length + rows - SPARE_ROWS)

    def set_length(self, length: int) -> None:
        """Keep rows that a step has written, or give up rows down to `min_length`."""
        assert length >= self.min_length
        self.length = self.min_prompt_length = length

    def snapshot(self) -> Snapshot:
        return Snapshot.of(self.layers, self.length, self.min_prompt_length)

    def restore(self, snapshot: Snapshot) -> None:
        self.clear()  # so that an interrupt cannot leave one length with another's rings
        for ring, data in zip(self.rings, snapshot.rings, strict=True):
            ring.data = copy.copy(data)
        self.length = snapshot.length
        self.min_prompt_length = snapshot.min_prompt_length
        self.min_length = snapshot.length

    def clear(self) -> None:
        self.length = self.min_prompt_length = self.min_length = 0

    def reset(self) -> None:
        """Clear it, and let go of every array. The new ones are lazy, so this works even when memory has run out."""
        self.clear()
        self.capacity = 0
        for ring in self.rings:
            ring.data = mx.full(ring.data.shape, self._zero, ring.data.dtype)
        for table in self.tables:
            table.data = mx.full((0, table.format.nbytes), self._zero, mx.uint8)

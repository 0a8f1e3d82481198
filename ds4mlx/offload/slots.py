"""A stack of experts in MLX's memory, which an `ExpertLoader` fills without MLX's knowledge."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.checkpoint.stored import StoredExpert, allocate, bytes_of
from ds4mlx.offload.disk_queue import Priority, Transfer
from ds4mlx.offload.loader import ExpertLoader
from ds4mlx.quant.matrix import ExpertStack, Form


class _Pin(NamedTuple):
    """Queued work, and the slots that it may read."""

    slots: Collection[int]
    work: mx.array


class Slots:
    """Room for `count` experts. No slot is written while queued work can read it, nor by two reads at once."""

    def __init__(self, forms: Iterable[Form], count: int, loader: ExpertLoader) -> None:
        self.count = count
        self.stack = ExpertStack(*(allocate(form, count) for form in forms))
        self.filling: dict[int, Transfer] = {}  # by slot, until someone has waited for it
        self._loader = loader
        self._views = [bytes_of(matrix.arrays) for matrix in self.stack]
        self._pins: list[_Pin] = []  # the oldest first

    @property
    def pinned(self) -> list[int]:
        """The slots that queued work may be reading."""
        return [slot for pin in self._pins for slot in pin.slots]

    def read(self, slot: int, expert: StoredExpert, priority: Priority) -> None:
        """Start to fill a slot from disk."""
        matrices = zip(expert, self._views, strict=True)
        reads = (read for matrix, views in matrices for read in matrix.reads([view[slot] for view in views]))
        transfer = Transfer.of_reads(reads, priority)
        self._vacate(slot)
        self.filling[slot] = transfer  # before it is queued, so that Ctrl-C cannot leave a write that nobody knows of
        self._loader.submit(transfer)

    def copy(self, slot: int, other: Slots, source: int) -> None:
        """Fill a slot from the slot `source` of another stack, which is whole."""
        self._vacate(slot)
        for views, other_views in zip(self._views, other._views, strict=True):
            for view, other_view in zip(views, other_views, strict=True):
                view[slot] = other_view[source]

    def is_whole(self, slot: int) -> bool:
        """Whether the slot's last read is complete."""
        return slot not in self.filling or self.filling[slot].complete

    def promote(self, slot: int) -> None:
        """Put the slot's read, if it has one, before all that nobody waits for."""
        if slot in self.filling:
            self._loader.promote(self.filling[slot])

    def wait(self, slot: int) -> None:
        """Return once the slot is whole. If its read has failed, raise that error until `reset` is called."""
        if transfer := self.filling.get(slot):
            self._loader.wait(transfer)
            if transfer.error:
                raise transfer.error
            assert transfer.complete
            del self.filling[slot]

    def cancel(self, slot: int) -> bool:
        """Stop the slot's read, without waiting for it. Returns whether the slot is whole all the same."""
        if self.is_whole(slot):
            self.filling.pop(slot, None)
            return True
        self._loader.cancel(self.filling[slot])
        return False

    def cancel_all(self) -> list[int]:
        """Stop every read, and wait until none writes. Returns the slots that are not whole."""
        for transfer in self.filling.values():
            self._loader.cancel(transfer)
        for transfer in self.filling.values():
            self._loader.wait(transfer)
        return [slot for slot, transfer in self.filling.items() if not transfer.complete]

    def pin(self, slots: Collection[int], work: mx.array, *later: mx.array) -> None:
        """Queue `work`, which reads these slots, and `later` with it. Then wait for the work that was pinned before.

        A write to one of the slots first waits for `work`.
        """
        self._pins.append(_Pin(slots, work))
        mx.async_eval(work, *later)
        self._unpin(keep=1)

    def reset(self) -> None:
        """After `cancel_all`, forget the reads, and wait for the queued work."""
        self.filling.clear()
        while self._pins:
            with suppress(RuntimeError):  # work that has failed may fail again, and its request has had the error
                self._unpin()

    def close(self) -> None:
        """Free the memory."""
        self.cancel_all()
        self.reset()
        del self.stack, self._views

    def _unpin(self, keep: int = 0) -> None:
        """Wait for all but the last `keep` of the pinned works."""
        while len(self._pins) > keep:
            try:
                mx.eval(self._pins[0].work)
            finally:  # work that has failed reads no more either
                del self._pins[0]

    def _vacate(self, slot: int) -> None:
        """Wait until nothing reads or writes the slot."""
        if slot in self.pinned:
            self._unpin()
        if earlier := self.filling.get(slot):
            self._loader.cancel(earlier)
            self._loader.wait(earlier)
            del self.filling[slot]

"""A stack of experts in MLX's memory, which an `ExpertLoader` fills behind MLX's back."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress

import mlx.core as mx

from ds4mlx.checkpoint.stored import StoredExpert, allocate, bytes_of
from ds4mlx.offload.disk_queue import Copy, Priority, Transfer
from ds4mlx.offload.loader import ExpertLoader
from ds4mlx.quant.matrix import ExpertStack, Form


class Slots:
    """Room for `count` experts. No slot is written while queued work or a copy reads it, nor by two fills at once."""

    def __init__(self, forms: Iterable[Form], count: int, loader: ExpertLoader) -> None:
        self.count = count
        self.stack = ExpertStack(*(allocate(form, count) for form in forms))
        self.filling: dict[int, Transfer] = {}  # by slot, until someone has waited for it
        self.pinned: Collection[int] = ()  # the slots that queued work may be reading
        self._loader = loader
        self._views = [bytes_of(matrix.arrays) for matrix in self.stack]
        self._copies: dict[int, list[Transfer]] = {}  # by the slot that they read
        self._queued: mx.array | None = None  # the last work that reads the pinned slots

    def read(self, slot: int, expert: StoredExpert, priority: Priority) -> None:
        """Start to fill a slot from disk."""
        matrices = zip(expert, self._views, strict=True)
        reads = (read for matrix, views in matrices for read in matrix.reads([view[slot] for view in views]))
        self._start(slot, Transfer.of_reads(reads, priority))

    def copy(self, slot: int, source: int) -> None:
        """Start to fill a slot from another, which is whole."""
        transfer = Transfer([Copy(view[slot], view[source]) for views in self._views for view in views], Priority.MISS)
        self._start(slot, transfer, source)

    def is_whole(self, slot: int) -> bool:
        """Whether the slot's last fill is complete."""
        return slot not in self.filling or self.filling[slot].complete

    def is_from_disk(self, slot: int) -> bool:
        """Whether the slot has a read that nobody has waited for yet."""
        return slot in self.filling and not isinstance(self.filling[slot].pieces[0], Copy)

    def promote(self, slot: int) -> None:
        """Put the slot's fill, if it has one, before all that nobody waits for."""
        if slot in self.filling:
            self._loader.promote(self.filling[slot])

    def wait(self, slot: int) -> None:
        """Return once the slot is whole. If its fill has failed, raise that error until `reset` is called."""
        if transfer := self.filling.get(slot):
            self._loader.wait(transfer)
            if transfer.error:
                raise transfer.error
            assert transfer.complete
            del self.filling[slot]

    def cancel(self, slot: int) -> bool:
        """Stop the slot's fill, without waiting for it. Returns whether the slot is whole all the same."""
        if self.is_whole(slot):
            self.filling.pop(slot, None)
            return True
        self._loader.cancel(self.filling[slot])
        return False

    def cancel_all(self) -> list[int]:
        """Stop every fill, and wait until none writes. Returns the slots that are not whole."""
        for transfer in self.filling.values():
            self._loader.cancel(transfer)
        for transfer in self.filling.values():
            self._loader.wait(transfer)
        return [slot for slot, transfer in self.filling.items() if not transfer.complete]

    def pin(self, slots: Collection[int], work: mx.array) -> None:
        """Queue `work`, the last that reads these slots. A fill of one of them first waits for it."""
        self.unpin()  # the work before it is usually done by now, so this does not wait
        self._queued = work
        self.pinned = slots
        mx.async_eval(work)

    def unpin(self) -> None:
        """Wait until no queued work reads a slot."""
        try:
            if self._queued is not None:
                mx.eval(self._queued)
        finally:  # work that has failed reads no more either
            self._queued = None
            self.pinned = ()

    def reset(self) -> None:
        """After `cancel_all`, forget the fills and the queued work."""
        self.filling.clear()
        self._copies.clear()
        with suppress(RuntimeError):  # work that has failed may fail again, and its request has had the error
            self.unpin()

    def close(self) -> None:
        self.cancel_all()
        vars(self).clear()

    def _start(self, slot: int, transfer: Transfer, source: int | None = None) -> None:
        if slot in self.pinned:
            self.unpin()
        for copy in self._copies.get(slot, ()):
            self._loader.wait(copy)
        self._copies.pop(slot, None)
        if earlier := self.filling.get(slot):
            self._loader.cancel(earlier)
            self._loader.wait(earlier)
        self.filling[slot] = transfer  # before it is queued, so that Ctrl-C cannot leave a write that nobody knows of
        if source is not None:
            self._copies[source] = [*(copy for copy in self._copies.get(source, ()) if not copy.complete), transfer]
        self._loader.submit(transfer)

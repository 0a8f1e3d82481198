"""Transfers into expert slots, the pieces that they are cut into, and each disk's queue of those pieces."""

from __future__ import annotations

import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from ds4mlx.checkpoint.shard import OpenShard, Read, Shard, coalesce
from ds4mlx.errors import CheckpointError
from ds4mlx.offload.mirrors import Mirror

PIECE_BYTES = 2 << 20
"""The most that one read takes. An expert of the release is 12 pieces, and an SSD needs about 9 in flight."""

THREADS = 16
"""For each disk."""

_SPEED_DECAY = 0.995  # for each piece from any disk, so speeds are those of the last 400 MB or so
_STALE = 0.005  # the weight that one piece has left after some 2 GB


class Priority(IntEnum):
    """How urgent a transfer is. Lower values go first."""

    MISS = 0  # the model is waiting for it
    AHEAD = 1  # a later layer will probably need it
    GUESS = 2  # the next layer of a decode step may need it


# A piece starts only while its disk has fewer than this many in flight. So a miss finds free threads, and a wrong
# guess is dropped with most of its pieces unread.
_MAX_IN_FLIGHT = {Priority.MISS: THREADS, Priority.AHEAD: 9, Priority.GUESS: 4}


@dataclass(eq=False)
class Transfer:
    """The pieces that fill one slot. Once it is given to an `ExpertLoader`, only that changes it."""

    pieces: Sequence[Read]
    priority: Priority
    finished: int = 0
    running: int = 0
    error: BaseException | None = None
    cancelled: bool = False

    @classmethod
    def of_reads(cls, reads: Iterable[Read], priority: Priority) -> Transfer:
        """The largest pieces come first, so that the small ones even out the disks' shares."""
        return cls(sorted(coalesce(reads, PIECE_BYTES), key=lambda piece: -piece.nbytes), priority)

    @property
    def complete(self) -> bool:
        return self.finished == len(self.pieces)


class DiskQueue:
    """One disk's queue of pieces, and its measured speed. The disk is the model's own, or that of `mirror`."""

    def __init__(self, lock: threading.Lock, page_cache: bool, mirror: Mirror | None = None) -> None:
        self.mirror = mirror
        self.connected = True
        self.wake = threading.Condition(lock)
        self.queues: dict[Priority, dict[Transfer, deque[Read]]] = {priority: {} for priority in Priority}
        self.running = 0
        self.backlog = 0  # bytes, queued or in flight
        self.bytes_read = 0
        self._page_cache = page_cache
        self._recent_pieces = 0.0
        self._recent_bytes = 1.0  # until they are measured, all disks are alike
        self._recent_seconds = 1e-9
        self._busy_since = 0.0
        self._opening = threading.Lock()
        self._open: weakref.WeakValueDictionary[Shard, OpenShard] = weakref.WeakValueDictionary()

    def seconds_until(self, piece: Read) -> float:
        """When it would finish one more piece, at the speed that it has had while it was busy.

        A disk whose speed is stale claims the piece. Otherwise one stall, as when it wakes, would retire it for good.
        """
        if self._recent_pieces < _STALE and not self.backlog:
            return 0.0
        return (self.backlog + piece.nbytes) * self._recent_seconds / self._recent_bytes

    def age(self) -> None:
        """Give its measurements a little less weight."""
        if self._recent_pieces >= _STALE:
            self._recent_pieces *= _SPEED_DECAY
            self._recent_bytes *= _SPEED_DECAY
            self._recent_seconds *= _SPEED_DECAY

    def put(self, transfer: Transfer, piece: Read) -> None:
        self.queues[transfer.priority].setdefault(transfer, deque()).append(piece)
        self.backlog += piece.nbytes
        self.wake.notify()

    def remove(self, transfer: Transfer) -> deque[Read]:
        """Take out those of a transfer's pieces that have not started."""
        pieces = self.queues[transfer.priority].pop(transfer, deque())
        self.backlog -= sum(piece.nbytes for piece in pieces)
        return pieces

    def start(self) -> tuple[Transfer, Read] | None:
        """Take the most urgent piece, if it may start now."""
        for priority, queue in self.queues.items():
            if queue and self.running < _MAX_IN_FLIGHT[priority]:
                transfer, pieces = next(iter(queue.items()))
                piece = pieces.popleft()
                if not pieces:
                    del queue[transfer]
                if not self.running:
                    self._busy_since = time.perf_counter()
                self.running += 1
                self.bytes_read += piece.nbytes
                return transfer, piece
        return None

    def run(self, piece: Read) -> None:
        """Read a piece. This alone is called without the lock."""
        shard = self.mirror.shards[piece.shard] if self.mirror else piece.shard
        with self._opening:  # the reads that are in flight share a descriptor, and none is held between them
            file = self._open.get(shard)
            if file is None:
                file = self._open[shard] = shard.open(self._page_cache)
        try:
            file.read(piece.offset, piece.buffers)
        except CheckpointError:
            with self._opening:  # the error keeps the descriptor alive, which stays dead even if its disk comes back
                self._open.pop(shard, None)
            raise

    def finish(self, piece: Read) -> None:
        now = time.perf_counter()
        self._recent_pieces += 1
        self._recent_bytes += piece.nbytes
        self._recent_seconds += now - self._busy_since
        self._busy_since = now
        self.running -= 1
        self.backlog -= piece.nbytes

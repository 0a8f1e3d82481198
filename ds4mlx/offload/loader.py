"""The threads that fill expert slots: in small pieces, the most urgent first, and from every disk that has the model.

Nothing here touches MLX. The threads are apart from those that read Engram's rows, which so never wait behind experts.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterable, Sequence
from operator import methodcaller

from ds4mlx.checkpoint.shard import Read
from ds4mlx.disk_wait import waiting_for_disk
from ds4mlx.errors import CheckpointError
from ds4mlx.offload.disk_queue import THREADS, DiskQueue, Priority, Transfer
from ds4mlx.offload.mirrors import Mirror

log = logging.getLogger("ds4mlx")


class ExpertLoader:
    """The threads that run transfers. Each piece of a read goes to the disk that should finish it first.

    A mirror that fails is left out, and the other disks read its pieces. A failure of the model's own disk is an error.
    """

    def __init__(self, mirrors: Sequence[Mirror] = (), page_cache: bool = True) -> None:
        self._lock = threading.Lock()
        self._progress = threading.Condition(self._lock)
        self._closed = False
        self.disks = [DiskQueue(self._lock, page_cache, mirror) for mirror in (None, *mirrors)]
        self.seconds_waited = 0.0
        self._threads = [
            threading.Thread(target=self._work, args=(disk,), name="ds4mlx-experts", daemon=True)
            for disk in self.disks * THREADS
        ]
        for thread in self._threads:
            thread.start()

    @property
    def bytes_read(self) -> int:
        """From all disks. A piece counts from when it starts."""
        return sum(disk.bytes_read for disk in self.disks)

    def submit(self, transfer: Transfer) -> None:
        with self._lock:
            self._queue(transfer, transfer.pieces)

    def promote(self, transfer: Transfer) -> None:
        """Make a transfer a miss."""
        with self._lock:
            if transfer.priority != Priority.MISS:
                pieces = self._remove(transfer)
                transfer.priority = Priority.MISS
                self._queue(transfer, pieces)

    def cancel(self, transfer: Transfer) -> None:
        """Drop the pieces that have not started. Those that have may still be writing until `wait` returns."""
        with self._lock:
            transfer.cancelled = True
            self._remove(transfer)

    def wait(self, transfer: Transfer) -> None:
        """Wait until a transfer writes no more: it is complete, or has failed or been cancelled."""
        self.promote(transfer)
        started = time.perf_counter()
        with waiting_for_disk(), self._lock:
            while transfer.running or not (transfer.complete or transfer.cancelled):
                self._progress.wait()
        self.seconds_waited += time.perf_counter() - started

    def reconnect(self) -> None:
        """Use again the mirrors that had failed, if their files are back and unchanged."""
        for disk in self.disks:
            if disk.mirror and not disk.connected:
                disk.connected = disk.mirror.is_available()

    def close(self) -> None:
        """End the threads, once the pieces in flight are done."""
        with self._lock:
            self._closed = True
            for disk in self.disks:
                disk.wake.notify_all()
        for thread in self._threads:
            thread.join()

    def _queue(self, transfer: Transfer, pieces: Iterable[Read]) -> None:
        disks = [disk for disk in self.disks if disk.connected]
        for piece in pieces:
            min(disks, key=methodcaller("seconds_until", piece)).put(transfer, piece)

    def _remove(self, transfer: Transfer) -> list[Read]:
        return [piece for disk in self.disks for piece in disk.remove(transfer)]

    def _work(self, disk: DiskQueue) -> None:
        while self._run_next(disk):
            pass

    def _run_next(self, disk: DiskQueue) -> bool:
        """Wait for a piece and run it. An idle thread holds no piece, and so keeps no slot's memory alive."""
        with self._lock:
            while True:
                if self._closed:
                    return False
                if job := disk.start():
                    break
                disk.wake.wait()
            transfer, piece = job
            transfer.running += 1
        failure = None
        try:
            disk.run(piece)
        except Exception as error:
            failure = error
        with self._lock:
            disk.finish(piece)
            for other in self.disks:
                other.age()
            transfer.running -= 1
            if failure is None:
                transfer.finished += 1
            elif disk.mirror and isinstance(failure, CheckpointError):
                self._disconnect(disk, failure)
                self._queue(transfer, [] if transfer.cancelled else [piece])
            else:
                transfer.error = failure
                transfer.cancelled = True
                self._remove(transfer)
            if not transfer.running:
                self._progress.notify_all()
        return True

    def _disconnect(self, disk: DiskQueue, error: CheckpointError) -> None:
        assert disk.mirror
        if disk.connected:
            log.warning("Experts are now read without the mirror %s. %s", disk.mirror.folder, error)
        disk.connected = False
        for transfers in disk.queues.values():
            for transfer in list(transfers):
                self._queue(transfer, disk.remove(transfer))

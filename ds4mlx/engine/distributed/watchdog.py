"""The way out when a rank is lost in the middle of a step.

MLX reports a lost peer to the collective that meets it, but those queued behind that one wait for ever, and so does
the thread that evaluates them. Nothing can interrupt it, so all that is left is to say why and end the process.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ds4mlx.disk_wait import is_waiting_for_disk

# Work uses the CPU, and so does waiting for a live peer, as MLX polls. Only waiting for a lost one does not.
IDLE_SECONDS = 15
_IDLE_LOAD = 0.05
# A pulled cable closes no connection, and is polled for ever. No step or layer takes nearly this long.
SILENT_SECONDS = 600


class Watchdog:
    """A thread that watches this rank's work, for when a peer is lost."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._work: threading.Thread | None = None
        self._phase = 0
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="ds4mlx-watchdog", daemon=True).start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around work that all ranks have begun, and that waits for nothing but them."""
        outer = self._work
        self._work = threading.current_thread()
        self._phase += 1
        try:
            yield
        finally:
            self._work = outer

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        phase = -1
        used = 0.0
        seconds = 0
        idle = 0
        while not self._closed.wait(1):  # ticks and not a clock, so that a suspended process is not taken for stuck
            before = used
            used = time.process_time()
            if (thread := self._work) is None or phase != self._phase or is_waiting_for_disk(thread):
                phase = self._phase
                seconds = 0
                idle = 0
                continue
            seconds = seconds + 1
            idle = idle + 1 if used - before < _IDLE_LOAD else 0
            if idle >= IDLE_SECONDS or seconds >= SILENT_SECONDS:
                logging.getLogger("ds4mlx").error(lost(self._rank))
                os._exit(1)


def lost(rank: int) -> str:
    return f"Rank {rank} has lost another rank: its process ended or its link went down. Start all ranks again."

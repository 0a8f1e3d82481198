"""Downloads one file: several ranges at once, from where the last attempt stopped, checked against the Hub's hash.

huggingface_hub's own download starts a file again after an interruption, and refuses one over 50 GB without Xet.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from ds4mlx.errors import DownloadError
from ds4mlx.hub.partial import PartialFile
from ds4mlx.hub.remote import RemoteFile
from ds4mlx.hub.retries import Retrier

CONNECTIONS = 4

REQUEST_SECONDS = 30.0
"""A range that takes longer continues on a new connection. So one that has slowed to a trickle holds nothing up."""

_HASH_BLOCK = 8 << 20
_REPORT_SECONDS = 0.1


def download_file(remote: RemoteFile, path: Path, advance: Callable[[int], None]) -> None:
    """Makes `path` a checked copy of `remote`. `advance` is told of new bytes, on the calling thread."""
    with PartialFile(path, remote.size) as file:
        if _Transfer(remote, file).run(advance):
            file.finish()
            return
        file.discard()
    raise DownloadError(
        f"{remote.name} arrived damaged: its hash is not the Hub's, so it was deleted. Run this again to fetch it; "
        "the other files are kept. If it recurs, suspect the proxy, the mirror or the disk."
    )


class _Transfer:
    """Worker threads fill the file's pieces in order, and the calling thread hashes behind them."""

    def __init__(self, remote: RemoteFile, file: PartialFile) -> None:
        self._remote = remote
        self._file = file
        self._retrier = Retrier()
        self._queue = deque(index for index in range(len(file.pieces)) if file.missing(index))
        self._failures: list[Exception] = []
        self._worker_ended = threading.Event()

    def run(self, advance: Callable[[int], None]) -> bool:
        """Returns whether the finished file has the right hash."""
        file = self._file
        hashers = self._remote.hashers()
        hashed = 0
        reported = file.written_bytes
        try:
            self._start_workers()
            while hashed < file.size:
                self._worker_ended.clear()
                if self._failures:
                    raise self._failures[0]
                block = file.read(hashed, min(_HASH_BLOCK, file.contiguous_bytes - hashed))
                for hasher in hashers:
                    hasher.update(block)
                hashed += len(block)
                written = file.written_bytes
                advance(written - reported)
                reported = written
                if len(block) < _HASH_BLOCK and written < file.size:
                    self._worker_ended.wait(_REPORT_SECONDS)
        finally:
            self._retrier.cancelled.set()
        return any(hasher.hexdigest() == self._remote.digest for hasher in hashers)

    def _start_workers(self) -> None:
        if not self._queue:
            return
        if self._retrier.call(self._remote.honours_ranges):
            jobs = [self._fetch_pieces] * min(CONNECTIONS, len(self._queue))
        else:
            jobs = [partial(self._retrier.call, self._fetch_whole)]
        for job in jobs:
            # Daemons that are never joined, so that Ctrl-C does not wait for a silent connection.
            threading.Thread(target=self._work, args=(job,), name="ds4mlx-download", daemon=True).start()

    def _work(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            self._failures.append(error)
        self._worker_ended.set()

    def _fetch_pieces(self) -> None:
        while (index := self._next_piece()) is not None:
            while self._file.missing(index) and not self._retrier.cancelled.is_set():
                self._retrier.call(partial(self._fetch_rest, index))

    def _next_piece(self) -> int | None:
        with suppress(IndexError):
            return self._queue.popleft()
        return None

    def _fetch_rest(self, index: int) -> None:
        if missing := self._file.missing(index):
            self._fetch(missing, deadline=time.monotonic() + REQUEST_SECONDS)

    def _fetch_whole(self) -> None:
        """A server that ignores ranges can only send everything. What is already here is passed over."""
        self._fetch(range(self._file.size), deadline=float("inf"))

    def _fetch(self, offsets: range, deadline: float) -> None:
        offset = offsets.start
        with closing(self._remote.stream(offsets.start, offsets.stop)) as chunks:
            for chunk in chunks:
                if self._file.write(offset, chunk):
                    self._retrier.note_progress()
                offset += len(chunk)
                if offset < offsets.stop and (time.monotonic() > deadline or self._retrier.cancelled.is_set()):
                    return

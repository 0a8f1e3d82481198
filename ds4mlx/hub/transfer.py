"""Fetches one file: several ranges at once, from where the last attempt stopped, checked against the Hub's hash.

huggingface_hub's own download starts a file again after an interruption, and refuses one over 50 GB without Xet.
"""

from __future__ import annotations

import errno
import logging
import os
import struct
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Self

from ds4mlx.checkpoint import integrity
from ds4mlx.checkpoint.shard import Shard
from ds4mlx.errors import CheckpointError, ResourceError
from ds4mlx.hub.repository import DamagedDownloadError, RemoteFile, Repository, Retrier, translate_hub_errors

CONNECTIONS = 4

PIECE = 32 << 20
"""Bytes in one range request."""

REQUEST_SECONDS = 30.0
"""A range that takes longer continues on a new connection. So one that has slowed to a trickle holds nothing up."""

_BLOCK = 8 << 20  # bytes that are hashed or copied at a time
_REPORT_SECONDS = 0.1
_RECORD = struct.Struct("<QQ")  # the offset in the file up to which a piece is written, and the piece's checksum

Stream = Callable[[int, int], Generator[bytes, None, None]]
"""Yields a file's bytes from one offset up to another."""


def fetch_file(
    repository: Repository, name: str, path: Path, advance: Callable[[int], None], local_copy: Path | None = None
) -> None:
    """Makes `path` a checked copy of a repository's file, from `local_copy` if that is intact and else from the Hub.

    `advance` is told of new bytes, on the calling thread.
    """
    remote = repository.files[name]
    failure = f"The download of {repository.where(name)} stopped"
    remedy = "Run this again; it continues from the same byte."
    try:
        if local_copy and _copy(local_copy, remote, path, advance):
            return
        with translate_hub_errors(repository.origin, failure, remedy):
            _fill(remote, remote.stream, path, advance)
    except OSError as error:
        cause = "the disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror or error
        raise ResourceError(f"{failure}: cannot write to {path.parent}: {cause}. {remedy}") from error
    start = repository.starts.get(name, b"")  # the header that the caller relies on was read without a hash
    if Shard(path, remote.size).open().gather([0], len(start)) != start:
        raise DamagedDownloadError(name)


def _copy(source: Path, remote: RemoteFile, path: Path, advance: Callable[[int], None]) -> bool:
    """Fills `path` from a file on this machine, and returns whether that file was intact."""
    try:
        _fill(remote, partial(_read_local, Shard(source, remote.size)), path, advance)
    except (CheckpointError, DamagedDownloadError):
        logging.getLogger("ds4mlx").warning("%s is damaged, so the Hub's file is fetched.", source)
        return False
    return True


def _read_local(source: Shard, start: int, stop: int) -> Generator[bytes, None, None]:
    file = source.open(cached=False)
    for offset in range(start, stop, _BLOCK):
        yield file.gather([offset], min(_BLOCK, stop - offset))


def _fill(remote: RemoteFile, stream: Stream, path: Path, advance: Callable[[int], None]) -> None:
    with PartialFile(path, remote.size) as file:
        digests = _Transfer(stream, file).run(remote.digest, advance)
        if remote.digest not in digests:
            file.discard()
            raise DamagedDownloadError(remote.name)
        file.finish()
    integrity.remember_sha256(path, digests[0])


class _Transfer:
    """Worker threads fill the file's pieces in order, and the calling thread hashes behind them."""

    def __init__(self, stream: Stream, file: PartialFile) -> None:
        self._stream = stream
        self._file = file
        self._retrier = Retrier()
        self._queue = deque(index for index in range(len(file.pieces)) if file.missing(index))
        self._failures: list[Exception] = []
        self._worker_ended = threading.Event()

    def run(self, digest: str, advance: Callable[[int], None]) -> list[str]:
        """Returns the finished file's hashes, by each of the `integrity.hashers` for `digest`."""
        file = self._file
        hashers = integrity.hashers(file.size, digest)
        hashed = 0
        reported = file.written_bytes
        try:
            for _ in range(min(CONNECTIONS, len(self._queue))):
                # Daemons that are never joined, so that Ctrl-C does not wait for a silent connection.
                threading.Thread(target=self._work, name="ds4mlx-download", daemon=True).start()
            while hashed < file.size:
                self._worker_ended.clear()
                if self._failures:
                    raise self._failures[0]
                block = file.read(hashed, min(_BLOCK, file.contiguous_bytes - hashed))
                for hasher in hashers:
                    hasher.update(block)
                hashed += len(block)
                written = file.written_bytes
                advance(written - reported)
                reported = written
                if len(block) < _BLOCK and written < file.size:
                    self._worker_ended.wait(_REPORT_SECONDS)
        finally:
            self._retrier.cancelled.set()
        return [hasher.hexdigest() for hasher in hashers]

    def _work(self) -> None:
        try:
            while (index := self._next_piece()) is not None:
                while self._file.missing(index) and not self._retrier.cancelled.is_set():
                    self._retrier.call(partial(self._fetch_rest, index))
        except Exception as error:
            self._failures.append(error)
        self._worker_ended.set()

    def _next_piece(self) -> int | None:
        try:
            return self._queue.popleft()
        except IndexError:
            return None

    def _fetch_rest(self, index: int) -> None:
        missing = self._file.missing(index)
        if not missing:
            return
        deadline = time.monotonic() + REQUEST_SECONDS
        with closing(self._stream(missing.start, missing.stop)) as chunks:
            for chunk in chunks:
                self._file.append(index, chunk)
                self._retrier.note_progress()
                if self._file.missing(index) and (time.monotonic() > deadline or self._retrier.cancelled.is_set()):
                    return


class PartialFile:
    """The unfinished file that will become `path`, which a later process can continue after a kill or a power cut.

    The file is divided into pieces, and one thread fills each piece from its start. A journal beside it has a record
    for each piece: how many of its bytes are written, and their CRC-32. A piece is synced to the disk before it is
    recorded as full, so on resuming only the unfinished pieces need their checksums compared.
    """

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self.size = size
        self.pieces = [range(start, min(start + PIECE, size)) for start in range(0, size, PIECE)]
        self.data_path = path.with_name(f"{path.name}.data.incomplete")
        self.journal_path = path.with_name(f"{path.name}.journal.incomplete")
        self._ends = [piece.start for piece in self.pieces]
        self._checksums = [0] * len(self.pieces)
        self._lock = threading.Lock()
        self._read_journal()

    @property
    def written_bytes(self) -> int:
        return sum(end - piece.start for end, piece in zip(self._ends, self.pieces, strict=True))

    @property
    def contiguous_bytes(self) -> int:
        """The length of the file's start that has no gap."""
        return next((end for end, piece in zip(self._ends, self.pieces, strict=True) if end < piece.stop), self.size)

    def missing(self, index: int) -> range:
        """The offsets that a piece still lacks."""
        return range(self._ends[index], self.pieces[index].stop)

    def __enter__(self) -> Self:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.data_path.touch()
        self.journal_path.touch()
        self._data = self.data_path.open("r+b", buffering=0)
        self._journal = self.journal_path.open("r+b", buffering=0)
        for index in range(len(self.pieces)):  # or a record that was rejected could seem right once the file has grown
            self._record(index)
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:  # a thread that still runs then gets a ValueError, and not another file's descriptor
            self._data.close()
            self._journal.close()

    def append(self, index: int, chunk: bytes) -> None:
        """Adds the next bytes of a piece."""
        data = memoryview(chunk)
        checksum = zlib.crc32(data, self._checksums[index])
        end = self._ends[index]
        with self._lock:
            while data:
                count = os.pwrite(self._data.fileno(), data, end)
                data = data[count:]
                end += count
        if end == self.pieces[index].stop:
            os.fsync(self._data.fileno())
        with self._lock:
            self._ends[index] = end
            self._checksums[index] = checksum
            self._record(index)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._data.fileno(), size, offset)

    def finish(self) -> None:
        self._data.truncate(self.size)
        self.data_path.replace(self.path)
        self.journal_path.unlink()

    def discard(self) -> None:
        self.journal_path.unlink()
        self.data_path.unlink()

    def _record(self, index: int) -> None:
        record = _RECORD.pack(self._ends[index], self._checksums[index])
        os.pwrite(self._journal.fileno(), record, index * _RECORD.size)

    def _read_journal(self) -> None:
        if not (self.journal_path.exists() and self.data_path.exists()):
            return
        journal = self.journal_path.read_bytes()
        if len(journal) != len(self.pieces) * _RECORD.size:
            return
        with self.data_path.open("rb") as data:
            length = os.fstat(data.fileno()).st_size
            for index, (end, checksum) in enumerate(_RECORD.iter_unpack(journal)):
                piece = self.pieces[index]
                if not piece.start < end <= min(piece.stop, length):
                    continue
                if end == piece.stop or checksum == zlib.crc32(os.pread(data.fileno(), end - piece.start, piece.start)):
                    self._ends[index] = end
                    self._checksums[index] = checksum

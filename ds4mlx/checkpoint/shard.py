"""A weight file, and reads from it into buffers that the caller owns. No MLX here, so any thread may call."""

from __future__ import annotations

import fcntl
import os
import struct
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, as_completed, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ds4mlx.errors import CheckpointError

PIECE = 8 << 20
"""The most bytes in one of a load's reads: few enough to keep several threads busy on one matrix."""

_CALL_BYTES = 1 << 30  # macOS refuses a read of 2 GiB or more
_CALL_BUFFERS = 1024  # IOV_MAX
_F_RDADVISE = 44  # macOS; Python's fcntl has no name for it


@dataclass(frozen=True, eq=False)
class Shard:
    """A file as it was when its header was checked. It holds no descriptor: a process on macOS starts with only 256."""

    path: Path
    size: int
    modified: int | None = None  # unknown for one that is yet to be downloaded

    def open(self, cached: bool = True) -> OpenShard:
        """`cached=False` keeps what is read out of the page cache, where the system allows."""
        return OpenShard(self, cached)


class OpenShard:
    """A descriptor that threads may share. It closes when the last of them drops it, so never under a read."""

    def __init__(self, shard: Shard, cached: bool) -> None:
        self.path = shard.path
        self._cached = cached
        try:
            self._descriptor = os.open(shard.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            status = os.fstat(self._descriptor)
            if sys.platform == "darwin" and not cached:
                fcntl.fcntl(self._descriptor, fcntl.F_NOCACHE, 1)
        except OSError as error:
            raise self._failure(error.strerror) from error
        if status.st_size != shard.size or shard.modified not in (None, status.st_mtime_ns):
            raise CheckpointError(f"{self.path} has changed since the model was opened. Load the model again.")

    def read(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fills the byte buffers, in order, with what follows `offset`."""
        left = [b[i : i + _CALL_BYTES] for b in buffers for i in range(0, len(b), _CALL_BYTES)]
        try:
            while left:
                batch = left[: max(1, min(_CALL_BUFFERS, _CALL_BYTES // max(map(len, left))))]
                if not (count := os.preadv(self._descriptor, batch, offset)):
                    raise self._failure("it ends early")
                if sys.platform == "linux" and not self._cached:
                    os.posix_fadvise(self._descriptor, offset, count, os.POSIX_FADV_DONTNEED)
                offset += count
                left = _after(left, count)
        except OSError as error:
            raise self._failure(error.strerror) from error

    def gather(self, offsets: Sequence[int], size: int) -> bytes:
        """The `size` bytes at each offset, joined."""
        try:
            data = b"".join([os.pread(self._descriptor, size, offset) for offset in offsets])
        except OSError as error:
            raise self._failure(error.strerror) from error
        if len(data) != size * len(offsets):
            raise self._failure("it ends early")
        return data

    def announce(self, offsets: Sequence[int], size: int) -> None:
        """Has the system start on these reads, all at once, without waiting for any."""
        with suppress(OSError):  # advice only, which some file systems decline
            for offset in offsets:
                if sys.platform == "darwin":
                    fcntl.fcntl(self._descriptor, _F_RDADVISE, struct.pack("qi4x", offset, size))
                else:
                    os.posix_fadvise(self._descriptor, offset, size, os.POSIX_FADV_WILLNEED)

    def _failure(self, reason: str | None) -> CheckpointError:
        return CheckpointError(
            f"Cannot read {self.path}: {reason}. Check that its disk is connected and the file is whole."
        )


def _after(buffers: list[memoryview], count: int) -> list[memoryview]:
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            return [buffer[count:], *buffers[index + 1 :]]
        count -= len(buffer)
    return []


class Read(NamedTuple):
    """One run of a file's bytes, and the buffers that it is to fill."""

    shard: Shard
    offset: int
    buffers: list[memoryview]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.buffers))

    def run(self, cached: bool = True) -> None:
        self.shard.open(cached).read(self.offset, self.buffers)


def coalesce(reads: Iterable[Read], limit: int = sys.maxsize) -> list[Read]:
    """The same work in file order, with neighbours joined into one read, and none of more than `limit` bytes."""
    joined: list[Read] = []
    end = size = 0
    for shard, offset, buffer in sorted(_pieces(reads, limit), key=lambda piece: (id(piece[0]), piece[1])):
        if not (joined and joined[-1].shard is shard and offset == end and size + len(buffer) <= limit):
            joined.append(Read(shard, offset, []))
            size = 0
        joined[-1].buffers.append(buffer)
        end = offset + len(buffer)
        size = size + len(buffer)
    return joined


def _pieces(reads: Iterable[Read], limit: int) -> Iterator[tuple[Shard, int, memoryview]]:
    for shard, offset, buffers in reads:
        for buffer in buffers:
            for start in range(0, len(buffer), limit):
                yield shard, offset + start, buffer[start : start + limit]
            offset += len(buffer)


def read_all(
    reads: Iterable[Read], threads: Executor, advance: Callable[[int], None] | None = None, cached: bool = True
) -> None:
    """Reads in parallel, telling `advance` of finished bytes on the calling thread. No read outlives the call."""
    sizes = {}
    try:
        for read in coalesce(reads, PIECE):
            sizes[threads.submit(read.run, cached)] = read.nbytes
        for future in as_completed(sizes):
            future.result()
            if advance:
                advance(sizes[future])
    finally:
        wait([future for future in sizes if not future.cancel()])

"""Writing safetensors shards piece by piece, so that a file is either whole or not there."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ds4mlx.checkpoint.stored import ITEM_BYTES
from ds4mlx.files import atomic_write

Write = Callable[[int, bytes | memoryview], None]
"""Puts bytes at an offset."""

_PAGE = 16384  # Apple Silicon's
_METADATA_ROOM = 1024
_SEND = 16 << 20


class Declared(NamedTuple):
    """A tensor that is yet to be written."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


class Header:
    """Places tensors in the order given, from a page boundary.

    It leaves room for metadata, so it can be written last and say what was learnt from the data. That room also takes
    the longer numbers of a header whose last tensors grew, which is given the `data_start` of the first.
    """

    def __init__(self, tensors: Iterable[Declared], data_start: int | None = None) -> None:
        self._entries = {}
        starts = {}
        end = 0
        for tensor in tensors:
            starts[tensor.name] = end
            end = end + tensor.nbytes
            span = [starts[tensor.name], end]
            self._entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
        self.data_start = data_start or -(-(8 + len(self._json({})) + _METADATA_ROOM) // _PAGE) * _PAGE
        self.offsets = {name: self.data_start + start for name, start in starts.items()}
        self.file_size = self.data_start + end

    def encode(self, metadata: Mapping[str, str]) -> bytes:
        text = self._json(metadata)
        room = self.data_start - 8
        assert len(text) <= room
        return room.to_bytes(8, "little") + text.ljust(room)

    def _json(self, metadata: Mapping[str, str]) -> bytes:
        return json.dumps(
            {"__metadata__": {"format": "mlx", **metadata}, **self._entries}, separators=(",", ":")
        ).encode()


@contextmanager
def writing(path: Path, scratch: Path) -> Iterator[Write]:
    """Writes in the folder `scratch`, and moves the file to `path` once all of it is on the disk."""
    unsent = 0

    def write(offset: int, data: bytes | memoryview) -> None:
        nonlocal unsent
        left = memoryview(data).cast("B")
        while left:
            count = os.pwrite(descriptor, left, offset)
            offset = offset + count
            left = left[count:]
            unsent = unsent + count
        if sys.platform == "linux" and unsent >= _SEND:  # or the disk would be idle until the fsync, and we during it
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            unsent = 0

    with atomic_write(path, scratch=scratch) as file:
        descriptor = file.fileno()
        yield write

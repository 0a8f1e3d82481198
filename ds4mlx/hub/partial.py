"""A file that is being downloaded, which a later process can continue after a kill or a power cut.

The file is divided into pieces, and each piece is filled from its start. A journal beside it has a record for each
piece: how many of its bytes are written, and their CRC-32. A piece is synced to the disk before it is recorded as
full, so on resuming only the unfinished pieces need their checksums compared.
"""

from __future__ import annotations

import os
import struct
import threading
import zlib
from pathlib import Path
from typing import Self

PIECE = 32 << 20
"""Bytes in one range request."""

_RECORD = struct.Struct("<QQ")  # the offset in the file up to which the piece is written, and the checksum


class PartialFile:
    """The unfinished file that will become `path`. Each piece may be written by a thread of its own."""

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

    def write(self, offset: int, data: bytes) -> int:
        """Stores what is new of `data`, which must leave no gap within a piece. Returns how many bytes that was."""
        stop = offset + len(data)
        count = 0
        for index in range(offset // PIECE, -(-stop // PIECE)):
            missing = self.missing(index)
            assert offset <= missing.start or not missing
            if missing and (new := memoryview(data)[missing.start - offset : missing.stop - offset]):
                self._append(index, new)
                count += len(new)
        return count

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._data.fileno(), size, offset)

    def finish(self) -> None:
        self._data.truncate(self.size)
        self.data_path.replace(self.path)
        self.journal_path.unlink()

    def discard(self) -> None:
        self.journal_path.unlink()
        self.data_path.unlink()

    def _append(self, index: int, data: memoryview) -> None:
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

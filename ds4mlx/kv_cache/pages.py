"""Named byte strings in an array of pages, which can be saved again for the cost of what has changed.

A reference to a page holds its number and its digest. A root refers to a directory, and the directory to each string's
pages. A save puts the pages that are new where nothing in use lies, so the earlier save stays whole beside it.
"""

from __future__ import annotations

import base64
import hashlib
import itertools
import json
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import BinaryIO

from ds4mlx.errors import SessionFileError

PAGE = 16384

_REFERENCE = struct.Struct("<I16s")

Strings = Iterable[tuple[str, bytes | bytearray | memoryview]]


class DamagedPage(SessionFileError):
    """The error for a page that is cut off or does not match its digest."""


@dataclass(frozen=True)
class Root:
    """The way into one save: its directory's size, and a reference to the directory's top page."""

    size: int
    reference: bytes


class Pages:
    """The reader of one save, whose pages begin at the offset `start`. Each page is checked as it is read."""

    def __init__(self, file: BinaryIO, start: int, root: Root) -> None:
        self._file = file
        self._start = start
        self._directory_references = b""
        if not 0 < root.size <= os.fstat(file.fileno()).st_size or len(root.reference) != _REFERENCE.size:
            raise self._damaged()
        try:
            directory = json.loads(self._read_tree(root.size, root.reference))
        except (ValueError, struct.error) as error:  # no digest covers the size
            raise self._damaged() from error
        self._strings = {name: (size, base64.b64decode(pages)) for name, (size, pages) in directory.items()}

    @property
    def names(self) -> list[str]:
        return list(self._strings)

    def read(self, name: str, size: int | None = None) -> bytearray:
        """A string, or its first `size` bytes."""
        whole, references = self._strings[name]
        return self._read(whole if size is None else size, references)

    def in_use(self) -> dict[bytes, int]:
        """The number of each page, by its digest."""
        references = b"".join([self._directory_references, *(pages for _, pages in self._strings.values())])
        return {digest: number for number, digest in _REFERENCE.iter_unpack(references)}

    def _read_tree(self, size: int, top: bytes) -> bytearray:
        references = top if size <= PAGE else self._read_tree(-(-size // PAGE) * _REFERENCE.size, top)
        self._directory_references += references
        return self._read(size, references)

    def _read(self, size: int, references: bytes | bytearray) -> bytearray:
        data = bytearray(size)
        for offset, (number, digest) in zip(range(0, size, PAGE), _REFERENCE.iter_unpack(references), strict=False):
            page = os.pread(self._file.fileno(), PAGE, self._start + number * PAGE)
            if _digest(page) != digest:
                raise self._damaged()
            data[offset : offset + PAGE] = page[: size - offset]
        return data

    def _damaged(self) -> DamagedPage:
        return DamagedPage(f"{self._file.name} is damaged or cut off. Put back a copy of it.")


class PageWriter:
    """The writer of one save. It shares the pages of the `earlier` one where it can, and mends those that it shares."""

    def __init__(self, file: BinaryIO, start: int, earlier: Pages | None) -> None:
        self._file = file
        self._start = start
        self._earlier = earlier.in_use() if earlier else {}
        self._pages: dict[bytes, int] = {}
        self._free = itertools.filterfalse(set(self._earlier.values()).__contains__, itertools.count())

    @property
    def count(self) -> int:
        """The length of the array of pages."""
        return max(self._pages.values(), default=-1) + 1

    def write(self, strings: Strings) -> Root | None:
        """Store the strings. With none, there is no root either."""
        entries = {name: (len(data), base64.b64encode(self._put(data)).decode()) for name, data in strings}
        if not entries:
            return None
        directory = json.dumps(entries).encode()
        top = self._put(directory)
        while len(top) > _REFERENCE.size:
            top = self._put(top)
        return Root(len(directory), top)

    def release_earlier(self) -> None:
        """Free the earlier save's pages, and wipe them: what the user took back must not stay in the file."""
        count = self.count
        self._file.truncate(self._start + count * PAGE)
        for digest, number in self._earlier.items():
            if digest not in self._pages and number < count:
                write_block(self._file, self._start + number * PAGE, bytes(PAGE))

    def _put(self, data: bytes | bytearray | memoryview) -> bytes:
        references = []
        for offset in range(0, len(data), PAGE):
            page = bytes(data[offset : offset + PAGE]).ljust(PAGE, b"\0")
            digest = _digest(page)
            if digest not in self._pages:
                self._pages[digest] = self._earlier[digest] if digest in self._earlier else next(self._free)
                write_block(self._file, self._start + self._pages[digest] * PAGE, page)
            references.append(_REFERENCE.pack(self._pages[digest], digest))
        return b"".join(references)


def write_block(file: BinaryIO, offset: int, data: bytes) -> None:
    """Make the file hold `data` at `offset`, which takes no write if it does already."""
    if os.pread(file.fileno(), len(data), offset) == data:
        return
    while data:  # a disk that fills up takes a part, and then raises
        written = os.pwrite(file.fileno(), data, offset)
        data = data[written:]
        offset += written


def _digest(page: bytes) -> bytes:
    return hashlib.sha256(page).digest()[:16]

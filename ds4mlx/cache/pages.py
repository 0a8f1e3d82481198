"""A safetensors file of named byte strings, which can be saved again for the cost of what has changed.

Its one tensor is an array of pages. A reference to a page holds its number and its digest. The header refers to a
directory, and the directory to each string's pages. A save puts the pages that are new where nothing in use lies, and
then rewrites the header, which fits one disk sector. So the earlier save is whole until the later one is.
"""

from __future__ import annotations

import base64
import fcntl
import hashlib
import itertools
import json
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ds4mlx.errors import SessionFileError
from ds4mlx.files import atomic_write

FORMAT = "ds4mlx-session"
VERSION = "1"
PAGE = 16384

_HEADER = 4096
_REFERENCE = struct.Struct("<I16s")

Strings = Iterable[tuple[str, bytes | memoryview]]


class Pages:
    """The last save in an open file. Each page is checked as it is read."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._directory_references = b""
        size, reference = self._root()
        try:
            directory = json.loads(self._read_tree(size, reference))
        except (ValueError, struct.error) as error:  # no digest covers the size
            raise self._damaged() from error
        self._strings = {name: (size, base64.b64decode(pages)) for name, (size, pages) in directory.items()}

    def read(self, name: str, size: int | None = None) -> bytearray:
        """A string, or its first `size` bytes."""
        whole, references = self._strings[name]
        return self._read(whole if size is None else size, references)

    def in_use(self) -> dict[bytes, int]:
        """The number of each page, by its digest."""
        references = b"".join([self._directory_references, *(pages for _, pages in self._strings.values())])
        return {digest: number for number, digest in _REFERENCE.iter_unpack(references)}

    def _root(self) -> tuple[int, bytes]:
        header = self._file.read(_HEADER)
        self.start = 8 + int.from_bytes(header[:8], "little")
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            metadata = json.loads(header[8 : self.start])["__metadata__"]
            if metadata["format"] == FORMAT and metadata["version"] != VERSION:
                raise SessionFileError(
                    f"{self._path} is in version {metadata['version']} of the session format, and this ds4mlx reads "
                    f"version {VERSION}. Upgrade ds4mlx."
                )
            size = int(metadata["directory_size"])
            reference = bytes.fromhex(metadata["directory"])
            if 0 < size <= os.fstat(self._file.fileno()).st_size and len(reference) == _REFERENCE.size:
                return size, reference
        raise SessionFileError(
            f"{self._path} is damaged, or is not a saved session. Use a file that `Session.save` or the chat wrote."
        )

    def _read_tree(self, size: int, top: bytes) -> bytearray:
        references = top if size <= PAGE else self._read_tree(-(-size // PAGE) * _REFERENCE.size, top)
        self._directory_references += references
        return self._read(size, references)

    def _read(self, size: int, references: bytes | bytearray) -> bytearray:
        data = bytearray(size)
        for offset, (number, digest) in zip(range(0, size, PAGE), _REFERENCE.iter_unpack(references), strict=False):
            page = os.pread(self._file.fileno(), PAGE, self.start + number * PAGE)
            if _digest(page) != digest:
                raise self._damaged()
            data[offset : offset + PAGE] = page[: size - offset]
        return data

    def _damaged(self) -> SessionFileError:
        return SessionFileError(f"{self._path} is damaged or cut off. Put back a copy of it, or delete it.")


@contextmanager
def reading(path: Path) -> Iterator[Pages]:
    """Another process's save waits until the block ends."""
    try:
        _refuse_special(path)
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            yield Pages(file, path)
    except OSError as error:
        raise SessionFileError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def write(path: Path, strings: Strings) -> None:
    """Make `path` hold just these strings. A new file, and its folder if that is new, is private to its owner."""
    try:
        _refuse_special(path)
        if not _update(path, strings):
            _create(path.resolve(), strings)
    except OSError as error:
        raise SessionFileError(f"Cannot write {path}: {error.strerror}. Check its disk and permissions.") from error


def _update(path: Path, strings: Strings) -> bool:
    """False, with nothing done, if there is no earlier save to build on."""
    if not path.exists():
        return False
    with path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            earlier = Pages(file, path)
        except SessionFileError:
            return False
        if earlier.start != _HEADER or _end(earlier.in_use()) > os.fstat(file.fileno()).st_size:
            return False
        _Save(file, earlier.in_use()).run(strings)
    return True


def _create(path: Path, strings: Strings) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_write(path, mode=0o600) as file:
        _Save(file, {}).run(strings)


class _Save:
    def __init__(self, file: BinaryIO, earlier: dict[bytes, int]) -> None:
        self._file = file
        self._earlier = earlier
        self._pages: dict[bytes, int] = {}
        self._free = itertools.filterfalse(set(earlier.values()).__contains__, itertools.count())

    def run(self, strings: Strings) -> None:
        entries = {name: (len(data), base64.b64encode(self._put(data)).decode()) for name, data in strings}
        directory = json.dumps(entries).encode()
        top = self._put(directory)
        while len(top) > _REFERENCE.size:
            top = self._put(top)
        self._sync()
        self._write(0, _header(len(directory), top, max(self._pages.values()) + 1))
        self._sync()
        self._file.truncate(end := _end(self._pages))
        for digest, number in self._earlier.items():
            if digest not in self._pages and (offset := _HEADER + number * PAGE) < end:
                self._write(offset, bytes(PAGE))  # what the user took back must not stay in the file

    def _put(self, data: bytes | memoryview) -> bytes:
        references = []
        for offset in range(0, len(data), PAGE):
            page = bytes(data[offset : offset + PAGE]).ljust(PAGE, b"\0")
            digest = _digest(page)
            if (number := self._pages.get(digest, self._earlier.get(digest))) is None:
                number = next(self._free)
                self._write(_HEADER + number * PAGE, page)
            self._pages[digest] = number
            references.append(_REFERENCE.pack(number, digest))
        return b"".join(references)

    def _write(self, offset: int, data: bytes) -> None:
        self._file.seek(offset)
        self._file.write(data)

    def _sync(self) -> None:
        self._file.flush()
        os.fsync(self._file)
        if sys.platform == "darwin":  # where fsync leaves the drive free to reorder writes
            with suppress(OSError):  # network volumes decline
                fcntl.fcntl(self._file, fcntl.F_FULLFSYNC)


def _header(directory_size: int, top: bytes, count: int) -> bytes:
    metadata = {"format": FORMAT, "version": VERSION, "directory": top.hex(), "directory_size": str(directory_size)}
    pages = {"dtype": "U8", "shape": [count, PAGE], "data_offsets": [0, count * PAGE]}
    text = json.dumps({"__metadata__": metadata, "pages": pages}).encode().ljust(_HEADER - 8)
    return len(text).to_bytes(8, "little") + text


def _end(pages: dict[bytes, int]) -> int:
    return _HEADER + (max(pages.values()) + 1) * PAGE


def _digest(page: bytes) -> bytes:
    return hashlib.sha256(page).digest()[:16]


def _refuse_special(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise SessionFileError(f"{path} is a folder or a device. Name a file, such as chat.safetensors.")

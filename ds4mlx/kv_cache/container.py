"""The layout of a session file: a safetensors file with the conversation first, and then the state.

    header          4,096 bytes: the conversation's size and digest, and the root of the state's pages
    conversation    U8 [2, capacity]: two copies of `kv_cache.conversation`'s records, each padded with zeros
    pages           U8 [count, 16384]: the state, as `kv_cache.pages` holds it; there may be none

A save writes one copy, the new pages, the header, which fits one disk sector, and last the other copy. So the earlier
save is whole until the later one is. A conversation that outgrows its capacity moves to a new file.

Version 1 has only the pages, with the conversation as one more string among them.
"""

from __future__ import annotations

import fcntl
import json
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ds4mlx.errors import SessionFileError
from ds4mlx.files import atomic_write
from ds4mlx.kv_cache import pages
from ds4mlx.kv_cache.conversation import RECORD_START, Conversation, decode, digest, encode
from ds4mlx.kv_cache.pages import DamagedPage, Pages, PageWriter, Root, Strings, write_block

FORMAT = "ds4mlx-session"
VERSION = 2

_HEADER = 4096
_LEAST_CAPACITY = 8192
_CAPACITY_BITS = 36  # a capacity is a power of two, below this one


@dataclass(frozen=True)
class _Header:
    """What a file's header says. In version 1 the capacity is 0."""

    root: Root | None
    capacity: int = 0
    size: int = 0  # of the conversation
    digest: str = ""
    start: int = _HEADER  # of the first tensor

    @property
    def copies(self) -> tuple[int, int]:
        """The offsets of the conversation's copies."""
        return self.start, self.start + self.capacity

    @property
    def pages_start(self) -> int:
        return self.start + 2 * self.capacity

    def to_bytes(self, page_count: int) -> bytes:
        metadata = {"format": FORMAT, "version": str(VERSION), "messages": self.digest, "messages_size": str(self.size)}
        if self.root:
            metadata |= {"directory": self.root.reference.hex(), "directory_size": str(self.root.size)}
        middle = 2 * self.capacity
        end = middle + page_count * pages.PAGE
        tensors = {
            "conversation": {"dtype": "U8", "shape": [2, self.capacity], "data_offsets": [0, middle]},
            "pages": {"dtype": "U8", "shape": [page_count, pages.PAGE], "data_offsets": [middle, end]},
        }
        text = json.dumps({"__metadata__": metadata, **tensors}).encode().ljust(_HEADER - 8)
        return len(text).to_bytes(8, "little") + text


class Container:
    """An open session file. Its conversation can be read whatever has become of its state."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.header = _read_header(file)

    def conversation(self) -> Conversation:
        """The conversation or, if both of its copies are damaged, as much of it as either still has."""
        header = self.header
        for offset in header.copies if header else ():
            if (text := self.intact_copy(offset)) and (found := decode(text)):
                return found
        if found := self._salvaged():
            return found
        if header and not header.capacity and (found := self._version_1_conversation(header.start)):
            return found
        raise SessionFileError(
            f"{self.file.name} is damaged, or is not a saved session. Use a file that `Session.save` or the chat wrote."
        )

    def state(self) -> Pages | None:
        """The state's strings, or None if it was saved without any. Raises DamagedPage."""
        if not self.header:
            raise DamagedPage(f"{self.file.name} is damaged, or is not a saved session.")
        root = self.header.root
        return Pages(self.file, self.header.pages_start, root) if root else None

    def intact_copy(self, offset: int) -> bytes | None:
        assert self.header
        text = os.pread(self.file.fileno(), self.header.size, offset)
        return text if digest(text) == self.header.digest else None

    def _version_1_conversation(self, start: int) -> Conversation | None:
        """If the directory is lost, the conversation can still be found where its pages lie in a row."""
        try:
            state = self.state()
        except DamagedPage:
            with mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ) as data, suppress(ValueError, TypeError):
                offset = data.find(b'{"messages": ', start)
                return Conversation(**json.loads(data[offset : data.find(b"\0", offset)]))
            raise
        if state and "conversation" in state.names:
            return Conversation(**json.loads(state.read("conversation")))
        return None

    def _salvaged(self) -> Conversation | None:
        """Search the whole file for records, unless it is plainly of another kind and so perhaps huge."""
        descriptor = self.file.fileno()
        if not (self.header and self.header.capacity):
            capacities = [0, *(1 << bits for bits in range(_CAPACITY_BITS))]
            if not any(RECORD_START.match(os.pread(descriptor, 64, _HEADER + capacity)) for capacity in capacities):
                return None
        with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as data:
            return decode(data)


@contextmanager
def reading(path: Path, *, wait: bool = True) -> Iterator[Container]:
    """Open a session file, and lock it for the block. Unless `wait`, a file that is being saved raises an error."""
    try:
        _refuse_special(path)
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH if wait else fcntl.LOCK_SH | fcntl.LOCK_NB)
            yield Container(file)
    except OSError as error:
        raise SessionFileError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def read_conversation(path: Path, *, wait: bool = True) -> Conversation:
    """A session file's messages and notes. It needs no model, and does not read the state."""
    with reading(path, wait=wait) as container:
        return container.conversation()


def write(path: Path, conversation: Conversation, state: Strings, *, wait: bool = True) -> None:
    """Make `path` hold the conversation and the state's strings.

    A new file, and its folder if that is new, is private to its owner. Unless `wait`, a locked file is an error.
    """
    text = encode(conversation)
    try:
        _refuse_special(path)
        if not path.exists():
            _create(path, text, state)
            return
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            _save_over(file, path, text, state)
    except OSError as error:
        raise SessionFileError(f"Cannot write {path}: {error.strerror}. Check its disk and permissions.") from error


def _save_over(file: BinaryIO, path: Path, text: bytes, state: Strings) -> None:
    container = None
    earlier = None
    with suppress(SessionFileError):  # whatever cannot be read is replaced
        container = Container(file)
        earlier = container.state()
    if container and (header := container.header) and len(text) <= header.capacity and header.start == _HEADER:
        _update(container, earlier, text, state)
    else:
        _create(path, text, state)


def _create(path: Path, text: bytes, state: Strings) -> None:
    path = path.resolve()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    capacity = max(_LEAST_CAPACITY, 1 << len(text).bit_length())
    with atomic_write(path, mode=0o600) as file:
        writer = PageWriter(file, _HEADER + 2 * capacity, None)
        header = _Header(writer.write(state), capacity, len(text), digest(text))
        write_block(file, 0, header.to_bytes(writer.count))
        for offset in header.copies:
            _write_copy(file, offset, text, capacity)


def _update(container: Container, earlier: Pages | None, text: bytes, state: Strings) -> None:
    file = container.file
    before = container.header
    assert before
    length = os.fstat(file.fileno()).st_size
    first, last = sorted(before.copies, key=lambda offset: container.intact_copy(offset) is not None)
    writer = PageWriter(file, before.pages_start, earlier)
    try:
        _write_copy(file, first, text, before.capacity)
        root = writer.write(state)
        _sync(file)
    except BaseException:
        file.truncate(length)  # the room that a failed save took may be all that the disk has
        raise
    write_block(file, 0, _Header(root, before.capacity, len(text), digest(text)).to_bytes(writer.count))
    _sync(file)
    writer.release_earlier()
    _write_copy(file, last, text, before.capacity)
    _sync(file)


def _write_copy(file: BinaryIO, offset: int, text: bytes, capacity: int) -> None:
    for start in range(0, capacity, _LEAST_CAPACITY):
        size = min(_LEAST_CAPACITY, capacity - start)
        write_block(file, offset + start, text[start : start + size].ljust(size, b"\0"))


def _sync(file: BinaryIO) -> None:
    os.fsync(file)
    if sys.platform == "darwin":  # where fsync leaves the drive free to reorder writes
        with suppress(OSError):  # network volumes decline
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)


def _read_header(file: BinaryIO) -> _Header | None:
    """None if the header is damaged, or is another kind of file's."""
    data = os.pread(file.fileno(), _HEADER, 0)
    start = 8 + int.from_bytes(data[:8], "little")
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        fields = json.loads(data[8:start])
        metadata = fields["__metadata__"]
        version = int(metadata["version"])
        if metadata["format"] == FORMAT and version > VERSION:
            raise SessionFileError(
                f"{file.name} is in version {version} of the session format, and this ds4mlx reads up to version "
                f"{VERSION}. Upgrade ds4mlx."
            )
        root = None
        if "directory" in metadata:
            root = Root(int(metadata["directory_size"]), bytes.fromhex(metadata["directory"]))
        if version == 1:
            return _Header(root, start=start) if start <= _HEADER else None
        capacity = int(fields["conversation"]["shape"][1])
        size = int(metadata["messages_size"])
        if 0 < size <= capacity and start + 2 * capacity <= os.fstat(file.fileno()).st_size:
            return _Header(root, capacity, size, metadata["messages"], start)
    return None


def _refuse_special(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise SessionFileError(f"{path} is a folder or a device. Name a file, such as chat.safetensors.")

"""Text that users hand over in a file or a pipe."""

import fcntl
import io
import os
import shlex
import stat
import sys
import termios
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ds4mlx.cli.options import path as as_path
from ds4mlx.errors import InputError
from ds4mlx.units import format_bytes

TEXT_LIMIT = 16_000_000
"""Bytes. About four times what the longest context, a million tokens, can hold."""


def read_text(path: str | Path, limit: int = TEXT_LIMIT) -> str:
    """A UTF-8 file, or standard input for "-", with Unix line ends and no byte-order mark."""
    if path == "-":
        return decode_text(sys.stdin.buffer, "Standard input", limit)
    try:
        with Path(path).open("rb") as file:
            return decode_text(file, str(path), limit)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a text file.") from error


def read_lines() -> Iterator[str]:
    """The lines of standard input, each as soon as it is whole."""
    while line := sys.stdin.buffer.readline(TEXT_LIMIT + 1):
        yield from decode_text(io.BytesIO(line), "Standard input", TEXT_LIMIT).removesuffix("\n").split("\n")


def is_piped() -> bool:
    """Whether standard input is a pipe or a file, and not a terminal or /dev/null."""
    try:
        return not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
    except (OSError, AttributeError):  # it is closed, or has been replaced
        return False


def has_unread_input() -> bool:
    """Whether piped data is waiting on standard input. None of it is taken."""
    with suppress(OSError):
        return is_piped() and any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    return False


def typed_path(text: str) -> Path:
    """A path as typed at one of our prompts: bare, or with the quotes or backslashes that dragging a file adds."""
    words = typed_paths(text)
    return words[0] if len(words) == 1 else as_path(text)


def typed_paths(text: str) -> list[Path]:
    if not os.path.lexists(as_path(text)):
        with suppress(ValueError):  # an apostrophe in a name is not an open quote
            return [as_path(word) for word in shlex.split(text)]
    return [as_path(text)]


def decode_text(file: BinaryIO, name: str, limit: int) -> str:
    data = file.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{name} is too large: the limit is {format_bytes(limit)}. Give a part of it.")
    not_text = f"{name} is not UTF-8 text: it is binary, or in another encoding. Save it as plain text in UTF-8."
    if b"\0" in data:
        raise InputError(not_text)
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(not_text) from error

"""Text that users hand over in a file or a pipe."""

import io
import sys
from pathlib import Path
from typing import BinaryIO

from ds4mlx.cli.wording import size
from ds4mlx.errors import InputError

TEXT_LIMIT = 16_000_000
"""Bytes. About four times what the longest context, a million tokens, can hold."""


def read_text(path: str | Path, limit: int = TEXT_LIMIT) -> str:
    """A UTF-8 file, or standard input for "-", with Unix line ends and no byte-order mark."""
    if path == "-":
        return _text(sys.stdin.buffer, "Standard input", limit)
    try:
        with Path(path).open("rb") as file:
            return _text(file, str(path), limit)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a text file.") from error


def _text(file: BinaryIO, name: str, limit: int) -> str:
    data = file.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{name} is too large: the limit is {size(limit)}. Give a part of it.")
    not_text = f"{name} is not UTF-8 text: it is binary, or in another encoding. Save it as plain text in UTF-8."
    if b"\0" in data:
        raise InputError(not_text)
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(not_text) from error

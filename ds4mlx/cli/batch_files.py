"""The files of `generate --batch`: prompts as JSON lines, and replies as JSON lines that a later run can go on from."""

from __future__ import annotations

import hashlib
import io
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ds4mlx.cli.files import TEXT_LIMIT, decode_text
from ds4mlx.errors import InputError
from ds4mlx.files import atomic_write

Record = dict[str, Any]


class Line(NamedTuple):
    """A line of prompts that is not blank. Its digest covers its text and the command's settings."""

    number: int
    data: bytes
    digest: str

    def parse(self) -> Record:
        """The line as an object with `prompt` or `messages`. A string is a prompt, and a list is messages."""
        try:
            value = json.loads(decode_text(io.BytesIO(self.data), "It", TEXT_LIMIT))
        except json.JSONDecodeError as error:
            raise InputError(f"It is not JSON: {error.msg} at column {error.colno}. Put text in quotes.") from error
        except RecursionError as error:
            raise InputError("Its JSON is nested too deeply.") from error
        if isinstance(value, str | list):
            return {"prompt": value}
        if not isinstance(value, dict) or ("prompt" in value) == ("messages" in value):
            raise InputError('It must be a string, a list of messages, or an object with "prompt" or "messages".')
        return value


def read_lines(source: Path | None, settings: Mapping[str, Any]) -> list[Line]:
    """The lines of a file, or of standard input for None."""
    try:
        data = sys.stdin.buffer.read() if source is None else source.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}. Name a file of JSON lines.") from error
    salt = json.dumps(settings, sort_keys=True).encode()
    lines = [
        Line(number, text, hashlib.sha256(salt + text).hexdigest()[:16])
        for number, raw in enumerate(data.removeprefix(b"\xef\xbb\xbf").splitlines(), 1)
        if (text := raw.strip())
    ]
    if not lines:
        raise InputError(f"{source or 'Standard input'} holds no prompts. Write one JSON value on each line.")
    return lines


class ReplyFile:
    """The file that `--out` names. Records are appended as they come, and `finish` leaves them in order."""

    def __init__(self, path: Path, lines: list[Line]) -> None:
        self.path = path
        self.records: dict[int, Record] = {}  # by line number
        digests = {line.number: line.digest for line in lines}
        for record in self._read():
            if "error" in record:  # tried again, as the line may have been mended
                continue
            if digests.get(record["line"]) != record["digest"]:
                raise InputError(
                    f"{path} answers line {record['line']} of other prompts, or with another model or other options. "
                    "Repeat the command that began it, or name another file."
                )
            self.records[record["line"]] = record
        self.finish()

    def add(self, record: Record) -> None:
        self.records[record["line"]] = record
        with self.path.open("ab") as file:
            file.write(encode(record).encode())

    def finish(self) -> None:
        with atomic_write(self.path.resolve()) as file:
            file.writelines(encode(self.records[number]).encode() for number in sorted(self.records))

    def _read(self) -> list[Record]:
        if not self.path.exists():
            if not self.path.absolute().parent.is_dir():
                raise InputError(f"There is no folder {self.path.parent}. Make it, or name another file.")
            return []
        foreign = InputError(f"{self.path} holds something other than a batch's replies. Name another file.")
        if not self.path.is_file():
            raise foreign
        *whole, cut = self.path.read_bytes().split(b"\n")
        if not b'{"line": '.startswith(cut[:9]):  # the rest of a record that a kill cut short is written again
            raise foreign
        try:
            records = [json.loads(text) for text in whole if text.strip()]
        except ValueError:
            raise foreign from None
        if not all(isinstance(record, dict) and {"line", "digest"} <= record.keys() for record in records):
            raise foreign
        return records


def encode(record: Record) -> str:
    return json.dumps(record) + "\n"

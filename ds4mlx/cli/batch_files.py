"""The files of `generate --batch`: prompts as JSON lines, and replies as JSON lines that a later run can go on from."""

from __future__ import annotations

import hashlib
import io
import json
import sys
from collections import defaultdict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ds4mlx.cli.files import TEXT_LIMIT, decode_text
from ds4mlx.errors import InputError
from ds4mlx.files import atomic_write
from ds4mlx.text.json_values import whole_as_int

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
        except (RecursionError, ValueError) as error:
            raise InputError("Its JSON is nested too deeply, or has a number with too many digits.") from error
        if isinstance(value, list) and any(isinstance(item, str) for item in value):
            raise InputError("It is a list of strings. Write each prompt on a line of its own.")
        if isinstance(value, str | list):
            return {"prompt": value}
        if isinstance(value, dict):  # a table's export has null in empty cells, and floats in columns that have any
            value = {
                key: cell if key == "id" else whole_as_int(cell) for key, cell in value.items() if cell is not None
            }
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
    name = source or "Standard input"
    if not lines:
        raise InputError(f"{name} holds no prompts. Write one JSON value on each line.")
    if b"\0" in lines[0].data:
        raise InputError(f"{name} is not UTF-8 text: it is binary, or in another encoding. Save it in UTF-8.")
    if len(lines) > 1 and _is_json(data):
        raise InputError(f"{name} is one JSON document. Write each prompt on a line of its own, as `jq -c '.[]'` does.")
    return lines


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except (RecursionError, ValueError):
        return False
    return True


class ReplyPrinter:
    """Standard output, where a record waits for those of all earlier lines."""

    def __init__(self, lines: list[Line]) -> None:
        self._numbers = deque(line.number for line in lines)
        self._waiting: dict[int, Record] = {}

    def add(self, record: Record) -> None:
        self._waiting[record["line"]] = record
        while self._numbers and self._numbers[0] in self._waiting:
            print(encode(self._waiting.pop(self._numbers.popleft())), end="", flush=True)


class ReplyFile:
    """The file that `--out` names. Records are appended as they come, and put in order when it is closed."""

    def __init__(self, path: Path, lines: list[Line]) -> None:
        self.path = path
        self.records: dict[int, Record] = {}  # by line number
        unanswered: dict[str, dict[int, None]] = defaultdict(dict)  # the line numbers of each digest, as ordered sets
        for line in lines:
            unanswered[line.digest][line.number] = None
        for record in self._read():
            if "error" in record:  # tried again, as the line may have been mended
                continue
            if not (numbers := unanswered[record["digest"]]):
                raise InputError(
                    f"{path} answers line {record['line']} of other prompts, or with another model or other options. "
                    "Repeat the command that began it, or name another file."
                )
            number = record["line"] if record["line"] in numbers else next(iter(numbers))  # lines may have moved
            del numbers[number]
            self.records[number] = record | {"line": number}
        self.close()

    def add(self, record: Record) -> None:
        self.records[record["line"]] = record
        with self.path.open("ab") as file:
            file.write(encode(record).encode())

    def close(self) -> None:
        """Write the file again, in order and without a record that was cut short."""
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
        if not all(map(_is_record, records)):
            raise foreign
        return records


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("line"), int) and isinstance(value.get("digest"), str)


def encode(record: Record) -> str:
    return json.dumps(record) + "\n"

"""The output of `generate --batch`: a JSON line for each prompt, in a file that a later run can continue."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ds4mlx.cli.batch_prompts import BatchItem
from ds4mlx.cli.ui.display import reply_document
from ds4mlx.errors import Error, InputError, ResourceError
from ds4mlx.files import atomic_write, exclusive
from ds4mlx.outputs import Reply

FORMAT = 2
"""Of the records. Those of format 1 state none."""

Record = dict[str, Any]

_OWN_KEYS = {"line", "digest", "format", "weights", "error", *(each.name for each in fields(Reply))}
_RECORD_START = b'{"line": 1, "digest": "'


@dataclass(frozen=True)
class BatchSettings:
    """All that a batch's replies depend on, besides their own lines."""

    options: Mapping[str, Any]  # those that the command sets
    dtype: str | None
    weights: str | None  # the hash of the model's bytes, if the replies go to a file
    typed_model: str | None  # which stood for the weights in format 1, where None meant the demo

    def digest(self, item: BatchItem) -> str:
        """What ties a record to its prompt, wherever that line moves."""
        options = {name: value for name, value in {**self.options, **item.options}.items() if value is not None}
        return _hash(json.dumps([item.prompt, item.columns, options, self.dtype], sort_keys=True))

    def digest_v1(self, item: BatchItem) -> str:
        settings = {"model": self.typed_model, "system": None, "tools": None, **self.options}
        return _hash(json.dumps(settings, sort_keys=True) + item.source)

    def record(self, item: BatchItem, outcome: Reply | Error) -> Record:
        record: Record = {"line": item.line, "digest": self.digest(item), "format": FORMAT}
        if self.weights:
            record["weights"] = self.weights
        for name, value in item.columns.items():
            key = name
            while key in _OWN_KEYS or (key != name and key in item.columns):
                key = f"input_{key}"
            record[key] = value
        return record | ({"error": str(outcome)} if isinstance(outcome, Error) else reply_document(outcome))


class ReplyPrinter:
    """Standard output, where a record waits for those of all earlier lines."""

    def __init__(self, items: list[BatchItem]) -> None:
        self.records: dict[int, Record] = {}  # by line number
        self._lines = deque(item.line for item in items)

    def add(self, record: Record) -> None:
        self.records[record["line"]] = record
        while self._lines and self._lines[0] in self.records:
            print(json.dumps(self.records.pop(self._lines.popleft())), flush=True)

    def close(self) -> None:
        """Prints the records that still wait, if the batch was cut short."""
        for line in sorted(self.records):
            print(json.dumps(self.records[line]), flush=True)


class ReplyFile:
    """The file that `--out` names, with the replies that it holds to the items. `reply_file` opens one."""

    def __init__(self, path: Path, items: list[BatchItem], settings: BatchSettings) -> None:
        self.path = path
        self.records: dict[int, Record] = {}  # by line number
        data = path.read_bytes()
        whole, newline, cut = data.rpartition(b"\n")
        if not _RECORD_START.startswith(re.sub(rb"\d+", b"1", cut[:64])[: len(_RECORD_START)]):
            raise _foreign(path)
        replies = [record for record in self._parse(whole) if "error" not in record]  # an error's line may be mended
        self._check_weights(replies, settings)
        self._match(replies, items, settings)
        with _writing(path), path.open("r+b") as file:
            file.truncate(len(whole + newline))  # a record that a kill cut short

    def add(self, record: Record) -> None:
        self.records[record["line"]] = record
        with _writing(self.path), self.path.open("ab") as file:
            file.write(_encode(record))

    def put_in_order(self) -> None:
        with _writing(self.path), atomic_write(self.path.resolve()) as file:
            file.writelines(_encode(self.records[line]) for line in sorted(self.records))

    def _parse(self, data: bytes) -> list[Record]:
        try:
            records = [json.loads(line) for line in data.split(b"\n") if line.strip()]
        except (RecursionError, ValueError):
            raise _foreign(self.path) from None
        for record in records:
            if not (isinstance(record, dict) and type(record.get("line")) is int and type(record.get("digest")) is str):
                raise _foreign(self.path)
            if record.get("format", 1) not in (1, FORMAT):
                raise InputError(f"{self.path} was written by a later ds4mlx. Upgrade, or name another file.")
        return records

    def _check_weights(self, replies: list[Record], settings: BatchSettings) -> None:
        for record in replies:
            if record.get("weights", settings.weights) != settings.weights:
                raise InputError(
                    f"{self.path} holds replies by other weights than this model has now, as on line {record['line']}. "
                    "Use the model that began it, or name another file."
                )

    def _match(self, replies: list[Record], items: list[BatchItem], settings: BatchSettings) -> None:
        """Gives each record the line of its prompt, which may have moved."""
        lines_of: dict[str, list[int]] = defaultdict(list)
        has_v1 = any("format" not in record for record in replies)
        for item in items:
            lines_of[settings.digest(item)].append(item.line)
            if has_v1:
                lines_of[settings.digest_v1(item)].append(item.line)
        in_place = {(digest, line) for digest, lines in lines_of.items() for line in lines}
        free = {digest: iter(lines) for digest, lines in lines_of.items()}
        # Runs of format 1 could overlap, and answer a line twice.
        unique = {(record["digest"], record["line"]): record for record in replies}
        for digest, line in sorted(unique, key=lambda key: key not in in_place):
            record = unique[digest, line]
            place = line
            if (digest, line) not in in_place or line in self.records:
                place = next((other for other in free.get(digest, ()) if other not in self.records), 0)
            if not place:
                raise InputError(
                    f"{self.path} answers line {line} of other prompts, or with another model or other options. "
                    "Repeat the command that began it, or name another file."
                )
            self.records[place] = record | {"line": place}
        unknown = sum("weights" not in record for record in self.records.values())
        if unknown and len(self.records) < len(items):
            notice = "%s has %d replies that do not say which weights wrote them. Only new replies have `weights`."
            logging.getLogger("ds4mlx").warning(notice, self.path, unknown)


@contextmanager
def reply_file(path: Path, items: list[BatchItem], settings: BatchSettings) -> Iterator[ReplyFile]:
    """Holds a file of replies against other runs, and puts it in order at the end."""
    if not path.absolute().parent.is_dir():
        raise InputError(f"There is no folder {path.parent}. Make it, or name another file.")
    if path.exists() and not path.is_file():
        raise _foreign(path)
    with ExitStack() as held:
        with _writing(path):
            busy = f"Another batch is writing to {path}. Wait for it to end, or name another file."
            held.enter_context(exclusive(path, refusal=busy))
        replies = ReplyFile(path, items, settings)
        held.callback(replies.put_in_order)
        yield replies


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ResourceError(
            f"Cannot write to {path}: {error.strerror}. Put that right and run this again; the saved replies are kept."
        ) from error


def _foreign(path: Path) -> InputError:
    return InputError(f"{path} holds something other than a batch's replies. Name another file.")


def _encode(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]

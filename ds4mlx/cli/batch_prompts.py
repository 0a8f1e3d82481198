"""The input of `generate --batch`: plain lines, JSON lines, OpenAI's batch format or a table, read as one list."""

from __future__ import annotations

import csv
import difflib
import io
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from ds4mlx.errors import InputError
from ds4mlx.options import GenerationOptions
from ds4mlx.text.json_values import whole_as_int

_PLACEHOLDER = re.compile(r"\{\{(\w[\w -]*)\}\}|\{(\w[\w -]*)\}")  # {name}, or {{name}} for the braces themselves
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a table of one column, whose cells may have commas outside quotes
_TITLE_LINES = 20  # that may stand above a table's header
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_OPENAI_NAMES = {"max_completion_tokens": "max_tokens", "reasoning_effort": "think", "response_format": "schema"}
_OPENAI_WITHOUT_EFFECT = ("model", "user", "metadata", "store", "stream", "service_tier", "prompt_cache_key")


@dataclass
class BatchItem:
    """One prompt of a batch, or a line that is no usable prompt."""

    line: int
    source: str  # the line as it is written
    prompt: Any = None
    options: dict[str, Any] = field(default_factory=dict)  # which override the flags
    columns: dict[str, Any] = field(default_factory=dict)  # the user's own data, for the reply's record
    error: InputError | None = None


class Template:
    """The text of -p. `{name}` stands for a row's value. A text without any follows the row's prompt, as it does -f."""

    def __init__(self, text: str | None) -> None:
        self._text = text
        self._has_names = any(match[2] for match in _PLACEHOLDER.finditer(text or ""))
        self.names = [_key(match[2]) for match in _PLACEHOLDER.finditer(text or "") if match[2]] or ["prompt"]

    def fill(self, fields: dict[str, Any]) -> Any:
        """A row's prompt. `fields` has the row's values by `_key`."""
        if self._text is None:
            if ("prompt" in fields) == ("messages" in fields):
                raise InputError('It needs either "prompt" or "messages". To use other columns, give -p "{COLUMN}".')
            return fields["prompt"] if "prompt" in fields else fields["messages"]
        if missing := [name for name in self.names if name not in fields]:
            raise InputError(f"-p needs a value for {missing[0]!r}, and this has only {', '.join(fields)!r:.200}.")
        if not self._has_names:
            if not isinstance(fields["prompt"], str):
                raise InputError("-p can be added only to a prompt that is text.")
            return f"{fields['prompt']}\n\n{self._text}"

        def value_of(match: re.Match[str]) -> str:
            if match[1]:
                return f"{{{match[1]}}}"
            value = fields[_key(match[2])]
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        return _PLACEHOLDER.sub(value_of, self._text)


def read_items(text: str, name: str, template: Template) -> list[BatchItem]:
    """The prompts in the text of a file called `name`. Blank lines are skipped."""
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{name} holds no prompts. Write one on each line.")
    suffix = Path(name).suffix.lower()
    if suffix not in _TABLE_SUFFIXES:
        if len(lines) > 1 and _is_json(text):
            raise InputError(
                f"{name} is one JSON document. Write each prompt on a line of its own, as `jq -c '.[]'` does."
            )
        if suffix in _JSON_SUFFIXES or _are_json(lines):
            return [_json_item(number, line, template) for number, line in lines]
    if header := _find_header(text, template, is_table=suffix in _TABLE_SUFFIXES):
        if items := list(_table_items(text, name, *header, template)):
            return items
        raise InputError(f"{name} holds no prompts below its header.")
    if suffix in _TABLE_SUFFIXES or set(template.names) != {"prompt"}:
        raise InputError(
            f"{name} has no header with {' and '.join(dict.fromkeys(template.names))}: its first line is "
            f"{lines[0][1]!r:.200}. Name a table's columns in -p as {{COLUMN}}, and a plain line as {{prompt}}."
        )
    return [BatchItem(number, line, template.fill({"prompt": line})) for number, line in lines]


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), str | list | dict)
    except (RecursionError, ValueError):
        return False


def _are_json(lines: list[tuple[int, str]]) -> bool:
    """Whether lines are meant as JSON. Some may be faulty, and some lines of prose are quotations."""
    sample = [line for _, line in lines[:100]]
    return 2 * sum(line.startswith(("{", "[{")) or _is_json(line) for line in sample) >= len(sample)


def _json_item(number: int, line: str, template: Template) -> BatchItem:
    item = BatchItem(number, line)
    try:
        fields = _json_fields(line)
        if "custom_id" in fields and "body" in fields:
            _read_openai_request(item, fields, template)
        else:
            _read_fields(item, fields, template)
    except InputError as error:
        item.error = error
    return item


def _json_fields(line: str) -> dict[str, Any]:
    value = _parse_json(line, "It")
    if isinstance(value, dict):
        return value
    if isinstance(value, list) and any(isinstance(each, str) for each in value):
        raise InputError("It is a list of strings. Write each prompt on a line of its own.")
    if not isinstance(value, str | list):
        raise InputError('It must be a string, a list of messages, or an object with "prompt" or "messages".')
    return {"prompt": value}


def _parse_json(text: str, subject: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{subject} is not JSON: {error.msg} at column {error.colno}. Put text in quotes.") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{subject} is nested too deeply, or has a number with too many digits.") from error


def _read_fields(item: BatchItem, fields: dict[str, Any], template: Template, *, are_cells: bool = False) -> None:
    """Sorts a row's fields into its prompt, its options and its other columns."""
    declared = GenerationOptions.declared()
    options = {}
    for name, value in fields.items():
        key = _key(name)
        if key in declared and key not in template.names:
            options[key] = value
        elif key not in ("prompt", "messages"):
            item.columns[name] = value
    for name in item.columns:
        if _key(name) not in template.names and (meant := _similar_option(_key(name))):
            raise InputError(f"There is no option called {name!r:.80}. Write {meant}, or rename it if it is your data.")
    for key, value in options.items():
        if are_cells and value:
            item.options[key] = _option_from_cell(key, value)
        elif not are_cells and not _is_missing(value):
            item.options[key] = whole_as_int(value)  # an exported column that has gaps is one of floats
    values = {_key(name): value for name, value in fields.items() if not _is_missing(value)}
    if are_cells and not any(values.get(name) for name in template.names):
        raise InputError(f"Its {template.names[0]} is empty.")
    item.prompt = template.fill(values)


def _is_missing(value: Any) -> bool:
    """Whether a JSON value stands for an empty cell of the table that it was exported from."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _key(name: str) -> str:
    """A column's name as options are spelt, so that "Max tokens" is max_tokens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


@cache
def _similar_option(key: str) -> str | None:
    """The option that a column's name may be a misspelling of. A word near a short name, such as "file", is none."""
    distinctive = [name for name in GenerationOptions.declared() if "_" in name or len(name) > 6]
    similar = difflib.get_close_matches(key[:80], distinctive, n=1, cutoff=0.85)
    return similar[0] if similar else _OPENAI_NAMES.get(key)


def _option_from_cell(key: str, cell: str) -> Any:
    if key in ("schema", "tools", "logit_bias") or (key != "system" and cell.startswith('["')):
        return _parse_json(cell, f"Its {key}")
    if key in ("system", "stop"):
        return cell
    number = re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", cell)  # a decimal comma
    number = re.sub(r"^(-?\d+)\.00?$", r"\1", number)  # 2.0 is a whole number, but 2.000 may be two thousand
    return GenerationOptions.declared()[key].parse(number)


def _read_openai_request(item: BatchItem, request: dict[str, Any], template: Template) -> None:
    item.columns = {name: value for name, value in request.items() if name not in ("method", "url", "body")}
    if not str(request.get("url", "/chat/completions")).endswith("/chat/completions"):
        raise InputError(f"Its url is {request['url']!r:.80}. A batch takes only requests for /v1/chat/completions.")
    if not isinstance(request["body"], dict):
        raise InputError("Its body must be an object with messages.")
    body = {
        _OPENAI_NAMES.get(name) or name: whole_as_int(value)
        for name, value in request["body"].items()
        if value is not None and name not in _OPENAI_WITHOUT_EFFECT
    }
    if body.pop("n", 1) != 1:
        raise InputError("Its n must be 1. For several replies, repeat the line with other seeds.")
    alternatives = body.pop("top_logprobs", 0)
    if body.pop("logprobs", False):
        body["logprobs"] = alternatives
    if body.get("schema") == {"type": "text"}:
        del body["schema"]
    elif body.get("schema") == {"type": "json_object"}:
        body["schema"] = {"type": "object"}
    if "messages" not in body:
        raise InputError("Its body has no messages.")
    item.prompt = template.fill({"messages": body.pop("messages")})
    item.options = body


def _find_header(text: str, template: Template, *, is_table: bool) -> tuple[int, str] | None:
    """The index and the delimiter of the first line that names the columns which the prompts need.

    A file that is not known to be a table must begin with that line.
    """
    for index, line in enumerate(islice(io.StringIO(text), _TITLE_LINES if is_table else 1)):
        for delimiter in _NO_DELIMITER, *_DELIMITERS:
            cells = line.split(delimiter)
            if set(template.names) <= {_key(cell.strip().strip('"')) for cell in cells}:
                return index, delimiter
    return None


def _table_items(text: str, name: str, header_index: int, delimiter: str, template: Template) -> Iterator[BatchItem]:
    csv.field_size_limit(len(text) + csv.field_size_limit())
    lines = islice(io.StringIO(text), header_index, None)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = header_index + 1
    try:
        header = [cell.strip() for cell in next(rows)]
        keys = [_key(cell) for cell in header if cell]
        if len(set(keys)) < len(keys):
            raise InputError(f"{name} has two columns called {max(keys, key=keys.count)}. Rename one.")
        number = header_index + rows.line_num + 1
        for cells in rows:
            if any(cell.strip() for cell in cells):
                yield _table_item(number, header, cells, template)
            number = header_index + rows.line_num + 1
    except csv.Error as error:  # the rows that follow cannot be told apart
        raise InputError(
            f"{name} has a stray quotation mark in the row that starts on line {number}. Inside a quoted cell, write "
            'each one twice: "".'
        ) from error


def _table_item(number: int, header: list[str], cells: list[str], template: Template) -> BatchItem:
    item = BatchItem(number, ",".join(cells))
    try:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"It has {len(cells)} cells, and the header {len(header)}. Put quotes around a cell with a separator."
            )
        cells += [""] * (len(header) - len(cells))
        fields = {}
        for position, (column, cell) in enumerate(zip(header, cells, strict=False), 1):
            if column or cell.strip():
                fields[column or f"column_{position}"] = cell.strip()
        _read_fields(item, fields, template, are_cells=True)
    except InputError as error:
        item.error = error
    return item

"""The strings that a schema allows, as a terminal for their unquoted form. Calls write string arguments unquoted."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any, NamedTuple

from ds4mlx.grammar.lark import TEXT, Lark, Unenforceable, literal, one_of, regex
from ds4mlx.text.json_values import Json, as_list

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[0-9a-fA-F]{1,4}"
_PATH = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"

_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK}|\d+W)",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"({_BYTE}\.){{3}}{_BYTE}",
    "ipv6": f"({_GROUP}:){{7}}{_GROUP}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//({_HOST}(:\d+)?)?([/?]{_PATH})?|\w{_PATH})(#{_PATH})?",
}
"""The usual spellings of each format. llguidance's own expressions only match between quotes."""

_MAX_DEPTH = 16  # of unions and references; a string that lies deeper has to be written as JSON


class Strings(NamedTuple):
    """The strings of a schema that can be written unquoted."""

    terminal: str | None  # None if there are none
    is_all: bool  # the schema allows nothing but strings


_NO_STRINGS = Strings(None, False)


class StringRules:
    """A writer of the terminals for one standalone document."""

    def __init__(self, lark: Lark, document: Json) -> None:
        self.is_exact = True  # no terminal so far leaves out a string that its schema allows
        self._lark = lark
        self._definitions = document.get("$defs", {})
        self._by_reference: dict[str, Strings] = {}

    def strings(self, schema: Any, depth: int = 0) -> Strings:
        """The intersection of what each of the schema's keywords allows."""
        if not isinstance(schema, dict):
            return Strings(TEXT, False) if schema else _NO_STRINGS
        types = as_list(schema.get("type"))
        if types and "string" not in types:
            return _NO_STRINGS
        if depth > _MAX_DEPTH or schema.keys() & {"pattern", "format"}:
            self.is_exact = False
        if depth > _MAX_DEPTH:
            return _NO_STRINGS
        parts = [Strings(TEXT, types == ["string"])]
        for values in ([schema["const"]] if "const" in schema else None), schema.get("enum"):
            if values is not None:
                parts.append(_union([Strings(literal(v), True) if isinstance(v, str) else _NO_STRINGS for v in values]))
        if schema.keys() & {"minLength", "maxLength"}:
            bounds = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            parts.append(Strings(f"/(?s:.{{{bounds}}})/", False))
        if "pattern" in schema:
            parts.append(Strings(_containing(schema["pattern"]), False))
        if "format" in schema:
            parts.append(Strings(regex(_FORMATS[schema["format"]]), False))
        if "$ref" in schema:
            parts.append(self._referred(schema["$ref"], depth + 1))
        for keyword in schema.keys() & {"anyOf", "oneOf"}:
            parts.append(_union([self.strings(branch, depth + 1) for branch in schema[keyword]]))
        parts += [self.strings(part, depth + 1) for part in schema.get("allOf", [])]

        terminals = [part.terminal for part in parts if part.terminal]
        if len(terminals) < len(parts):
            return _NO_STRINGS
        narrower = [terminal for terminal in terminals if terminal != TEXT]
        terminal = self._lark.terminal(" & ".join(narrower)) if narrower else TEXT
        return Strings(terminal, any(part.is_all for part in parts))

    def _referred(self, reference: str, depth: int) -> Strings:
        if reference not in self._by_reference:
            self._by_reference[reference] = _NO_STRINGS  # what a reference to itself adds
            self._by_reference[reference] = self.strings(self._definitions[reference.rpartition("/")[2]], depth)
        return self._by_reference[reference]


def _union(branches: list[Strings]) -> Strings:
    terminals = [branch.terminal for branch in branches if branch.terminal]
    return Strings(one_of(terminals), all(branch.is_all for branch in branches)) if terminals else _NO_STRINGS


def _containing(pattern: str) -> str | None:
    """A terminal for the texts in which a pattern is found, as JSON Schema means it."""
    before = "" if re.search(r"(?<![\[\\])\^|\\A", pattern) else TEXT
    after = "" if re.search(r"(?<!\\)\$|\\z", pattern) else TEXT
    with suppress(Unenforceable):
        return f"({before} {regex(pattern)} {after})"
    return None

"""A strict, incremental parser of tool-call markup (DSML). A tool must not be run on a guess at what was meant."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Sequence
from typing import Literal

from ds4mlx.outputs import ToolCall, ToolCallDelta
from ds4mlx.text.json_values import as_object, is_json
from ds4mlx.text.tools import Tool

MARK = "\ud800"
"""Stands for the DSML token in decoded text, which never holds a surrogate."""

_TAG = re.compile(rf'<(/?){MARK} ?((?:"[^"\n{MARK}]*"|[^"<>\n{MARK}])*)>')
_UNFINISHED_TAG = re.compile(rf"</?(?:{MARK}[^\n{MARK}]{{0,1024}})?")
_VALUE_END = re.compile(rf"</?(?:{MARK}|\Z)")
_INVOKE = re.compile(r'invoke name="([^"]+)"\s*')
_PARAMETER = re.compile(r'parameter name="([^"]+)" string="(true|false)"\s*')
_WRAPPERS = "calls", "tool_calls"  # V4.1's and V4's

State = Literal["start", "block", "call", "value", "closed", "overrun", "broken"]


class ToolCallParser:
    """A parser of one block of calls, which turns each call's parameters into JSON as they are written.

    If `lenient`, a value that should be JSON and is not becomes a string, for the client to complain about.
    """

    def __init__(self, tools: Sequence[Tool], lenient: bool = False, opened: bool = False) -> None:
        self.calls: list[ToolCall] = []  # those that are whole
        self.state: State = "block" if opened else "start"  # "overrun" is a closed block with more text after it
        self._schemas = {tool.name: tool.parameters for tool in tools}
        self._lenient = lenient
        self._pending = ""
        self._call = ToolCall("", "", "")
        self._arguments: list[str] = []
        self._names: list[str] = []
        self._value: list[str] = []  # a value that can be judged only when it is whole
        self._is_string = False

    @property
    def is_whole(self) -> bool:
        """Whether the text so far is one or more good calls. The tags around the block may be missing."""
        at_rest = self.state == "block" and not self._pending
        return bool(self.calls) and (at_rest or self.state in ("closed", "overrun"))

    def feed(self, text: str) -> list[ToolCallDelta]:
        deltas: list[ToolCallDelta] = []
        self._pending += text
        while self._pending and self.state not in ("overrun", "broken"):
            if self.state == "value":
                end = _VALUE_END.search(self._pending)
                cut = end.start() if end else len(self._pending)
                deltas += self._read_value(self._pending[:cut].replace(MARK, "｜DSML｜"))
                self._pending = self._pending[cut:]
            else:
                self._pending = self._pending.lstrip()
            if tag := _TAG.match(self._pending):
                self._pending = self._pending[tag.end() :]
                deltas += self._close(tag[2]) if tag[1] else self._open(tag[2])
            elif not self._pending or _UNFINISHED_TAG.fullmatch(self._pending):
                break
            else:
                self.state = "overrun" if self.state == "closed" else "broken"
        return deltas

    def _open(self, tag: str) -> list[ToolCallDelta]:
        if tag in _WRAPPERS and self.state in ("start", "closed"):
            self.state = "block"
            return []
        if (invoke := _INVOKE.fullmatch(tag)) and self.state in ("start", "block"):
            self.state = "call"
            self._call = ToolCall(f"call_{len(self.calls):02}_{secrets.token_hex(12)}", invoke[1], "")
            self._arguments = []
            self._names = []
            return self._write("{")
        if (parameter := _PARAMETER.fullmatch(tag)) and self.state == "call" and parameter[1] not in self._names:
            self.state = "value"
            self._names.append(parameter[1])
            self._is_string = parameter[2] == "true"
            self._value = []
            return self._write(f'{self._key()}"') if self._is_string else []
        self.state = "overrun" if self.state == "closed" else "broken"
        return []

    def _close(self, tag: str) -> list[ToolCallDelta]:
        if (tag, self.state) == ("parameter", "value"):
            self.state = "call"
            return self._write('"' if self._is_string else self._member("".join(self._value).strip()))
        if (tag, self.state) == ("invoke", "call"):
            self.state = "block"
            deltas = self._write("}")
            self.calls.append(ToolCall(self._call.id, self._call.name, "".join(self._arguments)))
            return deltas
        if tag in _WRAPPERS and self.state == "block":
            self.state = "closed"
        else:
            self.state = "overrun" if self.state == "closed" else "broken"
        return []

    def _read_value(self, text: str) -> list[ToolCallDelta]:
        if self._is_string:
            return self._write(_quoted(text)[1:-1])
        self._value.append(text)
        return []

    def _member(self, value: str) -> str:
        """The JSON for a parameter that is not a string."""
        if not is_json(value):
            if not self._lenient:
                self.state = "broken"
            return self._key() + _quoted(value)
        # Models sometimes put all the arguments into one that they call `arguments`.
        properties = as_object(self._schemas.get(self._call.name, {}).get("properties"))
        if self._names == ["arguments"] and properties and "arguments" not in properties and value.startswith("{"):
            self._names = list(json.loads(value))
            return value[1:-1].strip()
        return self._key() + value

    def _key(self) -> str:
        return f"{', ' if len(self._names) > 1 else ''}{_quoted(self._names[-1])}: "

    def _write(self, text: str) -> list[ToolCallDelta]:
        self._arguments.append(text)
        return [ToolCallDelta(self._call.id, self._call.name, text)] if text else []


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

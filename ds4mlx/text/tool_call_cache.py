"""The sampled ids of recent tool-calling replies.

A client sends a reply back as JSON. Rendered again, it may differ from what the model wrote by a newline, a space or
its dropped reasoning, and the cache would miss from there on. So a turn that comes back unedited gets its own ids back.
"""

from __future__ import annotations

import hashlib
import json
import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ds4mlx.text.content import plain_text
from ds4mlx.text.conversation import Message
from ds4mlx.text.json_values import Json
from ds4mlx.text.tools import Tool, without_defaults

_MOST_FILES = 4096


@dataclass(frozen=True)
class _Turn:
    """The sampled ids of one assistant turn."""

    ids: array[int]
    answer: str  # digests, which tell an edited turn from the original
    reasoning: str


class ToolCallCache:
    """An LRU cache of up to `capacity` sampled tokens, by the id of each turn's first call. It is thread-safe.

    Given a `folder`, it also keeps the latest turns there, for other runs. They only save time, so a file that cannot
    be written or read is no error.
    """

    def __init__(self, folder: Path | None = None, capacity: int = 4_000_000) -> None:
        self.folder = folder
        self._room = capacity
        self._turns: OrderedDict[str, _Turn] = OrderedDict()
        self._lock = threading.Lock()

    def keep(self, ids: Sequence[int], message: Message, tools: Sequence[Tool] = ()) -> None:
        """`ids` run from the token that opened the turn (<think> or </think>) to the end token."""
        call_id = message.tool_calls[0].id
        turn = _Turn(array("i", ids), _answer(message, tools), _digest(message.reasoning.strip()))
        with self._lock:
            self._turns[call_id] = turn
            self._room -= len(ids)
            while self._room < 0:
                self._room += len(self._turns.popitem(last=False)[1].ids)
        if self.folder:
            with suppress(OSError):
                _write(self.folder / _digest(call_id), turn)

    def find(self, opener: int, message: Message, tools: Sequence[Tool] = ()) -> Sequence[int] | None:
        """The ids of this turn, unless it is unknown, was edited, or was sampled in the other thinking mode."""
        call_id = message.tool_calls[0].id
        with self._lock:
            if turn := self._turns.get(call_id):
                self._turns.move_to_end(call_id)
        if not turn and self.folder:
            turn = _read(self.folder / _digest(call_id))
        if not turn:
            return None
        reasoning = message.reasoning.strip()
        same_reasoning = not reasoning or _digest(reasoning) == turn.reasoning
        same_answer = _answer(message, tools) == turn.answer
        return turn.ids if turn.ids[0] == opener and same_reasoning and same_answer else None


def _write(path: Path, turn: _Turn) -> None:
    """A file holds the turn and its digest, so one that is cut short is passed over."""
    for folder in path.parent.parent, path.parent:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    fields = [turn.ids.tolist(), turn.answer, turn.reasoning]
    path.touch(mode=0o600)
    path.write_text(json.dumps({"version": 1, "turn": fields, "digest": _digest(fields)}), "utf-8")
    if len(files := list(path.parent.iterdir())) > _MOST_FILES:
        for old in sorted(files, key=lambda file: file.stat().st_mtime)[: _MOST_FILES // 4]:
            old.unlink()


def _read(path: Path) -> _Turn | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        document = json.loads(path.read_bytes())
        if document["version"] == 1 and document["digest"] == _digest(document["turn"]):
            ids, answer, reasoning = document["turn"]
            return _Turn(array("i", ids), answer, reasoning)
    return None


def _answer(message: Message, tools: Sequence[Tool]) -> str:
    schemas = {tool.name: tool.parameters for tool in tools}
    calls = ((call.name, _canonical(call.arguments, schemas.get(call.name))) for call in message.tool_calls)
    return _digest([plain_text(message.parts).strip(), *calls])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _canonical(arguments: str, schema: Json | None) -> str:
    """A JavaScript client turns 1.0 into 1, and Claude Code adds the defaults that the model left out."""
    try:
        return json.dumps(without_defaults(json.loads(arguments, parse_float=_number), schema), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


def _number(text: str) -> int | float:
    return int(value) if (value := float(text)).is_integer() else value

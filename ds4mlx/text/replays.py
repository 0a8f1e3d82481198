"""The sampled ids of recent tool-calling replies.

A client sends a reply back as JSON. Rendered again, it may differ from what the model wrote by a newline, a space or
its dropped reasoning, and the cache would miss from there on. So a turn that comes back unedited gets its own ids back.
"""

from __future__ import annotations

import json
import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from ds4mlx.text.events import ToolCall


@dataclass(frozen=True)
class _Turn:
    ids: array[int]
    answer: int  # hashes, which only have to tell an edited turn from the original
    reasoning: int


class Replays:
    """Keeps up to `capacity` tokens, and forgets the least recently used turn first. Safe to share between threads."""

    def __init__(self, capacity: int = 4_000_000) -> None:
        self._room = capacity
        self._turns: OrderedDict[str, _Turn] = OrderedDict()
        self._lock = threading.Lock()

    def keep(self, ids: Sequence[int], text: str, reasoning: str, calls: Sequence[ToolCall]) -> None:
        """`ids` run from the token that opened the turn (<think> or </think>) to the end token."""
        turn = _Turn(array("i", ids), _answer(text, calls), hash(reasoning.strip()))
        with self._lock:
            self._turns[calls[0].id] = turn
            self._room -= len(ids)
            while self._room < 0:
                self._room += len(self._turns.popitem(last=False)[1].ids)

    def rename(self, call_id: str, new_id: str) -> None:
        """The client will know the turn's first call by another id."""
        with self._lock:
            if call_id in self._turns:
                self._turns[new_id] = self._turns.pop(call_id)

    def find(self, opener: int, text: str, reasoning: str, calls: Sequence[ToolCall]) -> Sequence[int] | None:
        """The ids of this turn, unless it is unknown, was edited, or was sampled in the other thinking mode."""
        with self._lock:
            if (turn := self._turns.get(calls[0].id)) is None:
                return None
            self._turns.move_to_end(calls[0].id)
        same_reasoning = not reasoning.strip() or hash(reasoning.strip()) == turn.reasoning
        return turn.ids if turn.ids[0] == opener and same_reasoning and _answer(text, calls) == turn.answer else None


def _answer(text: str, calls: Sequence[ToolCall]) -> int:
    return hash((text.strip(), *((call.name, _canonical(call.arguments)) for call in calls)))


def _canonical(arguments: str) -> str:
    try:  # a JavaScript client turns 1.0 into 1
        return json.dumps(json.loads(arguments, parse_float=_number), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


def _number(text: str) -> int | float:
    return int(value) if (value := float(text)).is_integer() else value

"""What the Responses API remembers between requests. All of it is in memory, bounded, and kept apart by caller."""

from __future__ import annotations

import json
import threading
from collections import OrderedDict
from typing import Any

from ds4mlx.errors import InputError
from ds4mlx.text.json_values import Json, as_list, as_text

_ENTRY_BYTES = 256  # what a key and Python's objects add to a value's text


class JsonCache:
    """A thread-safe LRU cache of JSON values, whose text takes at most `capacity` bytes in all."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        self._texts: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, caller: str, name: str) -> Any:
        """The value that `caller` has stored under `name`, or None."""
        with self._lock:
            if (text := self._texts.get((caller, name))) is None:
                return None
            self._texts.move_to_end((caller, name))
        return json.loads(text)

    def put(self, caller: str, name: str, value: Any) -> None:
        """Store a value, unless it alone is larger than the cache."""
        text = json.dumps(value)
        with self._lock:
            if (caller, name) in self._texts:
                self._size -= len(self._texts.pop((caller, name))) + _ENTRY_BYTES
            if len(text) + _ENTRY_BYTES > self._capacity:
                return
            self._texts[caller, name] = text
            self._size += len(text) + _ENTRY_BYTES
            while self._size > self._capacity:
                self._size -= len(self._texts.popitem(last=False)[1]) + _ENTRY_BYTES


class ResponseStore:
    """Recent responses, which a request may name by `previous_response_id` or, item by item, by `item_reference`.

    Inputs have a bound of their own, so that requests with large images do not push out the model's answers.
    """

    def __init__(self, input_bytes: int = 128 << 20, output_bytes: int = 32 << 20) -> None:
        self._inputs = JsonCache(input_bytes)  # by a response's id: the id before it, and its own input items
        self._outputs = JsonCache(output_bytes)  # by a response's id, references to its items; by an item's id, itself

    def resolve(self, caller: str, body: Json) -> list[Json]:
        """All the items of a request's conversation, written out. An id that is not stored raises InputError."""
        turns = [_input_items(body)]
        response_id = as_text(body.get("previous_response_id") or None)
        while response_id:
            request = self._inputs.get(caller, response_id)
            output = self._outputs.get(caller, response_id)
            if request is None or output is None:
                raise _not_stored("previous_response_id", as_text(body["previous_response_id"]))
            turns.append(request["input"] + output)
            response_id = request["previous"]
        return [self._written_out(caller, item) for turn in reversed(turns) for item in turn]

    def keep_input(self, caller: str, response_id: str, body: Json) -> None:
        previous = as_text(body.get("previous_response_id") or None)
        self._inputs.put(caller, response_id, {"previous": previous, "input": _input_items(body)})

    def keep_output(self, caller: str, response_id: str, items: list[Json]) -> None:
        for item in items:
            self._outputs.put(caller, item["id"], item)
        self._outputs.put(caller, response_id, [{"id": item["id"]} for item in items])

    def _written_out(self, caller: str, item: Json) -> Json:
        is_reference = item.get("type") == "item_reference" or (item.keys() <= {"id", "type"} and not item.get("type"))
        if not is_reference or not item.get("id"):
            return item
        stored = self._outputs.get(caller, as_text(item["id"]))
        if not isinstance(stored, dict):
            raise _not_stored("item_reference", as_text(item["id"]))
        return stored


def _input_items(body: Json) -> list[Json]:
    return [item if isinstance(item, dict) else {"content": item} for item in as_list(body.get("input"))]


def _not_stored(field: str, name: str) -> InputError:
    return InputError(
        f"{field} {name!r} was not found. The server keeps only recent responses, until it stops, and only for the key "
        "that asked for them. Send the whole conversation, as clients do with store set to false."
    )

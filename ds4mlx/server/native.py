"""The private routes' format, in which `chat` and `generate` talk to a server of their own user.

A request holds a prompt and the keyword arguments of `stream_generate`. The answer is a server-sent event for each of
our own events, with the reply's stats so far. Options and events are carried by their names and annotations, so a new
one needs no change here.
"""

from __future__ import annotations

import base64
import json
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from ds4mlx.errors import InputError
from ds4mlx.outputs import Event, Stats

GENERATE_PATH = "/ds4mlx/generate"
COUNT_PATH = "/ds4mlx/count"
SECRET_HEADER = "x-ds4mlx-secret"

_EVENTS = {kind.__name__: kind for kind in get_args(Event)}
_annotations = cache(get_type_hints)


class EventWriter:
    """The writer of a private response's body."""

    opening = ""

    def keep_alive_event(self) -> str:
        return ":\n\n"

    def failure_event(self, error: dict[str, Any]) -> str:
        return f"data: {json.dumps(error)}\n\n"

    def write(self, event: Event, stats: Stats) -> str:
        document = {"type": type(event).__name__, "event": event, "stats": stats}
        return f"data: {json.dumps(document, default=_to_json)}\n\n"


@dataclass(frozen=True)
class NativeRequest:
    """A call of `stream_generate`. The server's sampling defaults do not apply to it."""

    prompt: Any
    options: dict[str, Any]
    writer: EventWriter = field(default_factory=EventWriter)
    stream: bool = True

    def to_bytes(self) -> bytes:
        text = json.dumps({"prompt": self.prompt, "options": self.options}, ensure_ascii=False)
        return text.encode(errors="surrogatepass")  # as `json.loads` decodes

    @classmethod
    def from_bytes(cls, body: bytes) -> NativeRequest:
        from ds4mlx.engine.session import Options  # only the server's side needs the engine

        try:
            document = json.loads(body)
            request = cls(document["prompt"], dict(document["options"]))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InputError("The body must be a JSON object with a prompt and options.") from error
        if unknown := sorted(request.options.keys() - Options.__optional_keys__):
            raise InputError(f"This server has no option {unknown[0]!r}. If ds4mlx was upgraded, start it again.")
        return request


def read_event(document: dict[str, Any]) -> tuple[Event, Stats]:
    """What `EventWriter.write` was given, from the JSON that it wrote."""
    return _from_json(_EVENTS[document["type"]], document["event"]), _from_json(Stats, document["stats"])


def _to_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return {each.name: getattr(value, each.name) for each in fields(value)}


def _from_json(kind: Any, value: Any) -> Any:
    """`value` as the annotation `kind` describes it. Fields that this version does not know are left out."""
    if value is None:
        return None
    if isinstance(kind, type) and is_dataclass(kind):
        known = _annotations(kind)
        return kind(**{name: _from_json(known[name], item) for name, item in value.items() if name in known})
    container = get_origin(kind)
    if container is UnionType:  # X | None
        return _from_json(get_args(kind)[0], value)
    if container in (list, tuple):
        return container(_from_json(get_args(kind)[0], item) for item in value)
    return base64.b64decode(value) if kind is bytes else value

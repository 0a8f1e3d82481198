"""The private routes' format, in which the owner's commands and `ds4mlx.connect` talk to a server.

A request holds a prompt and the keywords of GenerationOptions. The answer is a server-sent event for each event of the
reply, with its stats so far. Both are carried by their declarations, so a new option or field needs no change here.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, TypeAdapter, create_model

from ds4mlx.errors import InputError
from ds4mlx.outputs import Event, Stats

PRIVATE_PREFIX = "/ds4mlx/"
GENERATE_PATH = f"{PRIVATE_PREFIX}generate"
COUNT_PATH = f"{PRIVATE_PREFIX}count"
END_THINKING_PATH = f"{PRIVATE_PREFIX}end_thinking"  # takes {"id": ...}

_EVENTS = {kind.__name__: kind for kind in get_args(Event)}


@dataclass(frozen=True)
class NativeRequest:
    """A call of `Engine.submit`. With an `id` of the client's choice, its thinking can be ended early."""

    prompt: Any
    options: dict[str, Any]
    id: str = ""

    def to_bytes(self) -> bytes:
        text = json.dumps({"prompt": self.prompt, "options": self.options, "id": self.id}, ensure_ascii=False)
        return text.encode(errors="surrogatepass")  # as `json.loads` decodes, so that the engine names the fault

    @classmethod
    def from_bytes(cls, body: bytes) -> NativeRequest:
        try:
            request = _REQUEST.validate_python(json.loads(body))
        except ValueError as error:
            raise InputError("The body must be a JSON object with a prompt and options.") from error
        # The owner's key is also handed to agents, for which the server must open no file.
        if request.options.keys() & {"images", "files"}:
            raise InputError("images and files go with a prompt that is a string. In messages, use ds4mlx.file_parts.")
        return request


_REQUEST = TypeAdapter(NativeRequest)


class EventWriter:
    """The writer of a private response's body."""

    def open(self) -> str:
        return ""

    def write(self, event: Event, stats: Stats) -> str:
        kind = type(event).__name__
        message = _message_type(kind)(type=kind, event=event, stats=stats)
        # pydantic's own encoder refuses half a character, which a parsed answer can hold.
        return f"data: {json.dumps(message.model_dump(), default=bytes.hex)}\n\n"

    def close(self, writers: Sequence[object]) -> str:
        return ""

    def keep_alive_event(self) -> str:
        return ":\n\n"

    def failure_event(self, error: dict[str, Any]) -> str:
        return f"data: {json.dumps(error)}\n\n"


def read_event(document: dict[str, Any]) -> tuple[Event, Stats]:
    """What `EventWriter.write` was given, from the JSON that it wrote. Unknown fields are left out."""
    message: Any = _message_type(document["type"]).model_validate(document)
    return message.event, message.stats


@cache
def _message_type(kind: str) -> type[BaseModel]:
    """The model of the messages for one kind of event."""
    return create_model(kind, __config__=ConfigDict(val_json_bytes="hex"), type=str, event=_EVENTS[kind], stats=Stats)

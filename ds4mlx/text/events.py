"""The pieces that a reply is parsed into."""

from __future__ import annotations

import builtins
from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    """The next piece of the model's thinking."""

    text: str


@dataclass(frozen=True)
class Text:
    """The next piece of the answer."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """A complete call. `arguments` is the text of a JSON object."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class ToolCallDelta:
    """The next piece of the arguments of a call that is still being written, and may yet turn out broken."""

    id: str
    name: str
    text: str


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log probability, and in `top` the likeliest tokens for its place, best first."""

    id: int
    logprob: float
    bytes: builtins.bytes  # may be only a part of a character
    top: tuple[TokenLogprob, ...] = ()

    @property
    def token(self) -> str:
        """Its bytes as text, with U+FFFD for a part of a character."""
        return self.bytes.decode(errors="replace")

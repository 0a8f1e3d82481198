"""The interface between a chat and its user, and its plain form for pipes. `terminal.py` has the other."""

import re
import sys
from contextlib import AbstractContextManager
from typing import Protocol, Self

from rich.console import RenderableType
from rich.text import Text

from ds4mlx.chats import Message
from ds4mlx.cli.commands.chat.live import LiveReply
from ds4mlx.cli.files import read_lines
from ds4mlx.cli.ui.display import console
from ds4mlx.cli.ui.plain import PlainReply
from ds4mlx.cli.ui.wording import printable
from ds4mlx.errors import InputError
from ds4mlx.streams import ReplyStream

QUOTES = '"""'

_OPENING = re.compile(rf"\s*(?:/[A-Za-z]+\s+)?{QUOTES}")


class ChatUI(Protocol):
    """The user interface of a chat: it takes messages and shows replies."""

    interactive: bool  # someone is typing: Ctrl-C and errors end only the turn

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

    def read(self, summary: str) -> str:
        """The next message or command. Raises EOFError at the end."""

    def edit(self, text: str) -> str:
        """`text` as the user has changed it; empty if they thought better of it."""

    def reply(
        self, stream: ReplyStream, context: int, *, reasoning: bool
    ) -> AbstractContextManager[LiveReply | PlainReply]:
        """Gives the view that shows one reply's events."""

    def copy(self, text: str) -> None:
        """Put text on the clipboard."""

    def replay(self, messages: list[Message]) -> None:
        """Remind the user where a resumed chat stands."""

    def say(self, what: RenderableType, style: str = "dim") -> None:
        """The chat's own words. `style` is for a plain string."""


class Pipe:
    """A line in, an answer out. All but the answers goes to standard error."""

    def __init__(self, *, relayed: bool) -> None:
        self._relayed = relayed
        self.interactive = sys.stdin.isatty()
        self._errors = console(stderr=True)
        self._lines = read_lines()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def read(self, summary: str) -> str:
        if self.interactive:
            self._errors.print("> ", end="")
        lines: list[str] = []
        quoted = False
        for line in self._lines:
            quoted = line.count(QUOTES) % 2 == 0 if quoted else not lines and is_open(line)
            lines.append(line if quoted else line.removesuffix("\\"))
            if not quoted and not line.endswith("\\"):
                break
        if not lines:
            raise EOFError
        return "\n".join(lines)

    def edit(self, text: str) -> str:
        raise InputError("There is no editor here. Give the new message on the same line: /edit TEXT")

    def reply(self, stream: ReplyStream, context: int, *, reasoning: bool) -> PlainReply:
        return PlainReply(reasoning=reasoning, relayed=self._relayed)

    def copy(self, text: str) -> None:
        raise InputError("/copy needs a terminal.")

    def replay(self, messages: list[Message]) -> None:
        pass

    def say(self, what: RenderableType, style: str = "dim") -> None:
        what = Text(printable(what), style) if isinstance(what, str) else what
        self._errors.print(what, soft_wrap=isinstance(what, Text))


def is_open(text: str) -> bool:
    """Whether what has been typed begins with triple quotes that are not closed yet. Pairs inside do not count."""
    return bool(_OPENING.match(text)) and text.count(QUOTES) % 2 == 1


def unquoted(text: str) -> str:
    """`text` without the triple quotes that enclose it. Pasted code that begins with a docstring stays as it is."""
    bare = text.strip()
    is_enclosed = bare.startswith(QUOTES) and bare.removeprefix(QUOTES).endswith(QUOTES)
    inner = bare.removeprefix(QUOTES).removesuffix(QUOTES)
    if is_enclosed and (QUOTES not in inner or (inner.startswith("\n") and inner.endswith("\n"))):
        return inner.strip("\n")
    return text

"""The chat in a terminal. It stays on the ordinary screen, so that the whole conversation is in the scrollback."""

import sys
import termios
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Self

from rich.console import Console, RenderableType
from rich.text import Text

from ds4mlx import outputs as events
from ds4mlx.cli.commands.chat.commands import Command
from ds4mlx.cli.commands.chat.editor import PROMPT, Editor
from ds4mlx.cli.commands.chat.keyboard import escape_interrupts
from ds4mlx.cli.commands.chat.live import LiveReply
from ds4mlx.cli.commands.chat.transcript import Message, split_attachments, split_images
from ds4mlx.cli.ui.wording import counted, printable

MARK_PASTES = "\x1b[?2004h"
STOP_MARKING = "\x1b[?2004l"
ECHOED_ROWS = 12
REPLAYED_MESSAGES = 4


class Terminal:
    """The `Front` for someone who is typing in a terminal."""

    interactive = True

    def __init__(self, console: Console, commands: Mapping[str, Command], *, saving: bool) -> None:
        self._console = console
        self._editor = Editor(commands, saving=saving)
        self._modes = termios.tcgetattr(sys.stdin)

    def __enter__(self) -> Self:
        """What is typed during a reply waits for the next prompt, unchanged, and is not echoed into the reply."""
        inputs, outputs, control, local, *speeds, keys = termios.tcgetattr(sys.stdin)
        keys[termios.VMIN] = 1
        keys[termios.VTIME] = 0
        local &= ~(termios.ECHO | termios.ICANON)
        termios.tcsetattr(sys.stdin, termios.TCSANOW, [inputs & ~termios.ICRNL, outputs, control, local, *speeds, keys])
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(termios.error, OSError):  # the window may be gone
            termios.tcsetattr(sys.stdin, termios.TCSANOW, self._modes)
            print(STOP_MARKING, end="", flush=True)

    def read(self, summary: str) -> str:
        while True:
            with suppress(KeyboardInterrupt):
                return self._entered(self._editor.read(summary))

    def edit(self, text: str) -> str:
        try:
            return self._entered(self._editor.read("Editing your last message", text))
        except (KeyboardInterrupt, EOFError):
            return ""

    @contextmanager
    def reply(self, status: Callable[[], str], *, reasoning: bool) -> Iterator[LiveReply]:
        with LiveReply(self._console, status, reasoning=reasoning) as view, escape_interrupts(self._editor.keyboard):
            yield view

    def replay(self, messages: list[Message]) -> None:
        for message in messages[-REPLAYED_MESSAGES:]:
            if message["role"] == "user":
                images, text = split_images(message["content"])
                self._echo(text, len(images))
            elif message["role"] == "assistant":
                with LiveReply(self._console, str, reasoning=False) as view:
                    view.show(events.Text(message["content"] or ""))

    def say(self, what: RenderableType, style: str = "dim") -> None:
        self._console.print(Text(printable(what), style) if isinstance(what, str) else what)
        self._console.line()

    def _entered(self, text: str) -> str:
        print(MARK_PASTES, end="", flush=True)  # so that a paste during the reply is still one message
        if text.strip():
            self._echo(text)
        return text

    def _echo(self, content: str, images: int = 0) -> None:
        """The editor erases itself, and this takes its place: a long paste is cut short."""
        names, words = split_attachments(content)
        if images:
            names.insert(0, counted(images, "image"))
        width = max(self._console.width - len(PROMPT), 8)
        text = printable("".join(f"+ {name}\n" for name in names) + words.strip("\n"))
        rows = list(Text(text[: 2 * ECHOED_ROWS * width], "bold").wrap(self._console, width, overflow="fold"))
        if len(rows) > ECHOED_ROWS:
            whole = f"… {counted(len(text.splitlines()), 'line')}, {counted(len(text), 'character')} in all"
            rows[ECHOED_ROWS // 2 :] = [Text(whole, "dim")]
        for index, row in enumerate(rows):
            self._console.print(Text.assemble((" " * len(PROMPT) if index else PROMPT, "bold cyan"), row))
        self._console.line()

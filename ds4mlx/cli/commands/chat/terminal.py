"""The chat in a terminal. It stays on the ordinary screen, so that the whole conversation is in the scrollback."""

import base64
import os
import select
import shutil
import signal
import subprocess
import sys
import termios
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Self

from prompt_toolkit.input import Input
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys
from rich.console import Console, RenderableType
from rich.text import Text

from ds4mlx import processes
from ds4mlx.chats import Message, split_attachments, split_images
from ds4mlx.cli.commands.chat.commands import Command
from ds4mlx.cli.commands.chat.editor import PROMPT, Editor
from ds4mlx.cli.commands.chat.live import LiveReply
from ds4mlx.cli.ui.status import status_line
from ds4mlx.cli.ui.wording import printable
from ds4mlx.outputs import Text as Answer
from ds4mlx.streams import ReplyStream
from ds4mlx.units import counted

MARK_PASTES = "\x1b[?2004h"
STOP_MARKING = "\x1b[?2004l"
ECHOED_ROWS = 12
REPLAYED_MESSAGES = 4
SET_CLIPBOARD = "\x1b]52;c;{}\x07"
ESCAPE_SECONDS = 0.05
"""Arrows and Option-Enter begin with Esc too. Only one that nothing follows for this long is the key itself."""


class Terminal:
    """The `ChatUI` for someone who is typing in a terminal."""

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
    def reply(self, stream: ReplyStream, context: int, *, reasoning: bool) -> Iterator[LiveReply]:
        view = LiveReply(self._console, lambda: status_line(stream.stats, context), reasoning=reasoning)
        with view, _watching(self._editor.keyboard, stream):
            yield view

    def copy(self, text: str) -> None:
        data = text.encode(errors="replace")
        if shutil.which("pbcopy") and "SSH_CONNECTION" not in os.environ:
            environment = os.environ | {"LC_ALL": "en_US.UTF-8"}  # pbcopy takes its encoding from the locale
            processes.spawn(["pbcopy"], stdin=subprocess.PIPE, env=environment).communicate(data)
        else:  # the terminal does it, on the machine where the user sits
            print(SET_CLIPBOARD.format(base64.b64encode(data).decode()), end="", flush=True)

    def replay(self, messages: list[Message]) -> None:
        for message in messages[-REPLAYED_MESSAGES:]:
            if message["role"] == "user":
                images, text = split_images(message["content"])
                self._echo(text, len(images))
            elif message["role"] == "assistant":
                with LiveReply(self._console, str, reasoning=False) as view:
                    view.show(Answer(message["content"] or ""))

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


@contextmanager
def _watching(keyboard: Input, stream: ReplyStream) -> Iterator[None]:
    """During a reply, Esc does what Ctrl-C does, Tab ends the thinking, and other keys wait for the next prompt."""
    ended = threading.Event()
    watcher = threading.Thread(target=_watch, args=(keyboard, stream, ended), name="ds4mlx-keyboard", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _watch(keyboard: Input, stream: ReplyStream, ended: threading.Event) -> None:
    typed: list[KeyPress] = []
    while not ended.is_set() and not keyboard.closed:
        if select.select([keyboard.fileno()], [], [], ESCAPE_SECONDS)[0]:
            typed += keyboard.read_keys()
            while typed and typed[0].key == Keys.Tab:  # after other keys, it completes what is being typed
                typed.pop(0)
                stream.end_thinking()
            continue
        typed += keyboard.flush_keys()
        if typed and typed[-1].key == Keys.Escape:
            while typed and typed[-1].key == Keys.Escape:
                typed.pop()
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            break
    store_typeahead(keyboard, typed)

"""The line editor: history, several lines, and completion."""

import logging
import os
import shlex
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import run_in_terminal
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.input import Input
from prompt_toolkit.input.ansi_escape_sequences import ANSI_SEQUENCES
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.styles import Style

from ds4mlx import processes
from ds4mlx.chats import history_path
from ds4mlx.cli.commands.chat.commands import Command
from ds4mlx.cli.commands.chat.ui import is_open
from ds4mlx.cli.ui.wording import printable
from ds4mlx.errors import Error
from ds4mlx.files import private_file

PROMPT = "> "
HINT = "/help for commands · Ctrl-D to leave"
MODIFIED_ENTERS = [form.format(held) for form in ("\x1b[13;{}u", "\x1b[27;{};13~") for held in range(2, 17)]
"""Enter with Shift, Option, Control or Command, in kitty's and in xterm's notation."""
STYLE = {
    "prompt": "bold ansicyan",
    "bottom-toolbar": "noreverse dim",
    "placeholder": "dim",
    "completion-menu": "bg:default fg:default",
    "completion-menu.completion.current": "bg:default ansicyan bold noreverse",
    "completion-menu.meta.completion": "bg:default fg:default dim",
    "completion-menu.meta.completion.current": "bg:default fg:default nodim",
    "scrollbar.background": "bg:default",
}


class Editor:
    """The line editor in which the user types a message."""

    def __init__(self, commands: Mapping[str, Command], *, saving: bool) -> None:
        ANSI_SEQUENCES.update(dict.fromkeys(MODIFIED_ENTERS, (Keys.Escape, Keys.ControlM)))
        self._draft = ""  # what had been typed when Ctrl-V was pressed
        self._session: PromptSession[str] = PromptSession(
            [("class:prompt", PROMPT)],
            multiline=True,
            prompt_continuation=" " * len(PROMPT),
            placeholder=[("class:placeholder", HINT)],
            history=_history() if saving else InMemoryHistory(),
            completer=CommandCompleter(commands),
            complete_while_typing=Condition(lambda: self._session.default_buffer.text.startswith("/")),
            key_bindings=_keys(self._paste_attachment),
            enable_suspend=True,
            erase_when_done=True,
            style=Style.from_dict(STYLE),
        )

    @property
    def keyboard(self) -> Input:
        return self._session.input

    def read(self, summary: str, text: str = "") -> str:
        text, self._draft = text or self._draft, ""
        return self._session.prompt(default=text, bottom_toolbar=printable(summary))

    def _paste_attachment(self, event: KeyPressEvent) -> None:
        """Run /paste, and then go on with the message."""
        self._draft = event.current_buffer.text
        event.app.exit(result="/paste")


class CommandCompleter(Completer):
    """Tab completion for slash commands and their arguments."""

    def __init__(self, commands: Mapping[str, Command]) -> None:
        self._commands = commands
        self._paths = PathCompleter(expanduser=True)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if not name.startswith("/"):
            return
        if not space:
            for known, command in self._commands.items():
                if known.startswith(name):
                    yield Completion(known, -len(name), display_meta=command.summary)
        elif chosen := self._commands.get(name):
            if "FILE" in chosen.usage:
                yield from self._paths.get_completions(Document(argument), complete_event)
            for word in chosen.words():
                if word.startswith(argument):
                    yield Completion(word, -len(argument))


def _keys(paste_attachment: Callable[[KeyPressEvent], None]) -> KeyBindings:
    keys = KeyBindings()
    keys.add("c-v", filter=~is_searching)(paste_attachment)

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if is_open(buffer.text):
            buffer.insert_text("\n")
        elif buffer.document.char_before_cursor == "\\" and buffer.cursor_position:
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    @keys.add("escape", "c-j", filter=~is_searching)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-x", "c-e", filter=~is_searching)
    async def edit_and_send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        text = await run_in_terminal(partial(_edit_externally, buffer.text), in_executor=True)
        if text is not None:
            buffer.text = text
            buffer.validate_and_handle()

    return keys


def _edit_externally(text: str) -> str | None:
    """The text after the user's editor has changed it, or None if that failed. prompt_toolkit's own way forks."""
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "nano"
    try:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "message.md")
            file.write_text(text, encoding="utf-8", errors="replace")
            if processes.spawn([*shlex.split(editor), str(file)]).wait() == 0:
                return file.read_text(encoding="utf-8-sig", errors="replace").removesuffix("\n")
    except (Error, OSError, ValueError) as error:
        logging.getLogger("ds4mlx").warning("$EDITOR cannot be used: %s", error)
    return None


class _SavedHistory(FileHistory):
    """The history of typed lines, kept in a file."""

    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk must not swallow the message; its own save will tell
            super().store_string(string)


def _history() -> History:
    try:
        return _SavedHistory(private_file(history_path()))
    except OSError as error:
        logging.getLogger("ds4mlx").warning("Input history will not be kept: %s.", error)
        return InMemoryHistory()

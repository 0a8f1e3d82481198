"""The line editor: history, several lines, and completion."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.input import Input
from prompt_toolkit.input.ansi_escape_sequences import ANSI_SEQUENCES
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.styles import Style

from ds4mlx.cli.commands.chat.commands import Command
from ds4mlx.cli.commands.chat.quoting import is_open
from ds4mlx.cli.ui.wording import printable
from ds4mlx.folders import data_folder
from ds4mlx.preferences import private_file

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
        self._session: PromptSession[str] = PromptSession(
            [("class:prompt", PROMPT)],
            multiline=True,
            prompt_continuation=" " * len(PROMPT),
            placeholder=[("class:placeholder", HINT)],
            history=_history() if saving else InMemoryHistory(),
            completer=CommandCompleter(commands),
            complete_while_typing=Condition(lambda: self._session.default_buffer.text.startswith("/")),
            key_bindings=_keys(),
            enable_open_in_editor=True,
            enable_suspend=True,
            erase_when_done=True,
            tempfile_suffix=".md",
            style=Style.from_dict(STYLE),
        )

    @property
    def keyboard(self) -> Input:
        return self._session.input

    def read(self, summary: str, text: str = "") -> str:
        return self._session.prompt(default=text, bottom_toolbar=printable(summary))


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


def _keys() -> KeyBindings:
    keys = KeyBindings()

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

    return keys


class _SavedHistory(FileHistory):
    """The history of typed lines, kept in a file."""

    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk must not swallow the message; its own save will tell
            super().store_string(string)


def _history() -> History:
    try:
        return _SavedHistory(private_file(data_folder() / "history"))
    except OSError as error:
        logging.getLogger("ds4mlx").warning("Input history will not be kept: %s.", error)
        return InMemoryHistory()

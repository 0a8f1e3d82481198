"""The file of an open chat, which other windows may have open too, on a disk that may be full."""

from __future__ import annotations

import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ds4mlx.cli.commands.chat import library
from ds4mlx.cli.commands.chat.transcript import Message
from ds4mlx.engine.store.prefix_folder import evict_oldest
from ds4mlx.errors import InputError, SessionFileError
from ds4mlx.kv_cache import container
from ds4mlx.kv_cache.conversation import Conversation

if TYPE_CHECKING:
    from ds4mlx import Session

log = logging.getLogger("ds4mlx")


class ChatFile:
    """Where one window saves its chat. It never writes over, or deletes, turns that another window has added.

    On a full disk the caches give way: the prompts in `prefixes` to anything, and saved chats' state to messages.
    Unless `keeps_state`, the file holds only the conversation.
    """

    def __init__(self, saved: library.SavedChat | None, prefixes: Path, *, keeps_state: bool) -> None:
        self.path = saved.path if saved else library.new_path()
        self.named = bool(saved and saved.notes.get("named", True))  # by the user
        self.failing = False  # the latest messages are not on disk
        self._prefixes = prefixes
        self._keeps_state = keeps_state
        self._ours: list[list[Message]] = [saved.messages] if saved else []  # what our own writes may have left

    def write(self, conversation: Conversation, session: Session | None = None) -> None:
        """Save the conversation, and then the session's state. A failure is only reported: the chat can go on."""
        try:
            with library.locked():
                if self._is_changed():
                    self.path = library.new_path()
                    self.named = False
                    log.warning("Another window has changed this chat. This one goes on as %s.", self.path.stem)
                self._write(self.path, self.named, conversation, session)
        except SessionFileError as error:
            if not self.failing:
                log.warning("This chat is not saved. %s It is tried again at each turn, or use /export.", error)
            self.failing = True

    def rename(self, path: Path, conversation: Conversation, session: Session | None) -> None:
        """Go on under a name. An earlier name of the user's keeps its copy; one that we made up does not."""
        with library.locked():
            if path.exists():
                raise InputError(f"There is a chat called {path.stem} already. Choose another name.")
            is_spare = not self.named and not self._is_changed()
            self._write(path, True, conversation, session)
            if is_spare:
                self.path.unlink(missing_ok=True)
        self.path = path
        self.named = True

    def _is_changed(self) -> bool:
        """Whether the file holds messages that this window has neither read nor written."""
        try:
            return container.read_conversation(self.path).messages not in self._ours
        except SessionFileError:
            return False

    def _write(self, path: Path, named: bool, conversation: Conversation, session: Session | None) -> None:
        conversation = Conversation(conversation.messages, conversation.notes | {"named": named})
        self._ours.append(conversation.messages)  # a write that fails may still have got as far as the header
        write_messages = partial(container.write, path, conversation, None if self._keeps_state else ())
        _making_room(write_messages, self._evictions(), self._state_drops(path))
        self._ours = [conversation.messages]
        self.failing = False
        if session:
            session.messages = conversation.messages
            session.notes = conversation.notes
            try:
                _making_room(partial(session.save, path), self._evictions())
            except SessionFileError as error:
                log.warning("The messages are saved, but resuming will have to read them again. %s", error)

    def _evictions(self) -> Iterator[None]:
        """Each step frees twice as many prompts as the last, so that a large write is tried only a few times."""
        count = 1
        with suppress(OSError):
            existing = next(filter(Path.exists, self.path.parents))  # even the chats' folder may have found no room
            if self._prefixes.stat().st_dev == existing.stat().st_dev:
                while evict_oldest(self._prefixes, count):
                    count *= 2
                    yield

    def _state_drops(self, path: Path) -> Iterator[None]:
        for each in path, *reversed(library.paths()):
            if container.drop_state(each):
                yield


def _making_room(write: Callable[[], None], *ways: Iterator[None]) -> None:
    """Call `write` until the disk has room for it, and before each new try take the next step of the `ways`."""
    while True:
        try:
            return write()
        except SessionFileError as error:
            is_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if not (is_full and any(True for way in ways for _ in way)):
                raise

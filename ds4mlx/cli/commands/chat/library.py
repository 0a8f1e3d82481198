"""The saved chats: one session file each, named after the chat."""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds4mlx import processes
from ds4mlx.cli.commands.chat.transcript import Message, title
from ds4mlx.errors import InputError, SessionFileError
from ds4mlx.folders import data_folder
from ds4mlx.kv_cache.container import read_conversation

SUFFIX = ".safetensors"
LONGEST_NAME = 50


@dataclass(frozen=True)
class SavedChat:
    """A saved chat's file, with its messages and notes."""

    path: Path
    messages: list[Message]
    notes: dict[str, Any]
    damage: str  # what could not be read

    @property
    def title(self) -> str:
        return title(self.messages)


@contextmanager
def locked() -> Iterator[None]:
    """Makes other windows wait, from a look at a chat's file to the write that depends on it."""
    with processes.taking_turns(folder() / ".lock", wait=1):
        yield


def new_path() -> Path:
    return path_of(f"{time.strftime('%Y-%m-%d')}-{secrets.token_hex(3)}")


def path_of(name: str) -> Path:
    """Where the chat of this name is or would be. That is always inside our folder."""
    if "/" in name or name.startswith(".") or name.isdecimal() or not name.isprintable() or len(name) > LONGEST_NAME:
        raise InputError(
            f"A chat's name has up to {LONGEST_NAME} characters, has no slash, does not start with a dot, and is not "
            "just a number. To write a file of your own, use /export."
        )
    return folder() / f"{name}{SUFFIX}"


def paths() -> list[Path]:
    """The newest first."""
    return sorted(folder().glob(f"[!.]*{SUFFIX}"), key=changed_at, reverse=True)


def changed_at(path: Path) -> int:
    """Nanoseconds since the epoch; 0 for a file that is not there."""
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


def chats() -> Iterator[SavedChat]:
    """The newest first, each read when it is reached. A damaged one is named and skipped."""
    for path in paths():
        try:
            yield _read(path)
        except SessionFileError as error:
            logging.getLogger("ds4mlx").warning("Skipped: %s", error)


def latest(but: Path | None = None) -> SavedChat | None:
    return next((chat for chat in chats() if chat.path != but), None)


def find(key: str) -> SavedChat:
    """By its name, or by its place in `chats`, counting from 1."""
    if key.isdecimal():
        found = next((chat for number, chat in enumerate(chats(), 1) if str(number) == key), None)
    else:
        found = _read(path_of(key)) if path_of(key).exists() else None
    if found is None:
        raise InputError(f"There is no saved chat {key}. /sessions lists them.")
    return found


def _read(path: Path) -> SavedChat:
    saved = read_conversation(path)
    return SavedChat(path, saved.messages or [], saved.notes, saved.damage)


def folder() -> Path:
    return data_folder() / "chats"

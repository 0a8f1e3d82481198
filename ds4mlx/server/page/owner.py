"""The calls that only the page of `ds4mlx chat --web` has: its owner's entry, and the saved chats."""

import hashlib
import hmac
import json
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from ds4mlx import chats
from ds4mlx.chats import ChatFile, Message, SavedChat
from ds4mlx.server.errors import ApiError
from ds4mlx.text.json_values import Json

_LISTED_CHATS = 100


class Entrance:
    """The exchange of a ticket for the owner's key, which works once.

    The ticket is in the page's address, and so reaches the terminal and the browser's history. The key does not.
    """

    def __init__(self) -> None:
        self.key = secrets.token_urlsafe()
        self.ticket = secrets.token_urlsafe(16)
        self._unused = [self.ticket]

    def enter(self, ticket: str) -> Json:
        if hmac.compare_digest(ascii(ticket), ascii(self.ticket)):
            with suppress(IndexError):
                self._unused.pop()  # atomic, so of two requests only one gets the key
                return {"key": self.key}
        raise ApiError(403, "This link has been used already. For a new one, run: ds4mlx chat --web")


class SavedChats:
    """The saved chats, for a page that holds the open one and sends all of it to be saved.

    `model` is the note by which a chat finds its model again, and `flags` are generation options that override a
    chat's own. `cache_dirs` gives the folders in which the engine may have kept prompts.
    """

    def __init__(self, model: Json, flags: dict[str, Any], cache_dirs: Callable[[], set[Path]]) -> None:
        self._model = model
        self._flags = flags
        self._cache_dirs = cache_dirs

    def search(self, text: str) -> Json:
        found = islice(chats.search(text), _LISTED_CHATS)
        return {"chats": [_entry(chat, passage) for _, chat, passage in found]}

    def open(self, name: str) -> Json:
        chat = chats.find(name)
        return {
            "file": {"name": chat.name, "tag": ChatFile(chat).tag, "revision": _revision(chat.messages)},
            "messages": chat.messages,
            "settings": chat.notes.get("options", {}) | self._flags,
            "damage": chat.damage,
        }

    def save(self, file: dict[str, str] | None, messages: list[Message], settings: Json) -> Json:
        """Write a chat, under a new name if another window has changed it. `file` is from `open` or the last save."""
        before = _as_last_seen(**file) if file else None
        chat_file = ChatFile(before)
        chat_file.cache_dirs |= self._cache_dirs()
        earlier, notes = (before.messages, before.notes) if before else ([], {})
        chat_file.write(messages, notes | {"model": self._model, "options": settings})
        if dropped := [message for message in earlier if message["role"] == "user" and message not in messages]:
            chat_file.forget(dropped)
        revision = _revision(earlier if chat_file.failing else messages)
        file = {"name": chat_file.path.stem, "tag": chat_file.tag, "revision": revision}
        return {"file": file, "is_saved": not chat_file.failing}

    def delete(self, name: str) -> Json:
        with suppress(FileNotFoundError):  # another window was first
            chats.delete(chats.path_of(name))
        return {}


def _as_last_seen(name: str, tag: str, revision: str) -> SavedChat:
    """A chat's file as the page knows it. It has no messages if it has changed since, so `ChatFile` leaves it alone."""
    path = chats.path_of(name)
    chat = chats.read(path) if path.exists() else SavedChat(path, [], {"named": False})
    is_current = _revision(chat.messages) == revision
    return replace(chat, messages=chat.messages if is_current else [], notes={"tag": tag} | chat.notes)


def _revision(messages: list[Message]) -> str:
    return hashlib.sha256(json.dumps(messages).encode()).hexdigest()


def _entry(chat: SavedChat, passage: str) -> Json:
    title = chats.title(chat.messages)
    return {
        "name": chat.name,
        "title": chat.name if chat.notes.get("named", True) or not title else title,
        "passage": "" if passage == title else passage,
    }

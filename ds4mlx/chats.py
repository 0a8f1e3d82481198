"""The saved chats: one session file each, which is named after the chat and holds only its messages and notes.

The notes are `model` (`source`, `revision` and `loading`), `options`, `hide_reasoning`, `named`, `tag` and
`cache_dirs`. Any of them may be missing. Requests carry the tag as their `cache_tag`, so that the chat's prompts can be
deleted from the prefix caches in `cache_dirs`.
"""

from __future__ import annotations

import errno
import glob
import json
import logging
import re
import secrets
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ds4mlx import hub, processes
from ds4mlx.engine.store import prefix_folder
from ds4mlx.errors import InputError, SessionFileError
from ds4mlx.files import PARTIAL, atomic_write
from ds4mlx.folders import data_folder
from ds4mlx.kv_cache import container
from ds4mlx.kv_cache.conversation import Conversation

T = TypeVar("T")
Message = dict[str, Any]

SUFFIX = ".safetensors"
LONGEST_NAME = 50

_LOCK_SECONDS = 1.0  # how long to wait for another window's save
_ATTACHED_FILE = re.compile(r"File: (.+)\n(`{3,})\n(?s:.*?)\n\2\n\n")
_WHOLE_PATH = re.compile(r"(?<!\w)/[^\s/]+/")
_WORD = re.compile(r"\w+")
_DISTINCTIVE_LENGTH = 12  # characters, from which a typed line that contains a message is taken to be that message

log = logging.getLogger("ds4mlx")


@dataclass(frozen=True)
class SavedChat:
    """A saved chat's file, with its messages and notes."""

    path: Path
    messages: list[Message]
    notes: dict[str, Any]
    damage: str = ""  # what could not be read

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def model(self) -> hub.ModelRef | None:
        """The model that answered last."""
        model = self.notes.get("model") or {}
        return hub.ModelRef(model["source"], model.get("revision")) if "source" in model else None

    def passage_with(self, text: str) -> str | None:
        """A few words around the first place where a message has `text`, in any case. None if none has."""
        pattern = re.compile(r"\s+".join(map(re.escape, text.split())), re.IGNORECASE)
        for message in self.messages:
            if found := pattern.search(split_images(message.get("content"))[1]):
                return " ".join(found.string[max(found.start() - 20, 0) : found.end() + 30].split())
        return None


def folder() -> Path:
    return data_folder() / "chats"


def path_of(name: str) -> Path:
    """Where the chat of this name is or would be. That is always inside our folder."""
    if "/" in name or name.startswith(".") or name.isdecimal() or not name.isprintable() or len(name) > LONGEST_NAME:
        raise InputError(
            f"A chat's name has up to {LONGEST_NAME} characters, has no slash, does not start with a dot, and is not "
            "just a number. To write a file of your own, export the chat."
        )
    return folder() / f"{name}{SUFFIX}"


def paths() -> list[Path]:
    """The chats' files, the newest first."""
    return sorted(folder().glob(f"[!.]*{SUFFIX}"), key=changed_at, reverse=True)


def changed_at(path: Path) -> int:
    """Nanoseconds since the epoch, or 0 for a file that is not there."""
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


def read(path: Path) -> SavedChat:
    saved = _when_unlocked(partial(container.read_conversation, path, wait=False))
    return SavedChat(path, saved.messages or [], saved.notes, saved.damage)


def saved_chats() -> Iterator[SavedChat]:
    """The newest first, each read when it is reached. One that cannot be read is named and skipped."""
    for path in paths():
        try:
            yield read(path)
        except SessionFileError as error:
            log.warning("Skipped: %s", error)


def latest(but: Path | None = None) -> SavedChat | None:
    return next((chat for chat in saved_chats() if chat.path != but), None)


def find(key: str) -> SavedChat:
    """A chat by its name, or by its place in `saved_chats`, counting from 1."""
    if key.isdecimal():
        found = next((chat for number, chat in enumerate(saved_chats(), 1) if str(number) == key), None)
    else:
        found = read(path_of(key)) if path_of(key).exists() else None
    if found is None:
        raise InputError(f"There is no saved chat {key}. `ds4mlx chats` lists them.")
    return found


def search(text: str) -> Iterator[tuple[int, SavedChat, str]]:
    """The chats whose name or messages hold `text`, each with its number and a passage to know it by."""
    for number, chat in enumerate(saved_chats(), 1):
        if text.casefold() in chat.name.casefold():
            yield number, chat, title(chat.messages)
        elif (passage := chat.passage_with(text)) is not None:
            yield number, chat, passage


def delete(path: Path) -> None:
    """Delete a chat, with its cached prompts and the lines of the input history that hold its messages."""
    with suppress(SessionFileError):  # a chat that cannot be read can still be deleted
        chat = read(path)
        ChatFile(chat, prefix_folder.default_folder()).forget(chat.messages)
    path.unlink()


class ChatFile:
    """Where one window saves its chat. It never writes over, or deletes, turns that another window has added.

    `cache_dir` is where the engine that answers keeps prompts. On a full disk, those give way to the messages.
    """

    def __init__(self, saved: SavedChat | None, cache_dir: Path | None = None) -> None:
        notes = saved.notes if saved else {}
        self.path = saved.path if saved else _new_path()
        self.tag: str = notes.get("tag") or secrets.token_hex(8)
        self.failing = False  # the latest messages are not on disk
        self.cache_dirs = {Path(name) for name in notes.get("cache_dirs", ())} | ({cache_dir} if cache_dir else set())
        self._named = bool(saved and notes.get("named", True))  # by the user
        self._ours = [saved.messages] if saved else []  # what our own writes may have left

    def write(self, messages: list[Message], notes: dict[str, Any]) -> None:
        """Save the chat. A failure is only reported, so that the chat can go on."""
        try:
            with _taking_turns():
                if self._is_changed():
                    self.path = _new_path()
                    self._named = False
                    log.warning("Another window has changed this chat. This one goes on as %s.", self.path.stem)
                self._write(self.path, messages, notes | {"named": self._named})
        except SessionFileError as error:
            if not self.failing:
                log.warning("This chat is not saved. %s It is tried again at each turn, or use /export.", error)
            self.failing = True

    def rename(self, name: str, messages: list[Message], notes: dict[str, Any]) -> None:
        """Go on under a name. An earlier name of the user's keeps its copy; one that we made up does not."""
        path = path_of(name)
        with _taking_turns():
            if path.exists():
                raise InputError(f"There is a chat called {name} already. Choose another name.")
            is_spare = not self._named and not self._is_changed()
            self._write(path, messages, notes | {"named": True})
            if is_spare:
                self.path.unlink(missing_ok=True)
        self.path = path
        self._named = True

    def forget(self, messages: Iterable[Message]) -> None:
        """Remove the copies of these messages that are on disk outside the chat's own file."""
        for cache_dir in self.cache_dirs:
            prefix_folder.forget(cache_dir, self.tag)
        for remnant in folder().glob(f".{glob.escape(self.path.name[:48])}.*{PARTIAL}"):  # of a save that was killed
            remnant.unlink(missing_ok=True)
        _forget_typed([typed_words(message) for message in messages if message["role"] != "assistant"])

    def _is_changed(self) -> bool:
        """Whether the file holds messages that this window has neither read nor written, or is being written."""
        try:
            return read(self.path).messages not in self._ours
        except SessionFileError as error:
            return isinstance(error.__cause__, BlockingIOError)

    def _write(self, path: Path, messages: list[Message], notes: dict[str, Any]) -> None:
        notes = notes | {"tag": self.tag, "cache_dirs": sorted(map(str, self.cache_dirs))}
        write = partial(container.write, path, Conversation(messages, notes), (), wait=False)
        self._ours.append(messages)  # a write that fails may still have got as far as the header
        ways_to_make_room = self._freeing_space()
        while True:
            try:
                _when_unlocked(write)
                break
            except SessionFileError as error:
                is_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                if not is_full or not next(ways_to_make_room, False):
                    raise
        self._ours = [messages]
        self.failing = False

    def _freeing_space(self) -> Iterator[bool]:
        """Each step deletes the oldest cached prompts on the chats' disk, twice as many as the step before."""
        existing = next(filter(Path.exists, self.path.parents))  # even the chats' folder may have found no room
        for cache_dir in self.cache_dirs:
            count = 1
            with suppress(OSError):
                is_same_disk = cache_dir.stat().st_dev == existing.stat().st_dev
                while is_same_disk and prefix_folder.evict_oldest(cache_dir, count):
                    count *= 2
                    yield True


def _new_path() -> Path:
    return path_of(f"{time.strftime('%Y-%m-%d')}-{secrets.token_hex(3)}")


def _taking_turns() -> AbstractContextManager[None]:
    """Makes other windows wait a moment, from a look at a chat's file to the write that depends on it."""
    return processes.taking_turns(folder() / ".lock", wait=_LOCK_SECONDS)


def _when_unlocked(access: Callable[[], T]) -> T:
    """Call `access` until the file is not locked, but not for long: Ctrl-Z may have suspended the other window."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            return access()
        except SessionFileError as error:
            if not isinstance(error.__cause__, BlockingIOError) or time.monotonic() > deadline:
                raise
            time.sleep(processes.POLL_SECONDS)


def history_path() -> Path:
    """The lines that the user has typed, as prompt_toolkit keeps them: a comment, then each line after a plus sign."""
    return data_folder() / "history"


def _forget_typed(texts: list[str]) -> None:
    """Remove the entries of the input history by which these texts were sent."""
    texts = [text.strip() for text in texts if text.strip()]

    def holds_one(entry: str) -> bool:
        typed = "\n".join(line[1:] for line in entry.split("\n") if line.startswith("+"))
        bare = re.sub(r"^/(edit|system)\s", "", typed).strip().removeprefix('"""').removesuffix('"""').strip()
        return any(text == bare or _was_typed_in(text, typed) for text in texts)

    try:
        entries = re.split(r"(?=\n# )", history_path().read_bytes().decode(errors="replace"))
        kept = [entry for entry in entries if not holds_one(entry)]
        if kept != entries:
            with atomic_write(history_path(), mode=0o600) as file:
                file.write("".join(kept).encode())
    except FileNotFoundError:
        pass
    except OSError as error:
        log.warning("The text is still in %s: %s.", history_path(), error.strerror)


def _was_typed_in(text: str, typed: str) -> bool:
    """Whether a message is a part of what was typed, where whole paths may have stood for its files' names."""
    if len(text) < _DISTINCTIVE_LENGTH:
        return False
    if text in typed:
        return True
    words = set(_WORD.findall(text))
    return bool(words and _WHOLE_PATH.search(typed)) and words <= set(_WORD.findall(typed))


def split_images(content: Any) -> tuple[list[dict[str, Any]], str]:
    """The image parts of a message's content, and its text."""
    if not isinstance(content, list):
        return [], str(content or "")
    images = [part for part in content if part.get("type") == "image_url"]
    return images, "".join(part["text"] for part in content if "text" in part)


def split_attachments(text: str) -> tuple[list[str], str]:
    """The names of the files that open a message's text, and the words after them."""
    names = []
    start = 0
    while match := _ATTACHED_FILE.match(text, start):
        names.append(match[1])
        start = match.end()
    return names, text[start:]


def typed_words(message: Message) -> str:
    """A message's text without its attached files."""
    return split_attachments(split_images(message.get("content"))[1])[1]


def with_system(messages: list[Message], text: str) -> list[Message]:
    """The messages with this system prompt in place of any other, or with none if it is empty."""
    rest = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": text}, *rest] if text else rest


def title(messages: list[Message]) -> str:
    """The start of the user's first message."""
    first = next((typed_words(message) for message in messages if message["role"] == "user"), "")
    words = " ".join(first[:200].split())
    return words if len(words) <= 60 else words[:59] + "…"


def as_markdown(messages: list[Message]) -> str:
    parts = [f"# {title(messages)}"]
    for message in messages:
        parts.append(f"## {message['role'].capitalize()}")
        if reasoning := message.get("reasoning_content"):
            parts.append(textwrap.indent(reasoning.strip(), "> ", lambda line: True))
        images, text = split_images(message["content"])
        parts += ["*(an image)*"] * len(images) + [text]
    return "\n\n".join(parts) + "\n"


def export(name: str, messages: list[Message], path: Path) -> Path:
    """Write a chat to a new file, as JSON if its name ends in .json and else as Markdown. `path` may be a folder."""
    as_json = path.suffix.lower() == ".json"
    text = json.dumps(messages, indent=2, ensure_ascii=False) + "\n" if as_json else as_markdown(messages)
    try:
        path = path / f"{name}.md" if path.is_dir() else path
        with path.open("x", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another name.") from error
    return path

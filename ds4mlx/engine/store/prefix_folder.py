"""The folder of the disk prefix cache: its files' names, and deleting them. It needs no model and no MLX.

A file is named MODEL-SALT-TAG-RANDOM.prefix.safetensors, where the first three are digests.
"""

from __future__ import annotations

import hashlib
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ds4mlx.files import PARTIAL
from ds4mlx.folders import cache_folder

SUFFIX = ".prefix.safetensors"

_FORGOTTEN = ".forgotten"  # marks when a tag was forgotten, for writes that were under way
_UNUSABLE = f"{'[0-9a-f]' * 32}-{'[0-9a-f]' * 12}{SUFFIX}"  # with no salt or tag, such a file serves no request
_ABANDONED_SECONDS = 3600


class Entry(NamedTuple):
    """A file's time of last use in nanoseconds, and its size."""

    used: int
    size: int


def default_folder() -> Path:
    """Where chats and servers keep their prompts, unless `cache_dir` names another folder."""
    return cache_folder() / "prefixes"


def name_prefix(model: str, salt: str | None) -> str:
    """How the names of all files that may serve a request begin."""
    return f"{model}-{_digest(salt)}-"


def tagged_prefix(model: str, salt: str | None, tag: str | None) -> str:
    return f"{name_prefix(model, salt)}{_digest(tag)}-"


def new_name(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(6)}{SUFFIX}"


def listing(folder: Path, pattern: str = f"*{SUFFIX}") -> dict[Path, Entry]:
    """The files whose names match, the most recently used first."""
    entries = {}
    with suppress(OSError):  # the first write says what is wrong with the folder
        for path in folder.glob(pattern):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries[path] = Entry(status.st_mtime_ns, status.st_size)
    return dict(sorted(entries.items(), key=lambda item: item[1], reverse=True))


def forget(folder: Path, tag: str) -> None:
    """Delete all that requests with this `cache_tag` have stored, and whatever they are still about to store.

    Files that are named without a tag go too, since they may hold the same text.
    """
    if folder.is_dir():
        with suppress(OSError):  # a full disk must not keep the files from being deleted
            marker = folder / f"{_digest(tag)}{_FORGOTTEN}"
            marker.touch(mode=0o600)
            os.utime(marker, ns=(time.time_ns(), time.time_ns()))
        for path in listing(folder, f"*-*-{_digest(tag)}-*{SUFFIX}") | listing(folder, _UNUSABLE):
            path.unlink(missing_ok=True)


def is_forgotten(folder: Path, tag: str | None, since_ns: int) -> bool:
    """Whether `forget` has been called for a tag since that time."""
    markers = listing(folder, f"{_digest(tag)}{_FORGOTTEN}") if tag else {}
    return any(marker.used >= since_ns for marker in markers.values())


def evict_oldest(folder: Path, count: int) -> bool:
    """Delete the least recently used files, to make room for something else. False if none went."""
    oldest = list(listing(folder))[-count:]
    for path in oldest:
        remove(path)
    return any(not path.exists() for path in oldest)


def remove_abandoned(folder: Path) -> None:
    """Delete what killed processes left half written, old marks of forgotten tags, and files that serve no request."""
    for pattern in f".{'[0-9a-f]' * 32}-*{PARTIAL}", f"{'[0-9a-f]' * 16}{_FORGOTTEN}", _UNUSABLE:
        for path, entry in listing(folder, pattern).items():
            if time.time() - entry.used / 1e9 > _ABANDONED_SECONDS:
                remove(path)


def remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _digest(text: str | None) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:16]

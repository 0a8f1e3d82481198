"""Records by which running processes tell each other about themselves, in a folder that only their user can read.

A process holds a lock beside its record for as long as it lives, so a record that a crash has left is never trusted.
"""

import fcntl
import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ds4mlx.files import atomic_write


@contextmanager
def publishing(folder: Path) -> Iterator[Callable[[Any], None]]:
    """Gives a function that publishes a JSON record, or replaces it. The record goes when the block ends."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = folder / f"{os.getpid()}-{secrets.token_hex(4)}.json"

    def publish(record: Any) -> None:
        with atomic_write(path, mode=0o600) as file:
            file.write(json.dumps(record).encode())

    with locked(path.with_suffix(".lock"), fcntl.LOCK_EX):
        try:
            yield publish
        finally:
            _remove(path)


def live_records(folder: Path) -> list[Any]:
    """The records of running processes, the newest first. Those of dead ones are deleted."""
    found = []
    for path in folder.glob("*.json"):
        with suppress(OSError, ValueError):  # it has just gone, or is damaged
            if _is_locked(lock := path.with_suffix(".lock")):
                found.append((lock.stat().st_mtime, json.loads(path.read_bytes())))
            else:
                _remove(path)
    return [record for _, record in sorted(found, key=lambda entry: -entry[0])]


@contextmanager
def locked(path: Path, kind: int) -> Iterator[None]:
    """Holds one of flock's locks, on a folder or on a file that it creates. It ends with the process at the latest."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


def _is_locked(path: Path) -> bool:
    try:
        with locked(path, fcntl.LOCK_SH | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True


def _remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    path.with_suffix(".lock").unlink(missing_ok=True)

"""How other commands find a running server: through a record in a folder that only its owner can read.

A server holds a lock beside its record for as long as it lives. A record that a crash has left is therefore never
trusted, and its key is never sent to whoever has the port now.
"""

from __future__ import annotations

import fcntl
import json
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ds4mlx.files import atomic_write
from ds4mlx.folders import cache_folder

DEFAULT_PORT = 8080
NO_THINK_SUFFIX = "-nothink"
"""A model name that ends so turns thinking off, for clients whose side requests can differ only in their model."""

_VERSION = 1


@dataclass(frozen=True)
class ServerRecord:
    """What a client must know of a server. The fields of its model are empty while that loads."""

    pid: int
    url: str
    api_key: str | None = field(default=None, repr=False)
    lease: str | None = None  # of a server that exits with its last user: the file that each user holds a lock on
    name: str = ""
    folder: str = ""  # the model's, resolved
    context: int = 0
    memory: int = 0  # planned bytes
    secret: str = field(default="", repr=False)  # opens the private routes

    @property
    def is_loading(self) -> bool:
        return not self.folder


def servers_folder() -> Path:
    folder = cache_folder() / "servers"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def running_servers() -> list[ServerRecord]:
    """This user's servers, the newest first. The records of dead ones are deleted."""
    found = []
    for path in (cache_folder() / "servers").glob("*.json"):
        with suppress(OSError, ValueError, TypeError, KeyError):  # it has just gone, or is of another version
            if not _is_locked(path.with_suffix(".lock")):
                _remove(path)
            elif (document := json.loads(path.read_bytes()))["version"] == _VERSION:
                found.append((path.with_suffix(".lock").stat().st_mtime, ServerRecord(**document["server"])))
    return [record for _, record in sorted(found, key=lambda entry: -entry[0])]


@contextmanager
def announcement() -> Iterator[Callable[[ServerRecord], None]]:
    """Gives a function that publishes this process's record, or replaces it. The record goes when the block ends."""
    path = servers_folder() / f"{os.getpid()}-{secrets.token_hex(4)}.json"

    def publish(record: ServerRecord) -> None:
        with atomic_write(path, mode=0o600) as file:
            file.write(json.dumps({"version": _VERSION, "server": asdict(record)}).encode())

    with locked(path.with_suffix(".lock"), fcntl.LOCK_EX):
        try:
            yield publish
        finally:
            _remove(path)


@contextmanager
def using(lease: str | None) -> Iterator[None]:
    """Keeps a server that exits with its last user alive. If it is exiting already, this waits until it has."""
    if lease is None:
        yield
    else:
        with locked(Path(lease), fcntl.LOCK_SH):
            yield


def exit_when_unused(lease: str) -> None:
    """Send this process SIGTERM once nobody is `using` the lease. Later users wait until the process has gone."""

    def watch() -> None:
        with locked(Path(lease), fcntl.LOCK_EX):
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait()

    threading.Thread(target=watch, name="lease", daemon=True).start()


@contextmanager
def locked(path: Path, kind: int) -> Iterator[None]:
    """Holds one of flock's locks, which ends with the process however that ends."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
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

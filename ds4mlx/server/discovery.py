"""How other commands find a running server: through a record in a folder that only its owner can read.

A record that a crash has left is never trusted, so its key is never sent to whoever has the port now.
"""

from __future__ import annotations

import fcntl
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ds4mlx.folders import cache_folder
from ds4mlx.records import live_records, locked, publishing

DEFAULT_PORT = 8080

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
    for document in live_records(cache_folder() / "servers"):
        with suppress(TypeError, KeyError):
            if document["version"] == _VERSION:
                found.append(ServerRecord(**document["server"]))
    return found


@contextmanager
def announcement() -> Iterator[Callable[[ServerRecord], None]]:
    """Gives a function that publishes this process's record, or replaces it. The record goes when the block ends."""
    with publishing(servers_folder()) as publish:
        yield lambda record: publish({"version": _VERSION, "server": asdict(record)})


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

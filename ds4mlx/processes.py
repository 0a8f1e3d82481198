"""The registry of this user's ds4mlx processes: which model each holds, in how much memory, and where it serves.

A process writes records into a folder that only its user can read, and holds a lock beside each for as long as it
lives. So a record that a crash has left is never trusted, and its key is never sent to whoever has the port now.

Beside a server's record is its lease file. Whoever uses the server holds a shared lock on that file, and touches it
when done. So any process can tell whether a server is idle and since when, and can end it while nobody else uses it.
"""

from __future__ import annotations

import fcntl
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ds4mlx.errors import Error, InputError
from ds4mlx.files import atomic_write
from ds4mlx.folders import cache_folder

DEFAULT_PORT = 8080
POLL_SECONDS = 0.05
STOP_SECONDS = 60  # how long a server may take to close

_VERSION = 1
_LEASE_WAIT_SECONDS = 0.2  # `idle_seconds` holds a lease for a moment


@dataclass(frozen=True)
class Process:
    """A running process, as its records describe it. Only a server has the fields from `url` on."""

    pid: int
    command: str  # such as "ds4mlx chat"
    model: str = ""  # the name
    memory: int = 0  # planned bytes
    url: str = ""
    api_key: str | None = field(default=None, repr=False)  # what other clients must send
    secret: str = field(default="", repr=False)  # the owner's key
    ref: dict[str, Any] = field(default_factory=dict)  # the fields of the model's `ModelRef`
    folder: str = ""  # the model's, resolved
    fingerprint: str = ""  # of the model's files when they were opened
    load_options: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)  # generation options for requests that give none
    idle_minutes: float | None = None  # after which it exits; None if it runs until it is stopped
    progress: Sequence[Any] = ()  # while it loads: a stage's name, its bytes done and its bytes in all
    context: int = 0  # 0 while it loads
    max_sequences: int = 0
    lease: str = ""

    @property
    def is_loading(self) -> bool:
        return bool(self.url) and not self.context


class Registration:
    """One record of this process. The first `update` publishes it, and the end of the block withdraws it."""

    def __init__(self) -> None:
        self._path = registry_folder() / f"{os.getpid()}-{secrets.token_hex(4)}.json"
        self.lease = self._path.with_suffix(".lease")
        self._fields: dict[str, Any] = {"pid": os.getpid(), "command": _command()}
        self._held = ExitStack()
        self._is_locked = False

    def update(self, **fields: Any) -> None:
        """Set some fields of `Process`. Raises OSError if the record cannot be written."""
        self._fields |= fields
        if not self._is_locked:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._held.enter_context(locked(self._path.with_suffix(".lock"), fcntl.LOCK_EX))
            self._held.callback(_remove, self._path)
            self._is_locked = True
        if "url" in self._fields:
            self._fields["lease"] = str(self.lease)
            self.lease.touch(mode=0o600)
        with atomic_write(self._path, mode=0o600) as file:
            file.write(json.dumps({"version": _VERSION, "process": self._fields}).encode())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()


def registry_folder() -> Path:
    return cache_folder() / "processes"


def running() -> list[Process]:
    """This user's processes, the newest first. A process's records are merged, and their claims are added up."""
    merged: dict[int, dict[str, Any]] = {}
    for fields in _live_records():
        earlier = merged.get(fields["pid"], {})
        merged[fields["pid"]] = earlier | fields | {"memory": earlier.get("memory", 0) + fields.get("memory", 0)}
    return [Process(**fields) for fields in merged.values()]


def running_servers() -> list[Process]:
    return [process for process in running() if process.url]


def server_with(pid: int) -> Process | None:
    return next((server for server in running_servers() if server.pid == pid), None)


def _live_records() -> list[dict[str, Any]]:
    """The fields in each record, the newest first. The records of dead processes are deleted."""
    found = []
    for path in registry_folder().glob("*.json"):
        with suppress(OSError, ValueError, TypeError, KeyError):  # it has just gone, or is damaged
            lock = path.with_suffix(".lock")
            if not _is_held(lock, fcntl.LOCK_SH):
                _remove(path)
                continue
            record = json.loads(path.read_bytes())
            if record["version"] == _VERSION:
                Process(**record["process"])  # checks the fields' names
                found.append((lock.stat().st_mtime, record["process"]))
    return [fields for _, fields in sorted(found, key=lambda entry: -entry[0])]


def _remove(path: Path) -> None:
    for suffix in ".json", ".lease", ".lock":
        path.with_suffix(suffix).unlink(missing_ok=True)


def _command() -> str:
    """What the user knows this process as. Its other arguments may be private."""
    program = Path(sys.argv[0] if sys.argv else "")
    if program.name == "ds4mlx" or program.match("ds4mlx/__main__.py"):
        return " ".join(["ds4mlx", *sys.argv[1:2]])
    return program.name if program.is_file() else "python"


@contextmanager
def in_use(lease: str | Path) -> Iterator[None]:
    """Keep a server from counting as idle during the block. Raises OSError if it has gone, or is being ended."""
    with locked(Path(lease), fcntl.LOCK_SH, wait=_LEASE_WAIT_SECONDS, create=False):
        try:
            yield
        finally:
            with suppress(OSError):
                os.utime(lease)


def idle_seconds(lease: str | Path) -> float | None:
    """How long ago a server was last used, or None if it is in use or has gone."""
    with suppress(OSError):
        if not _is_held(Path(lease), fcntl.LOCK_EX):
            return max(time.time() - Path(lease).stat().st_mtime, 0)
    return None


def stop_if_idle(server: Process) -> bool:
    """End a server unless it is in use, and return whether it was ended. Nobody can begin to use it meanwhile."""
    with suppress(OSError), locked(Path(server.lease), fcntl.LOCK_EX, wait=_LEASE_WAIT_SECONDS, create=False):
        stop(server)
        return True
    return False


def stop(server: Process) -> None:
    """End a server, and wait until its memory is free: it withdraws its record last."""
    with suppress(ProcessLookupError):
        os.kill(server.pid, signal.SIGTERM)
        os.kill(server.pid, signal.SIGCONT)  # Ctrl-Z may have suspended it
    deadline = time.monotonic() + STOP_SECONDS
    while any(other.pid == server.pid for other in running()):
        if time.monotonic() > deadline:
            raise Error(
                f"The server at {server.url} is still closing after {STOP_SECONDS} s. `kill -9 {server.pid}` ends it "
                "at once, but macOS may then keep its memory wired until a restart."
            )
        time.sleep(POLL_SECONDS)


@contextmanager
def locked(path: Path, kind: int, *, wait: float = 0, create: bool = True) -> Iterator[None]:
    """Hold one of flock's locks on a folder or a file. It ends with the process at the latest.

    Raises BlockingIOError after `wait` seconds. No wait is endless, since Ctrl-Z may have suspended the holder.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT if create and not path.is_dir() else os.O_RDONLY, 0o600)
    try:
        deadline = time.monotonic() + wait
        while True:
            try:
                fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(POLL_SECONDS / 5)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def taking_turns(path: Path, *, wait: float) -> Iterator[None]:
    """Run the block under an exclusive lock on `path`, or without it if that cannot be had within `wait` seconds."""
    with ExitStack() as held:
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            held.enter_context(locked(path, fcntl.LOCK_EX, wait=wait))
        yield


def _is_held(path: Path, kind: int) -> bool:
    """Whether a lock that someone holds would keep out one of this kind."""
    try:
        with locked(path, kind, create=False):
            return False
    except BlockingIOError:
        return True


def spawn(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a program by `posix_spawn`, since `fork` can hang a process that uses Metal.

    `options` are `Popen`'s `env`, `stdin`, `stdout` and `stderr`. With most others, Python would fork after all.
    """
    program = shutil.which(command[0])
    if program is None:
        raise InputError(f"There is no program {command[0]} on the PATH.")
    return subprocess.Popen(command, executable=Path(program).absolute(), close_fds=False, **options)

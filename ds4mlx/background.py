"""The server that commands share: finding one that has the right model and settings, or starting one."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ds4mlx import hub, processes
from ds4mlx.checkpoint.disk import ProgressCallback
from ds4mlx.errors import Error, ResourceError
from ds4mlx.files import PathLike, private_file
from ds4mlx.folders import cache_folder
from ds4mlx.options import LoadOptions
from ds4mlx.processes import POLL_SECONDS, Process
from ds4mlx.settings import CommandOptions, read_settings

LARGE_MODEL_BYTES = 2_000_000_000
"""A smaller model loads in a moment, so no server is left running for it."""

SERVE = (sys.executable, "-P", "-m", "ds4mlx", "serve")

Loading = Callable[[], AbstractContextManager[ProgressCallback | None]]
"""Gives the block in which a command waits for a server to load, and the callback for that server's progress."""

_START_SECONDS = 30  # how long to wait for another command to start its server

log = logging.getLogger("ds4mlx")


@dataclass(frozen=True)
class ServerSpec:
    """What a server should load, and how it should run."""

    ref: hub.ModelRef
    load_options: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # generation options for requests that give none
    idle_minutes: float | None = CommandOptions.idle_minutes

    def plain(self) -> dict[str, Any]:
        """The fields as JSON values, with paths that hold from any folder."""
        fields = asdict(self)
        if isinstance(folder := self.ref.parse(), Path) and self.ref.source != "demo":
            fields["ref"]["source"] = folder
        return json.loads(json.dumps(fields, default=lambda path: str(path.absolute())))

    @classmethod
    def from_json(cls, text: str) -> ServerSpec:
        fields = json.loads(text)
        return cls(**fields | {"ref": hub.ModelRef(**fields["ref"])})


def default_model(download_dir: PathLike | None = None) -> hub.ModelRef:
    """The model to use when none is named.

    That is the settings' model, or else a running server's, the last real one, a downloaded one, or the demo.
    """
    if source := read_settings(CommandOptions).get("model"):
        return hub.ModelRef(source, download_dir=download_dir)
    servers = sorted(processes.running_servers(), key=lambda server: server.model == hub.DEMO_NAME)
    if servers:
        return hub.ModelRef(**servers[0].ref)
    return hub.default_model(download_dir)


def is_large(model: hub.Model) -> bool:
    return sum(file.stat().st_size for file in model.folder.glob("*.safetensors")) >= LARGE_MODEL_BYTES


def _satisfies(server: Process, load_options: Mapping[str, Any]) -> bool:
    """Whether a loaded server gives all that these options ask for."""
    wanted = LoadOptions.of(load_options)
    actual = LoadOptions.of(server.load_options)
    at_least = {
        "context": server.context >= (wanted.context or 0),
        "mirrors": set(actual.mirrors) >= set(wanted.mirrors),
        "max_sequences": wanted.max_sequences in (None, server.max_sequences),
    }
    return all(at_least.get(name, getattr(actual, name) == getattr(wanted, name)) for name in load_options)


@contextmanager
def using_server(
    spec: ServerSpec, model: hub.Model, *, start: bool, loading: Loading = nullcontext, last: Process | None = None
) -> Iterator[Process | None]:
    """A loaded server that satisfies `spec`, which does not count as idle during the block.

    `model` is what `spec.ref` resolves to. If there is no such server, one is started or, without `start`, None given.
    `last` is the server that the caller used before, which is taken if it still runs.
    """
    deadline = time.monotonic() + processes.STOP_SECONDS
    while True:
        started = None
        server = (last and processes.server_with(last.pid)) or _find(spec, model)
        if server is None and start:
            with processes.taking_turns(processes.registry_folder() / "starting", wait=_START_SECONDS):
                server = _find(spec, model)  # another command may have had its turn first
                if server is None:
                    started = StartingServer(["--background", json.dumps(spec.plain())])
                    server = started.process
        if server is None:
            yield None
            return
        with ExitStack() as stack:
            try:
                stack.enter_context(processes.in_use(server.lease))
            except OSError as error:  # it is exiting
                if started:
                    raise started.failure() from error
                if time.monotonic() > deadline:
                    raise Error(f"The server at {server.url} is stuck as it exits. Run `ds4mlx stop`.") from error
                time.sleep(POLL_SECONDS)
                continue
            if started:
                server = started.wait(loading)
            if not server.is_loading:
                yield server
                return
            _wait_until_loaded(server.pid, loading)  # only then is it known whether it satisfies `spec`
            deadline = time.monotonic() + processes.STOP_SECONDS


def _find(spec: ServerSpec, model: hub.Model) -> Process | None:
    """A server of the model's files as they are now, which satisfies `spec` or may do so once it has loaded."""
    folder = str(model.folder.resolve())
    servers = [server for server in processes.running_servers() if server.folder == folder]
    for server in sorted(servers, key=lambda server: server.is_loading):
        if server.is_loading or (_satisfies(server, spec.load_options) and server.fingerprint == model.fingerprint()):
            return server
    return None


def _wait_until_loaded(pid: int, loading: Loading) -> Process | None:
    """The server with this process id once it has loaded, or None if it has ended."""
    with loading() as progress:
        while server := processes.server_with(pid):
            if not server.is_loading:
                return server
            if progress and server.progress:
                progress(*server.progress)
            time.sleep(POLL_SECONDS)
    return None


def log_path() -> Path:
    return cache_folder() / "server.log"


class StartingServer:
    """A `ds4mlx serve` that this process has started, which writes to the log file and outlives the terminal."""

    def __init__(self, arguments: Sequence[str]) -> None:
        """Returns once the server is in the registry, which is before it loads the model."""
        try:
            output = private_file(log_path()).open("ab")
        except OSError as error:
            raise ResourceError(f"Cannot write {log_path()}: {error.strerror}. --local needs no log.") from error
        with output:
            if not processes.running_servers():
                output.truncate(0)
            self._log_start = os.fstat(output.fileno()).st_size
            command = [*SERVE, *arguments, "--detached"]
            self._child = processes.spawn(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        threading.Thread(target=self._child.wait, name="ds4mlx-reaper", daemon=True).start()
        while not (server := processes.server_with(self._child.pid)):
            if self._child.returncode is not None:
                raise self.failure()
            time.sleep(POLL_SECONDS)
        self.process = server

    def wait(self, loading: Loading) -> Process:
        """The server once it has loaded. Its warnings are logged here too, and its error is raised."""
        server = _wait_until_loaded(self._child.pid, loading)
        if server is None:
            raise self.failure()
        for line in self._output().splitlines():
            if line.startswith("ds4mlx: "):
                log.warning("%s", line.removeprefix("ds4mlx: "))
        return server

    def failure(self) -> Error:
        """The error with which the server has ended."""
        status = self._child.wait()
        _, found, message = self._output().rpartition("ds4mlx: error: ")
        return Error(message.strip() if found else f"The server ended with status {status}. See {log_path()}.")

    def _output(self) -> str:
        return log_path().read_bytes()[self._log_start :].decode(errors="replace")

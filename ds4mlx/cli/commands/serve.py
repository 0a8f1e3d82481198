"""`ds4mlx serve`: the OpenAI and Anthropic APIs, in this terminal, in the background or from login."""

from __future__ import annotations

import argparse
import logging
import os
import plistlib
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds4mlx import processes
from ds4mlx.cli.options import (
    add_flags,
    add_model_arguments,
    add_sampling_arguments,
    command_options,
    flag_type,
    generate_options,
)
from ds4mlx.cli.ui.wording import printable
from ds4mlx.errors import InputError
from ds4mlx.files import atomic_write, private_file
from ds4mlx.settings import CommandOptions

if TYPE_CHECKING:
    from ds4mlx.checkpoint.disk import ProgressCallback
    from ds4mlx.cli.opening import ChosenModel
    from ds4mlx.server.server import Server, Settings

_LOGIN_LABEL = "ds4mlx.server"
_LOGIN_VARIABLES = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "HF_HOME", "HF_HUB_CACHE", "PYTHONPATH")
_PROGRESS_SECONDS = 0.2  # between two reports in the registry
_IDLE_POLL_SECONDS = 1.0

log = logging.getLogger("ds4mlx")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("serving")
    add = group.add_argument
    add_key = group.add_mutually_exclusive_group().add_argument
    switch = argparse.BooleanOptionalAction
    minutes = flag_type(CommandOptions.declared()["idle_minutes"])
    add_flags(add, CommandOptions, ("host", "port", "allow_host", "stream_tool_calls"))
    add_key("--api-key", metavar="KEY", help="refuse requests without this key")
    add_flags(add_key, CommandOptions, ("api_key_file",))
    add("--no-disk-cache", action="store_true", help="keep prompt prefixes in memory only")
    add("--detach", action="store_true", help="run in the background, and return once the model has loaded")
    add("--at-login", action=switch, help="start this server at every login to macOS, or no longer")
    add("--exit-after-idle", type=minutes, metavar="MINUTES", help="free the memory when unused; default: never")
    add("--detached", action="store_true", help=argparse.SUPPRESS)  # this is the process that was started
    add("--background", help=argparse.SUPPRESS)  # a `ServerSpec`, in place of all other flags
    add_model_arguments(parser)
    add_sampling_arguments(parser)
    parser.epilog = "The generating flags are defaults: a request's own values come first."


def run(args: argparse.Namespace) -> None:
    from ds4mlx.cli.opening import choose_model

    if args.detached:
        _leave_parent()
    if args.background:
        _serve_owner(args.background)
        return
    if args.at_login is False:
        _login_file().unlink(missing_ok=True)
        print("No server starts at login now. `ds4mlx stop` ends one that is running.")
        return
    if args.no_disk_cache and args.cache_dir:
        raise InputError("--no-disk-cache and --cache-dir contradict each other. Give one.")
    if args.launch and (args.detach or args.at_login):
        raise InputError("A server under mlx.launch stays in its terminal. Leave out --detach and --at-login.")
    settings = _settings(args)
    if args.detach or not args.at_login:
        _refuse_own_port(settings.port)
    chosen = choose_model(args)
    if args.no_disk_cache:
        chosen = replace(chosen, load_options=chosen.load_options | {"cache_dir": None})
    if args.detached or not (args.detach or args.at_login):
        chosen.announce(quiet=True)
        _serve(chosen, settings, args.exit_after_idle)
        return
    chosen.announce()
    if args.at_login:
        _start_at_login(args.words[1:])
    if args.detach:
        _detach(args.words[1:], chosen.model.name)


def _refuse_own_port(port: int) -> None:
    """Name the user's server that has this port, since the advice to choose another would load a second copy."""
    for server in processes.running_servers():
        if server.url.endswith(f":{port}"):
            raise InputError(f"You are serving {server.model} at {server.url} already. `ds4mlx stop` ends that server.")


def _leave_parent() -> None:
    """Leave the terminal's session, and close the pipes and locks that a shell has passed down."""
    with suppress(PermissionError):  # launchd has done it
        os.setsid()
    for descriptor in [int(path.name) for path in Path("/dev/fd").iterdir()]:
        with suppress(OSError):  # the listing's own is closed by now
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)


def _settings(args: argparse.Namespace) -> Settings:
    from ds4mlx.cli.files import read_text
    from ds4mlx.server.server import Settings

    options = command_options(args)
    key = args.api_key
    if key is None and options.api_key_file:
        key = read_text(options.api_key_file).strip()
    defaults = generate_options(args)
    return Settings(
        options.host, options.port, key, options.allow_host, defaults, stream_tool_calls=options.stream_tool_calls
    )


def _serve_owner(spec_text: str) -> None:
    """Be the server that `chat`, `generate`, `launch` and `connect` start: on a free port, with a random key."""
    from ds4mlx import hub
    from ds4mlx.background import ServerSpec
    from ds4mlx.cli.opening import ChosenModel
    from ds4mlx.server.server import Settings

    spec = ServerSpec.from_json(spec_text)
    os.chdir("/")  # or the disk of the folder that it was started in could not be ejected
    key = secrets.token_urlsafe()
    chosen = ChosenModel(spec.ref, hub.resolve(spec.ref), dict(spec.load_options), is_named=True)
    _serve(chosen, Settings(port=0, api_key=key, secret=key, defaults=spec.defaults), spec.idle_minutes)


def _serve(chosen: ChosenModel, settings: Settings, idle_minutes: float | None) -> None:
    from ds4mlx.background import ServerSpec
    from ds4mlx.cli.ui.display import progress_bars
    from ds4mlx.server.server import Server, listen, local_url

    options = chosen.load_options | {"cache_dir": chosen.cache_dir}
    with listen(settings) as listener, _Record(is_required=idle_minutes is not None) as record:
        record.update(
            url=local_url(listener),
            api_key=settings.api_key,
            secret=settings.secret,
            model=chosen.model.name,
            folder=str(chosen.model.folder.resolve()),
            **ServerSpec(chosen.ref, options, settings.defaults, idle_minutes).plain(),
        )
        with progress_bars() as bars:
            engine = chosen.load(partial(record.report_progress, bars), **options)
        with engine:
            chosen.remember()
            server = Server(engine, listener, replace(settings, in_use=record.in_use))
            _stop_on_signals(server)
            status = engine.status
            fingerprint = engine.checkpoint.fingerprint
            record.update(fingerprint=fingerprint, context=status.context, max_sequences=status.max_sequences)
            if idle_minutes is not None:
                threading.Thread(target=_exit_when_idle, args=(60 * idle_minutes,), name="idle", daemon=True).start()
            logging.getLogger("ds4mlx.server").setLevel(logging.INFO)
            print(_serving(engine.name, server.url, status.context), file=sys.stderr)
            server.run()


def _serving(name: str, url: str, context: int) -> str:
    return printable(f"Serving {name} at {url} with a context of {context:,} tokens.")


class _Record(processes.Registration):
    """A server's record in the registry. Unless `is_required`, the server also runs if that cannot be written."""

    def __init__(self, *, is_required: bool) -> None:
        super().__init__()
        self._is_required = is_required
        self._has_warned = False
        self._reported_at = 0.0

    def update(self, **fields: Any) -> None:
        try:
            super().update(**fields)
        except OSError as error:
            if self._is_required:
                raise
            if not self._has_warned:
                self._has_warned = True
                folder = processes.registry_folder()
                log.warning("Other commands will not find this server: %s: %s.", folder, error.strerror)

    def report_progress(self, show: ProgressCallback, stage: str, done: int, total: int) -> None:
        show(stage, done, total)
        if done == total or time.monotonic() - self._reported_at > _PROGRESS_SECONDS:
            self._reported_at = time.monotonic()
            self.update(progress=(stage, done, total))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with ExitStack() as held:
            with suppress(OSError):  # there is no record, or the server is about to exit
                held.enter_context(processes.in_use(self.lease))
            yield


def _stop_on_signals(server: Server) -> None:
    def stop(number: int, frame: object) -> None:
        server.stop()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait for the replies

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under `nohup`
            signal.signal(number, stop)


def _exit_when_idle(seconds: float) -> None:
    while True:
        time.sleep(_IDLE_POLL_SECONDS)
        server = processes.server_with(os.getpid())
        if server is None:  # its record has been deleted, so nobody could find or stop it
            os.kill(os.getpid(), signal.SIGTERM)
            return
        idle = processes.idle_seconds(server.lease)
        if idle is not None and idle >= max(seconds, _IDLE_POLL_SECONDS) and processes.stop_if_idle(server):
            return


def _detach(arguments: Sequence[str], name: str) -> None:
    from ds4mlx.background import StartingServer, log_path
    from ds4mlx.cli.opening import showing_load

    server = StartingServer(arguments).wait(partial(showing_load, name))
    print(_serving(server.model, server.url, server.context), f"The log is {log_path()}.")


def _start_at_login(arguments: Sequence[str]) -> None:
    """Write a launchd agent that runs `ds4mlx serve` with these arguments."""
    from ds4mlx.background import SERVE, log_path

    if sys.platform != "darwin":
        raise InputError("--at-login needs macOS. Here, have the system's service manager run `ds4mlx serve`.")
    job = {
        "Label": _LOGIN_LABEL,
        "ProgramArguments": [*SERVE, *arguments, "--detached"],
        "WorkingDirectory": str(Path.cwd()) if _names_relative_path(arguments) else "/",
        "EnvironmentVariables": {name: os.environ[name] for name in _LOGIN_VARIABLES if name in os.environ},
        "RunAtLoad": True,
        "ProcessType": "Interactive",  # or launchd throttles its disk reads
        "ExitTimeOut": processes.STOP_SECONDS,
        "StandardErrorPath": str(private_file(log_path())),
    }
    _login_file().parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(_login_file(), mode=0o600) as file:
        plistlib.dump(job, file)
    print("This server starts at your next login. `ds4mlx serve --no-at-login` undoes that.")


def _names_relative_path(arguments: Sequence[str]) -> bool:
    """Whether the arguments depend on the current folder. If not, the job must not fail once that folder is gone."""
    values = (Path(argument.rpartition("=")[2]) for argument in arguments)
    return any(not value.is_absolute() and os.path.lexists(value) for value in values)


def _login_file() -> Path:
    return Path.home() / "Library" / "LaunchAgents" / f"{_LOGIN_LABEL}.plist"

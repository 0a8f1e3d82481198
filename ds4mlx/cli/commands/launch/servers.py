"""The server for a launched agent: the running one, or a new one that exits with its last agent."""

import argparse
import fcntl
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ds4mlx import hub
from ds4mlx.cli.downloads import obtain, say
from ds4mlx.cli.options import DEMO, RELEASE, generate_options, load_options, model_ref, named_model
from ds4mlx.cli.ui.display import console
from ds4mlx.errors import Error, InputError
from ds4mlx.preferences import private_file, recall
from ds4mlx.records import locked
from ds4mlx.server.discovery import ServerRecord, running_servers, servers_folder, using

_POLL_SECONDS = 0.1


@contextmanager
def server_for(args: argparse.Namespace) -> Iterator[ServerRecord]:
    """A server whose model has loaded, and which lives at least until the block ends."""
    with ExitStack() as stack:
        with locked(servers_folder() / "launching", fcntl.LOCK_EX):  # or two at once would each load the model
            server = _find(args, stack) or _start(args, stack)
        yield server


def _find(args: argparse.Namespace, stack: ExitStack) -> ServerRecord | None:
    for server in running_servers():
        stack.enter_context(using(server.lease))
    if any(server.is_loading for server in running_servers()):
        with console(stderr=True).status("Waiting for the server to load its model"):
            while any(server.is_loading for server in running_servers()):
                time.sleep(_POLL_SECONDS)
    if not (servers := running_servers()):
        return None
    model = named_model(args)
    found = hub.find(model_ref(args))
    folder = found and found.folder.resolve()
    wanted = [server for server in servers if model is None or Path(server.folder) == folder]
    if not wanted:
        raise InputError(
            f"The server at {servers[0].url} has {servers[0].name} in memory, not {model}. "
            "Leave the model's name out to use it, or end it with `ds4mlx stop`."
        )
    say(f"Using {wanted[0].name} at {wanted[0].url}.")
    if unused := [name.replace("_", "-") for name in load_options(args) | generate_options(args)]:
        say(f"That server is running already, so these options have no effect: {', '.join(unused)}.")
    return wanted[0]


def _start(args: argparse.Namespace, stack: ExitStack) -> ServerRecord:
    flags = args.words[1:]  # `serve` takes all of them but the agent's name
    flags.remove(args.agent)
    if not (model := named_model(args)):
        model, args.revision = _default_model(args.revision)
        flags += ["--model", model, *(["--revision", args.revision] if args.revision else [])]
    obtain(model_ref(args, model), yes=args.yes, memory=args.memory)
    lease = servers_folder() / "launched.lease"
    stack.enter_context(using(str(lease)))
    log = private_file(servers_folder() / "launched.log")
    command = [sys.executable, "-P", "-m", "ds4mlx", "serve", "--port", "0", "--lease", str(lease), *flags]
    with log.open("w") as output:  # in a session of its own, since it may outlive this terminal
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    server = _wait_until_loaded(process, log)
    say(f"Serving {server.name} with a context of {server.context:,} tokens. The log is {log}.")
    return server


def _default_model(revision: str | None) -> tuple[str, str | None]:
    """The model and revision of the last chat, unless that was with the demo, which no agent could use."""
    last = recall("model")
    if isinstance(last, dict) and last.get("source", DEMO) != DEMO:
        return last["source"], revision or last.get("revision")
    return RELEASE, revision


def _wait_until_loaded(process: subprocess.Popen[bytes], log: Path) -> ServerRecord:
    with console(stderr=True).status("Loading the model"):
        while process.poll() is None:
            for server in running_servers():
                if server.pid == process.pid and not server.is_loading:
                    return server
            time.sleep(_POLL_SECONDS)
    output = log.read_text(errors="replace").strip()
    raise Error(output.rpartition("ds4mlx: error: ")[2] or f"The server ended with status {process.returncode}.")

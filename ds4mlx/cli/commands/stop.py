"""`ds4mlx stop`: end this user's servers, and so free their memory."""

import argparse
import os
import signal
import time
from contextlib import suppress
from urllib.parse import urlsplit

from ds4mlx.cli.ui.wording import printable
from ds4mlx.errors import Error
from ds4mlx.server.discovery import ServerRecord, running_servers

PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Replies under way are ended, and their prompts stay in the cache on disk."
    parser.add_argument("--port", type=int, metavar="N", help="stop only the server on this port; default: all")


def run(args: argparse.Namespace) -> None:
    servers = [server for server in running_servers() if args.port in (None, urlsplit(server.url).port)]
    if not servers:
        print(f"No server of yours is running{'' if args.port is None else f' on port {args.port}'}.")
    for server in servers:
        with suppress(ProcessLookupError):
            os.kill(server.pid, signal.SIGTERM)
            os.kill(server.pid, signal.SIGCONT)  # Ctrl-Z may have suspended it
    for server in servers:
        _wait_for_exit(server)
        print(printable(f"Stopped {server.name or 'the server'} at {server.url}."))


def _wait_for_exit(server: ServerRecord) -> None:
    """A server withdraws its record last, so a load that follows finds the memory free."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while any(other.pid == server.pid for other in running_servers()):
        if time.monotonic() > deadline:
            raise Error(
                f"The server at {server.url} (process {server.pid}) is still closing after {PATIENCE_SECONDS} s. "
                "Run `ds4mlx stop` again to end it at once."
            )
        time.sleep(_POLL_SECONDS)

"""`ds4mlx stop`: end this user's servers, and so free their memory."""

import argparse
from urllib.parse import urlsplit

from ds4mlx import processes
from ds4mlx.cli.ui.wording import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Replies under way are ended, and their prompts stay in the cache on disk."
    parser.add_argument("--port", type=int, metavar="N", help="stop only the server on this port; default: all")


def run(args: argparse.Namespace) -> None:
    servers = [server for server in processes.running_servers() if args.port in (None, urlsplit(server.url).port)]
    if not servers:
        print(f"No server of yours is running{'' if args.port is None else f' on port {args.port}'}.")
    for server in servers:
        processes.stop(server)
        print(printable(f"Stopped {server.model} at {server.url}."))

"""`ds4mlx serve`: the OpenAI and Anthropic APIs, for agents and other clients."""

import argparse
import logging
import os
import signal
import sys
from contextlib import ExitStack
from dataclasses import replace

from ds4mlx.cli.files import read_text
from ds4mlx.cli.options import add_model_arguments, add_sampling_arguments, generate_options, path
from ds4mlx.cli.ui.wording import printable
from ds4mlx.errors import InputError
from ds4mlx.folders import cache_folder
from ds4mlx.server.discovery import DEFAULT_PORT, ServerRecord, announcement, exit_when_unused


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("serving")
    add = group.add_argument
    add_key = group.add_mutually_exclusive_group().add_argument
    add("--host", default="127.0.0.1", help="the address to listen on; any but loopback needs an API key")
    add("--port", type=int, default=DEFAULT_PORT, metavar="N", help=f"default: {DEFAULT_PORT}; 0 takes any free one")
    add_key("--api-key", metavar="KEY", help="refuse requests without this key")
    add_key("--api-key-file", type=path, metavar="FILE", help="the same, without showing it in the list of processes")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a host name that clients use for this Mac")
    add("--no-disk-cache", action="store_true", help="keep prompt prefixes in memory only")
    add("--stream-tool-calls", action="store_true", help="send a call's arguments as they are written, unchecked")
    add("--lease", help=argparse.SUPPRESS)  # `launch` passes it
    add_model_arguments(parser)
    add_sampling_arguments(parser)
    parser.epilog = "The generating flags are defaults: a request's own values come first."


def run(args: argparse.Namespace) -> None:
    from ds4mlx.cli.opening import open_engine
    from ds4mlx.server.server import Server, Settings, listen, local_url

    if args.no_disk_cache and args.cache_dir:
        raise InputError("--no-disk-cache and --cache-dir contradict each other. Give one.")
    key = read_text(args.api_key_file).strip() if args.api_key_file else args.api_key
    settings = Settings(
        args.host, args.port, key, args.allow_host, generate_options(args), stream_tool_calls=args.stream_tool_calls
    )
    cache_dir = None if args.no_disk_cache else cache_folder() / "prefixes"
    with ExitStack() as stack:
        listener = stack.enter_context(listen(settings))
        publish = stack.enter_context(announcement())
        publish(record := ServerRecord(os.getpid(), local_url(listener), key, args.lease))
        if args.lease:
            exit_when_unused(args.lease)
        engine = stack.enter_context(open_engine(args, cache_dir=cache_dir))
        server = Server(engine, listener, settings)
        folder = str(engine.checkpoint.folder.resolve())
        record = replace(record, secret=server.secret)
        publish(replace(record, name=engine.name, folder=folder, context=engine.context, memory=engine.plan.total))

        def stop(number: int, frame: object) -> None:
            server.stop()
            signal.signal(number, signal.SIG_DFL)  # a second one does not wait for a prefill chunk to end

        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, stop)
        logging.getLogger("ds4mlx.server").setLevel(logging.INFO)
        name = printable(engine.name)
        print(f"Serving {name} at {server.url} with a context of {engine.context:,} tokens.", file=sys.stderr)
        server.run()

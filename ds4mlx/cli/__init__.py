"""The `ds4mlx` command.

Each command is a module with `add_arguments(parser)` and `run(args) -> int | None`. Only the chosen one is imported,
and it imports anything slow inside `run`, so that help appears at once.
"""

import argparse
import difflib
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from itertools import pairwise
from typing import Any

from ds4mlx import Error, __version__
from ds4mlx.cli.ui.wording import printable

COMMANDS = {
    "chat": "talk to a model in the terminal",
    "generate": "write one reply to standard output",
    "chats": "list, search, export or delete saved chats",
    "serve": "answer OpenAI and Anthropic API requests",
    "launch": "run Claude Code, Codex or OpenCode on a model",
    "ps": "show the models that are in memory",
    "stop": "end a running server, and free its memory",
    "plan": "show how a model would fit this machine, before downloading it",
    "pull": "download a model, or finish or update a download",
    "list": "show the models on this machine",
    "rm": "delete a model",
    "convert": "make a smaller copy of a model",
    "eval": "measure a model's quality",
    "bench": "measure this machine's speed",
    "doctor": "check the installation, the kernels or a model",
    "completion": "print a script for tab completion in your shell",
}
OTHER_TOOLS_COMMANDS = {"run": "chat", "ls": "list", "download": "pull", "delete": "rm", "quantize": "convert"}
SHARED_BY_RANKS = ("chat", "generate", "serve", "bench")

_EFFORT = re.compile(r"low|high|max|\d+")

EXAMPLES = """\
first steps:
  ds4mlx chat         the bundled toy model; nothing to download
  ds4mlx plan v4.1    will the real one fit?
  ds4mlx chat v4.1    download it and talk to it

`ds4mlx COMMAND --help` lists a command's options."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = build_parser(argv[:1])
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        guess = _guess(OTHER_TOOLS_COMMANDS.get(argv[0], argv[0]), COMMANDS)
        parser.error(printable(f"there is no command {argv[0]!r}.{guess} `ds4mlx --help` lists them."))
    end = argv.index("--") if "--" in argv and argv[0] == "launch" else len(argv)  # the rest is the agent's
    args = parser.parse_args(argv[:end], argparse.Namespace(words=list(argv[:end]), passed_on=list(argv[end + 1 :])))
    if args.command is None:
        parser.print_help()
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may lack some of a reply's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    notices = _Notices()
    logging.getLogger("ds4mlx").addHandler(notices)
    try:
        with _exiting_on_signals(), _translating_gpu_errors():
            status = _run(args)
        sys.stdout.flush()
        return status or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes standard output once more as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Error, OSError) as error:
        message = "\n".join([str(error), *getattr(error, "__notes__", ())])
        print(f"ds4mlx: error: {printable(message)}", file=sys.stderr)
        return 1
    finally:
        logging.getLogger("ds4mlx").removeHandler(notices)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turn a closed terminal or a `kill` into SystemExit, so that a chat is saved and the model's memory is unwired."""

    def leave(number: int, frame: object) -> None:
        for each in caught:  # a closing terminal sends more than one, which must not cut the clean-up short
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    # A signal that the caller ignores, as `nohup` does, stays ignored.
    caught = [number for number in (signal.SIGHUP, signal.SIGTERM) if signal.getsignal(number) == signal.SIG_DFL]
    for number in caught:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _translating_gpu_errors() -> Iterator[None]:
    """Give a Metal failure its remedy. The import waits for a failure, since most commands do without MLX."""
    try:
        yield
    except RuntimeError:
        from ds4mlx.metal.errors import translate_gpu_errors

        with translate_gpu_errors():
            raise


def _run(args: argparse.Namespace) -> int | None:
    if "MLX_RANK" not in os.environ or args.command not in SHARED_BY_RANKS:  # mlx.launch sets it
        return args.run(args)
    from ds4mlx.engine.distributed.launch import DistributedRun

    args.launch = launch = DistributedRun()
    if launch.rank:
        launch.follow()
        return None
    with launch.leading():
        return args.run(args)


def build_parser(in_full: Collection[str]) -> argparse.ArgumentParser:
    """The parser. Only the commands in `in_full` are imported and get their arguments."""
    parser = argparse.ArgumentParser(
        prog="ds4mlx",
        description="DeepSeek-V4.1-Flash on Apple Silicon.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"ds4mlx {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands", parser_class=_CommandParser)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in in_full:
            module = import_module(f"ds4mlx.cli.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run, launch=None)
    return parser


class _CommandParser(argparse.ArgumentParser):
    """A command's parser, which reads `--think low` as `--effort low` and suggests a flag for a misspelt one."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        args = list(args)
        for place, (flag, value) in enumerate(pairwise(args)):
            if flag == "--think" and _EFFORT.fullmatch(value):  # as a switch, it would leave the value to be the model
                args[place] = "--effort"
        namespace, unknown = super().parse_known_args(args, namespace)
        if unknown:
            flag = unknown[0].partition("=")[0]
            guess = _guess(flag, self._option_string_actions) if flag.startswith("-") else " Put text in quotes."
            if self.prog.endswith(" launch"):
                guess = " The agent's own arguments go after --."
            self.exit(2, printable(f"{self.prog}: error: unrecognized arguments: {' '.join(unknown)}.{guess}\n"))
        return namespace, unknown


def _guess(word: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(word.lower(), known, 1, 0.75))


class _Notices(logging.Handler):
    """Looks up `sys.stderr` each time, because a live display replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"ds4mlx: {printable(self.format(record))}", file=sys.stderr)

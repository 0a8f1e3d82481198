"""From the command line to the end of a chat: choose the model and the front, greet, and take turns."""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.text import Text

from ds4mlx.cli.commands.chat import library
from ds4mlx.cli.commands.chat.chat import Chat
from ds4mlx.cli.commands.chat.commands import COMMANDS, obey
from ds4mlx.cli.commands.chat.front import Front, Pipe
from ds4mlx.cli.commands.chat.terminal import Terminal
from ds4mlx.cli.opening import shared_engine
from ds4mlx.cli.options import DEMO, RELEASE, checked, generate_options, load_options, named_model, path
from ds4mlx.cli.remote import RemoteEngine
from ds4mlx.cli.ui.display import console, note
from ds4mlx.cli.ui.wording import counted, printable
from ds4mlx.errors import Error, InputError, RankError, ResourceError
from ds4mlx.folders import cache_folder
from ds4mlx.preferences import recall, remember

if TYPE_CHECKING:
    from ds4mlx import Engine

KEPT_LOAD_OPTIONS = ("context", "memory", "dtype", "kernels", "exact")
"""Saved with a chat, and used again by `--resume`: without them it may not fit, or its state may be of no use."""


def start(args: argparse.Namespace) -> int:
    if args.no_save and args.cache_dir:
        raise InputError("--no-save keeps nothing, and --cache-dir keeps prompts. Give one of them.")
    args.local = args.local or args.no_save  # a server keeps prompts on disk
    options = checked(generate_options(args))
    prefixes = None if args.no_save else args.cache_dir or cache_folder() / "prefixes"
    resumed = library.latest() if args.resume else None
    with ExitStack() as held:
        engine, model = _open(args, resumed, prefixes, held)
        front = held.enter_context(_front(args))
        if not args.no_save:
            remember("model", {"source": model["source"], "revision": model["revision"]})
        chat = Chat(engine, front, model, options, prefixes=prefixes, reasoning=not args.hide_reasoning)
        held.callback(chat.close)
        front.say(_greeting(engine))
        if resumed:
            chat.resume(resumed)
        elif args.resume:
            front.say("There is no saved chat yet, so this is a new one.")
        if args.system is not None:
            chat.set_system(args.system)
        return _converse(chat, front)


def _open(
    args: argparse.Namespace, resumed: library.SavedChat | None, prefixes: Path | None, held: ExitStack
) -> tuple[Engine | RemoteEngine, dict[str, Any]]:
    """The engine, and what to remember in order to open it again from any folder."""
    last = _as_model((resumed and resumed.notes.get("model")) or recall("model"))
    is_recalled = not named_model(args) and last["source"] != DEMO
    if is_recalled:
        args.model = last["source"]
        args.revision = args.revision or last["revision"]
        note(f"Opening {args.model}, as last time.")
    source = named_model(args) or DEMO
    if source != DEMO and path(source).exists():
        source = str(path(source).absolute())
    earlier = last["loading"] if source == last["source"] else {}
    loading = {name: value for name, value in (earlier | load_options(args)).items() if name in KEPT_LOAD_OPTIONS}
    defaults = {"cache_dir": prefixes, "remember_experts": not args.no_save, **loading}
    try:
        engine = held.enter_context(shared_engine(args, **defaults))
    except Error as error:
        if not is_recalled or isinstance(error, ResourceError | InputError):
            raise
        raise type(error)(
            f"{error}\nThe model that you used last, {args.model}, cannot be opened. If it has moved or its disk is "
            f"unplugged, connect the disk or name the model again. `ds4mlx chat {DEMO}` starts the demo."
        ) from error
    return engine, {"source": source, "revision": args.revision, "loading": loading}


def _as_model(saved: Any) -> dict[str, Any]:
    """A model as `_open` describes one, from what a file says. Someone who edits that may write just a name."""
    fields = saved if isinstance(saved, dict) else {"source": saved}
    defaults: dict[str, Any] = {"source": DEMO, "revision": None, "loading": {}}
    kinds = {"source": str, "revision": str, "loading": dict}
    return defaults | {
        name: fields[name] for name in kinds if isinstance(fields.get(name), kinds[name]) and fields[name]
    }


def _front(args: argparse.Namespace) -> Front:
    screen = console()
    if sys.stdin.isatty() and sys.stdout.isatty() and screen.is_interactive:
        return Terminal(screen, COMMANDS, saving=not args.no_save)
    return Pipe(relayed=bool(args.launch))


def _greeting(engine: Engine | RemoteEngine) -> Text:
    facts = f" · {printable(engine.name)} · context of {counted(engine.context, 'token')}"
    greeting = Text.assemble(("ds4mlx", "bold cyan"), (facts, "dim"))
    if engine.is_demo:
        greeting.append("\n\nThis is the demo: a toy that can only answer a few questions about ds4mlx.\n")
        greeting.append("Try ").append("How do I get started?", "bold").append(" For the real model, run:\n\n")
        greeting.append(f"  ds4mlx chat {RELEASE}", "cyan")
    return greeting


def _converse(chat: Chat, front: Front) -> int:
    """A failure ends a turn and not the chat. A script learns of it from the exit status."""
    failed = False
    while True:
        try:
            if not _take_line(chat, front):
                break
        except RankError:
            raise
        except Error as error:
            failed = True
            front.say(str(error), style="red")
            for advice in getattr(error, "__notes__", ()):
                front.say(advice)
    if front.interactive and chat.file.path.exists() and not chat.file.failing:
        front.say("Saved. To continue: ds4mlx chat --resume")
    return int(failed and not front.interactive)


def _take_line(chat: Chat, front: Front) -> bool:
    """Read a line and obey it. Returns whether the chat goes on."""
    try:
        line = front.read(chat.summary())
        try:
            obey(chat, line)
        except KeyboardInterrupt:
            if not front.interactive:
                raise
            unanswered = " /retry carries on, and a new message replaces that one." if chat.turn else ""
            front.say(f"Stopped.{unanswered}")
    except EOFError:
        chat.leave()
        return False
    return True

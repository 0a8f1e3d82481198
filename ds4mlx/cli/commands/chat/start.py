"""From the command line to the end of a chat: choose the model and the front, greet, and take turns."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING, Any

from rich.text import Text

from ds4mlx.cli.commands.chat import library
from ds4mlx.cli.commands.chat.chat import Chat
from ds4mlx.cli.commands.chat.commands import COMMANDS, obey
from ds4mlx.cli.commands.chat.front import Front, Pipe
from ds4mlx.cli.commands.chat.terminal import Terminal
from ds4mlx.cli.opening import open_engine
from ds4mlx.cli.options import DEMO, RELEASE, checked, generate_options, named_model, path
from ds4mlx.cli.ui.display import console
from ds4mlx.cli.ui.wording import counted, printable
from ds4mlx.errors import Error, InputError, RankError
from ds4mlx.folders import cache_folder
from ds4mlx.preferences import recall, remember

if TYPE_CHECKING:
    from ds4mlx import Engine


def start(args: argparse.Namespace) -> int:
    if args.no_save and args.cache_dir:
        raise InputError("--no-save keeps nothing, and --cache-dir keeps prompts. Give one of them.")
    options = checked(generate_options(args))
    resumed = library.latest() if args.resume else None
    engine, model = _open(args, resumed.notes.get("model") if resumed else recall("model"))
    with engine, _front(saving=not args.no_save) as front:
        if not args.no_save:
            remember("model", model)
        chat = Chat(engine, front, model, options, saving=not args.no_save, reasoning=not args.hide_reasoning)
        front.say(_greeting(engine))
        if resumed:
            chat.resume(resumed)
        elif args.resume:
            front.say("There is no saved chat yet, so this is a new one.")
        if args.system is not None:
            chat.set_system(args.system)
        return _converse(chat, front)


def _open(args: argparse.Namespace, last: dict[str, Any] | None) -> tuple[Engine, dict[str, Any]]:
    """The engine, and what to remember in order to open it again from any folder."""
    recalled = None
    if last and not named_model(args) and last["source"] != DEMO:
        recalled = args.model = last["source"]
        args.revision = args.revision or last["revision"]
        console(stderr=True).print(f"Opening {printable(recalled)}, as last time.", style="dim", soft_wrap=True)
    prefix_cache = None if args.no_save else cache_folder() / "prefixes"
    try:
        engine = open_engine(args, cache_dir=prefix_cache, remember_experts=not args.no_save)
    except Error as error:
        if not recalled:
            raise
        raise type(error)(
            f"{error}\nThe model that you used last, {recalled}, cannot be opened. If it has moved or its disk is "
            f"unplugged, connect the disk or name the model again. `ds4mlx chat {DEMO}` starts the demo."
        ) from error
    source = named_model(args) or DEMO
    if source != DEMO and path(source).exists():
        source = str(path(source).absolute())
    return engine, {"source": source, "revision": args.revision}


def _front(*, saving: bool) -> Front:
    screen = console()
    if sys.stdin.isatty() and sys.stdout.isatty() and screen.is_interactive:
        return Terminal(screen, COMMANDS, saving=saving)
    return Pipe()


def _greeting(engine: Engine) -> Text:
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
            line = front.read(chat.summary())
        except EOFError:
            break
        try:
            obey(chat, line)
        except EOFError:
            break
        except RankError:
            raise
        except Error as error:
            failed = True
            front.say(str(error), style="red")
        except KeyboardInterrupt:
            if not front.interactive:
                raise
            unanswered = " /retry carries on, and a new message replaces that one." if chat.unanswered else ""
            front.say(f"Stopped.{unanswered}")
    if front.interactive and chat.path.exists():
        front.say("Saved. To continue: ds4mlx chat --resume")
    return int(failed and not front.interactive)

"""From the command line to the end of a chat: open the model and the user interface, greet, and take turns."""

from __future__ import annotations

import argparse
import shlex
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from rich.text import Text

from ds4mlx import chats, hub
from ds4mlx.cli.commands.chat.chat import Chat
from ds4mlx.cli.commands.chat.commands import COMMANDS, handle_line
from ds4mlx.cli.commands.chat.terminal import Terminal
from ds4mlx.cli.commands.chat.ui import ChatUI, Pipe
from ds4mlx.cli.opening import choose_chat_model
from ds4mlx.cli.options import DEMO, RELEASE, command_options, given_flags, named_model
from ds4mlx.cli.ui.display import console
from ds4mlx.cli.ui.wording import printable
from ds4mlx.errors import Error, InputError, RankError
from ds4mlx.options import GenerationOptions
from ds4mlx.units import counted


def start(args: argparse.Namespace) -> int:
    if args.no_save and args.cache_dir:
        raise InputError("--no-save keeps nothing, and --cache-dir keeps prompts. Give one of them.")
    if args.no_save and args.web and args.resume is not None:
        raise InputError("With --no-save, the page opens no saved chat. Leave out --no-save or --resume.")
    if args.resume and not named_model(args) and _is_model(args.resume):  # as in `chat --resume v4.1`
        args = argparse.Namespace(**vars(args) | {"model": args.resume, "resume": ""})
    settings = command_options(args)
    resumed = None
    if args.resume is not None:
        resumed = chats.find(args.resume) if args.resume else chats.latest()
    chosen, model_note = choose_chat_model(args, resumed)
    if args.no_save:
        settings = replace(settings, local=True)  # a server keeps prompts on disk
        chosen = replace(chosen, load_options=chosen.load_options | {"cache_dir": None, "remember_experts": False})
    with chosen.engine(settings, cache_dir=chosen.cache_dir) as engine, ExitStack() as held:
        if not args.no_save:
            chosen.remember()
        if args.web:
            from ds4mlx.cli.commands.chat.web import serve_page  # the HTTP server takes a moment to import

            chosen.announce(quiet=True)
            serve_page(args, engine, model_note, chosen.cache_dir, resumed)
            return 0
        ui = held.enter_context(_user_interface(args))
        flags = given_flags(args, GenerationOptions)
        chat = Chat(engine, ui, model_note, flags, cache_dir=chosen.cache_dir, reasoning=not settings.hide_reasoning)
        with closing(chat):
            ui.say(_greeting(chosen.model, engine.status.context))
            if resumed:
                chat.resume(resumed)
            elif args.resume is not None:
                ui.say("There is no saved chat yet, so this is a new one.")
            system = args.system if resumed else settings.system  # a saved chat keeps its own, unless a flag says
            if system is not None:
                chat.set_system(system)
            return _converse(chat)


def _is_model(word: str) -> bool:
    is_chat = word.isdecimal() or any(path.stem == word for path in chats.paths())
    return not is_chat and (word in (DEMO, RELEASE, "v4") or "/" in word or Path(word, "config.json").exists())


def _user_interface(args: argparse.Namespace) -> ChatUI:
    screen = console()
    if sys.stdin.isatty() and sys.stdout.isatty() and screen.is_interactive:
        return Terminal(screen, COMMANDS, saving=not args.no_save)
    return Pipe(relayed=bool(args.launch))


def _greeting(model: hub.Model, context: int) -> Text:
    facts = f" · {printable(model.name)} · context of {counted(context, 'token')}"
    greeting = Text.assemble(("ds4mlx", "bold cyan"), (facts, "dim"))
    if model.is_demo:
        greeting.append("\n\nThis is the demo: a toy that can only answer a few questions about ds4mlx.\n")
        greeting.append("Try ").append("How do I get started?", "bold").append(" For the real model, run:\n\n")
        greeting.append(f"  ds4mlx chat {RELEASE}", "cyan")
    return greeting


def _converse(chat: Chat) -> int:
    """Take lines until the user leaves. A failure ends only a turn, and a script learns of it from the exit status."""
    ui = chat.ui
    failed = False
    while True:
        try:
            if not _take_line(chat):
                break
        except RankError:
            raise
        except Error as error:
            failed = True
            ui.say(str(error), style="red")
            for advice in getattr(error, "__notes__", ()):
                ui.say(advice)
    if ui.interactive and chat.file.path.exists() and not chat.file.failing:
        ui.say(f"Saved. To continue: ds4mlx chat --resume {shlex.quote(chat.file.path.stem)}")
    return int(failed and not ui.interactive)


def _take_line(chat: Chat) -> bool:
    """Read a line and handle it. Returns whether the chat goes on."""
    try:
        line = chat.ui.read(chat.summary())
        try:
            handle_line(chat, line)
        except KeyboardInterrupt:
            if not chat.ui.interactive:
                raise
            unanswered = " /retry carries on, and a new message replaces that one." if chat.turn else ""
            chat.ui.say(f"Stopped.{unanswered}")
    except EOFError:
        chat.leave()
        return False
    return True

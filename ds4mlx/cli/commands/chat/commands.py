"""The slash commands."""

import difflib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rich.text import Text

from ds4mlx import chats
from ds4mlx.attachments import read_attachment, read_clipboard
from ds4mlx.chats import Message
from ds4mlx.cli.commands.chat.chat import Chat
from ds4mlx.cli.commands.chat.markdown import code_blocks
from ds4mlx.cli.commands.chat.ui import unquoted
from ds4mlx.cli.commands.chats import chats_table
from ds4mlx.cli.files import take_dragged, typed_path, typed_paths
from ds4mlx.cli.options import shown
from ds4mlx.cli.ui.display import table
from ds4mlx.cli.ui.status import details
from ds4mlx.errors import Error, InputError
from ds4mlx.options import GenerationOptions
from ds4mlx.settings import flags_of
from ds4mlx.units import counted

SETTINGS = {name.replace("_", "-"): declared for name, declared in flags_of(GenerationOptions).items()}
COMMAND_LINE = re.compile(r"(/[A-Za-z?]+)(?:\s+(.*))?", re.DOTALL)  # so /Users/me and // comments are messages
ALIASES = {"/exit": "/quit", "/q": "/quit", "/bye": "/quit", "/clear": "/new", "/?": "/help", "/chats": "/sessions"}
KEYS = (
    ("Option-Enter", "a new line; so are Shift-Enter, and \\ then Enter"),
    ('"""', "begin and end a message of several lines"),
    ("Up, Ctrl-R", "earlier messages, and a search of them"),
    ("Ctrl-X Ctrl-E", "write the message in $EDITOR"),
    ("Ctrl-V", "attach the image or file on the clipboard"),
    ("Tab", "complete; during a reply, end the thinking and answer now"),
    ("Esc, Ctrl-C", "stop a reply; Ctrl-C also clears the line"),
)
THINK_WORDS = ("on", "off", "low", "high", "max", "show", "hide")
LISTED_CHATS = 20
LONG_CHAT_TOKENS = 2000  # from which reading a chat again takes long enough to mention


@dataclass(frozen=True)
class Command:
    """A slash command of the chat."""

    run: Callable[[Chat, str], None]
    usage: str
    summary: str
    words: Callable[[], Iterable[str]] = tuple  # for completing its argument


def handle_line(chat: Chat, line: str) -> None:
    """Run a command, or send a message."""
    match = COMMAND_LINE.fullmatch(line.rstrip())
    if not match:
        _send(chat, line)
        return
    name = match[1].lower()
    argument = unquoted(match[2] or "")
    command = COMMANDS.get(ALIASES.get(name, name))
    if command is None:
        guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, COMMANDS, 1, 0.7))
        raise InputError(f"There is no command {name}.{guess} /help lists them. To send this, start with a space.")
    if argument and not command.usage:
        raise InputError(f"{name} takes nothing after it.")
    opening = _opening(chat)
    command.run(chat, argument)
    if name in ("/system", "/think", "/set") and _opening(chat) != opening:
        with suppress(Error):  # the command has worked, even if a server has gone
            _mention_prefill(chat)


def _send(chat: Chat, line: str) -> None:
    """Send a message with the files that were dragged into it. Paths in piped or quoted text stay text."""
    text = unquoted(line)
    if chat.ui.interactive and text == line:
        text, attachments, notices = take_dragged(text)
        for notice in notices:
            chat.ui.say(notice)
        if attachments:
            chat.attach(attachments, is_sent_now=bool(text))
    if text.strip():
        chat.send(text.strip("\n"))


def _opening(chat: Chat) -> tuple[str | None, str]:
    """What the prompt begins with, and so what all cached state depends on."""
    return chat.system, shown(chat.options.get("think", True))


def _mention_prefill(chat: Chat) -> None:
    if chat.last_prompt() and (tokens := chat.engine.count_tokens(chat.messages or " ")) >= LONG_CHAT_TOKENS:
        chat.ui.say(
            f"That changes the start of the prompt, so the next reply first reads all {tokens:,} tokens again. "
            "Changing it back avoids that.",
            style="yellow",
        )


def _help(chat: Chat, _: str) -> None:
    rows = [(Text.assemble((name, "cyan"), f" {each.usage}"), each.summary) for name, each in COMMANDS.items()]
    chat.ui.say(table(("", ""), [*rows, ("", ""), *KEYS]))


def _new(chat: Chat, _: str) -> None:
    left = chat.file
    chat.new()
    kept = chat.saving and left.path.exists()
    chat.ui.say("A new chat." + (" /resume returns to the last one." if kept else ""))


def _last_prompt(chat: Chat, verb: str) -> list[Message]:
    if prompt := chat.last_prompt():
        return prompt
    raise InputError(f"There is nothing to {verb} yet. Send a message first.")


def _retry(chat: Chat, _: str) -> None:
    chat.answer(_last_prompt(chat, "retry"))


def _undo(chat: Chat, _: str) -> None:
    if chat.attachments:
        chat.ui.say(f"Took back {chat.attachments.pop().name}.")
        return
    _last_prompt(chat, "undo")
    chat.undo()


def _edit(chat: Chat, text: str) -> None:
    *earlier, last = _last_prompt(chat, "edit")
    words = chats.typed_words(last)
    text = text or chat.ui.edit(words)
    if not text.strip():
        chat.ui.say("Nothing was changed.")
        return
    chat.forget(last, successor=text)
    chat.answer([*earlier, last | {"content": _with_words(last["content"], words, text)}])


def _with_words(content: Any, old: str, new: str) -> Any:
    """A message's content with other words at its end. Its files and images stay."""
    if isinstance(content, str):
        return content.removesuffix(old) + new
    if "text" not in content[-1]:
        return [*content, {"type": "text", "text": new}]
    return [*content[:-1], {"type": "text", "text": content[-1]["text"].removesuffix(old) + new}]


def _attach(chat: Chat, text: str) -> None:
    if not text:
        raise InputError("Name a file, as in /read notes.md, or drag one into this window. /paste takes the clipboard.")
    chat.attach([read_attachment(path) for path in typed_paths(text)])


def _paste(chat: Chat, _: str) -> None:
    chat.attach([read_clipboard()])


def _image(chat: Chat, text: str) -> None:
    if text:
        _attach(chat, text)
    else:
        _paste(chat, text)


def _copy(chat: Chat, which: str) -> None:
    answers = [message["content"] for message in chat.messages if message["role"] == "assistant" and message["content"]]
    if not answers:
        raise InputError("There is no answer to copy yet.")
    text = answers[-1]
    if which:
        blocks = code_blocks(text)
        numbered = {str(number): block for number, block in enumerate(blocks, 1)}
        key = str(len(blocks)) if which.lower() == "code" else which
        if key not in numbered:
            raise InputError(f"The last answer has {counted(len(blocks), 'code block')}. /copy alone takes all of it.")
        text = numbered[key]
    chat.ui.copy(text)
    chat.ui.say(f"Copied {counted(len(text.splitlines()), 'line')}.")


def _system(chat: Chat, text: str) -> None:
    if text:
        chat.set_system("" if text.lower() == "off" else text)
    chat.ui.say(f"System prompt: {chat.system}" if chat.system else "There is no system prompt.")


def _think(chat: Chat, word: str) -> None:
    if word.lower() in ("show", "hide"):
        chat.shows_reasoning = word.lower() == "show"
    elif word:
        _change(chat, "think", word)
    if word:
        chat.save()
    think = chat.options.get("think", True)
    state = f"Thinking is {shown(think)}" if isinstance(think, bool) else f"Thinking is on, at effort {think}"
    chat.ui.say(f"{state}, and {'shown' if chat.shows_reasoning else 'hidden'}." if think else f"{state}.")


def _set(chat: Chat, text: str) -> None:
    if not text:
        rows = [
            (name, shown(chat.options[each.name]) if each.name in chat.options else Text("default", "dim"))
            for name, each in SETTINGS.items()
        ]
        chat.ui.say(table(("", ""), rows))
        return
    name, *value = re.split(r"\s*=\s*|\s+", text, maxsplit=1)
    if not any(value):
        raise InputError(f"Give {name} a value, as in /set temperature 0.7, or /set {name} default.")
    _change(chat, name, value[0])
    chat.save()
    chat.ui.say(f"{name} is now {value[0]}.")


def _change(chat: Chat, name: str, value: str) -> None:
    """Set a generation option from its flag's name and value, or put it back with "default"."""
    aliases = {alias: each for each in SETTINGS.values() for alias in each.aliases} | {"effort": SETTINGS["think"]}
    declared = (SETTINGS | aliases).get(name.lower().lstrip("-").replace("_", "-"))
    if declared is None:
        raise InputError(f"There is no setting called {name}. The settings are {', '.join(SETTINGS)}.")
    others = {other: kept for other, kept in chat.own_options.items() if other != declared.name}
    chat.own_options = others if value.lower() == "default" else others | {declared.name: declared.parse(value)}


def _save(chat: Chat, name: str) -> None:
    if not chat.saving:
        raise InputError("This chat was started with --no-save. /export can still write it to a file.")
    if name in ("", chat.file.path.stem):
        _last_prompt(chat, "save")
        chat.save()
    else:
        chat.save_as(name)
    if not chat.file.failing:
        chat.ui.say(f"Saved as {chat.file.path.stem}, and again after each turn.")


def _sessions(chat: Chat, text: str) -> None:
    found = list(islice(chats.search(text), LISTED_CHATS))
    if not found:
        chat.ui.say("No saved chat matches that." if text else "There are no saved chats yet.")
        return
    chat.ui.say(chats_table(found, is_search=bool(text), current=chat.file.path.stem))
    more = " These are the newest; /sessions WORD finds others." if len(found) == LISTED_CHATS else ""
    chat.ui.say(f"/resume takes a number or a name.{more}")


def _resume(chat: Chat, key: str) -> None:
    saved = chats.find(key) if key else chats.latest(but=chat.file.path)
    if saved is None:
        raise InputError("There is no other saved chat. Each chat is saved from its first message on.")
    chat.resume(saved)


def _export(chat: Chat, text: str) -> None:
    _last_prompt(chat, "export")
    path = chats.export(chat.file.path.stem, chat.transcript, typed_path(text) if text else Path())
    chat.ui.say(f"Wrote {path}.")


def _stats(chat: Chat, _: str) -> None:
    if chat.stats is None:
        raise InputError("There is no reply to report on yet. Send a message first.")
    chat.ui.say(table(("", ""), details(chat.stats, chat.engine.status.context)))


def _quit(chat: Chat, _: str) -> None:
    raise EOFError


COMMANDS = {
    "/help": Command(_help, "", "list the commands and keys"),
    "/new": Command(_new, "", "start a new chat"),
    "/retry": Command(_retry, "", "answer the last message again"),
    "/undo": Command(_undo, "", "take back the last turn, or a file"),
    "/edit": Command(_edit, "[TEXT]", "change the last message and send it again"),
    "/system": Command(_system, "[TEXT|off]", "show or set the system prompt"),
    "/think": Command(_think, "[MODE]", "on, off, low, high, max, 1 to 100, show or hide", lambda: THINK_WORDS),
    "/set": Command(_set, "[NAME VALUE]", "show or change settings, such as temperature", lambda: SETTINGS),
    "/read": Command(_attach, "FILE...", "add text files, PDFs, folders or *.py to the next message"),
    "/image": Command(_image, "[FILE...]", "add images to the next message, or drag them in"),
    "/paste": Command(_paste, "", "add the image or file on the clipboard"),
    "/copy": Command(_copy, "[code|N]", "copy the last answer, its last code block, or block N", lambda: ["code"]),
    "/save": Command(_save, "[NAME]", "name this chat; every turn is saved anyway"),
    "/sessions": Command(_sessions, "[TEXT]", "list the saved chats, or search them"),
    "/resume": Command(
        _resume, "[NUMBER|NAME]", "continue a saved chat", lambda: (path.stem for path in chats.paths())
    ),
    "/export": Command(_export, "[FILE]", "write this chat as Markdown, or as .json"),
    "/stats": Command(_stats, "", "speed, drafts and memory of the last reply"),
    "/quit": Command(_quit, "", "leave; so does Ctrl-D"),
}

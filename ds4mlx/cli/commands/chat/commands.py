"""The slash commands."""

import difflib
import json
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rich.text import Text

from ds4mlx.cli.commands.chat import library
from ds4mlx.cli.commands.chat.chat import Chat
from ds4mlx.cli.commands.chat.images import attach_dragged, image
from ds4mlx.cli.commands.chat.quoting import unquoted
from ds4mlx.cli.commands.chat.reading import read
from ds4mlx.cli.commands.chat.transcript import Message, as_markdown, split_attachments, split_images
from ds4mlx.cli.files import typed_path
from ds4mlx.cli.options import SETTINGS, changed, shown
from ds4mlx.cli.ui.display import table
from ds4mlx.cli.ui.status import details
from ds4mlx.cli.ui.wording import duration, printable
from ds4mlx.errors import Error, InputError
from ds4mlx.text.content import user_content

COMMAND_LINE = re.compile(r"(/[A-Za-z?]+)(?:\s+(.*))?", re.DOTALL)  # so /Users/me and // comments are messages
ALIASES = {"/exit": "/quit", "/q": "/quit", "/bye": "/quit", "/clear": "/new", "/?": "/help"}
KEYS = (
    ("Option-Enter", "a new line; so are Shift-Enter, and \\ then Enter"),
    ('"""', "begin and end a message of several lines"),
    ("Up, Ctrl-R", "earlier messages, and a search of them"),
    ("Ctrl-X Ctrl-E", "write the message in $EDITOR"),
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


def obey(chat: Chat, line: str) -> None:
    """Run a command, or send a message."""
    match = COMMAND_LINE.fullmatch(line.rstrip())
    if not match:
        text = unquoted(line)
        if chat.front.interactive and text == line:
            text = attach_dragged(chat, text)
        if text.strip():
            chat.send(text.strip("\n"))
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


def _opening(chat: Chat) -> tuple[str | None, str]:
    """What the prompt begins with, and so what all cached state depends on."""
    return chat.system, shown(chat.options.get("think", True))


def _mention_prefill(chat: Chat) -> None:
    if chat.last_prompt() and (tokens := chat.engine.count_tokens(chat.messages or " ")) >= LONG_CHAT_TOKENS:
        chat.front.say(
            f"That changes the start of the prompt, so the next reply first reads all {tokens:,} tokens again. "
            "Changing it back avoids that.",
            style="yellow",
        )


def _help(chat: Chat, _: str) -> None:
    rows = [(Text.assemble((name, "cyan"), f" {each.usage}"), each.summary) for name, each in COMMANDS.items()]
    chat.front.say(table(("", ""), [*rows, ("", ""), *KEYS]))


def _new(chat: Chat, _: str) -> None:
    left = chat.file
    chat.new()
    kept = chat.saving and left.path.exists()
    chat.front.say("A new chat." + (" /resume returns to the last one." if kept else ""))


def _last_prompt(chat: Chat, verb: str) -> list[Message]:
    if prompt := chat.last_prompt():
        return prompt
    raise InputError(f"There is nothing to {verb} yet. Send a message first.")


def _retry(chat: Chat, _: str) -> None:
    chat.answer(_last_prompt(chat, "retry"))


def _undo(chat: Chat, _: str) -> None:
    if chat.attachments:
        chat.front.say(f"Took back {chat.attachments.popitem()[0].name}.")
        return
    _last_prompt(chat, "undo")
    chat.undo()


def _edit(chat: Chat, text: str) -> None:
    *earlier, last = _last_prompt(chat, "edit")
    images, content = split_images(last["content"])
    words = split_attachments(content)[1]
    text = text or chat.front.edit(words)
    if text.strip():
        chat.answer([*earlier, last | {"content": user_content(content.removesuffix(words) + text, images)}])
    else:
        chat.front.say("Nothing was changed.")


def _system(chat: Chat, text: str) -> None:
    if text:
        chat.set_system("" if text.lower() == "off" else text)
    chat.front.say(f"System prompt: {chat.system}" if chat.system else "There is no system prompt.")


def _think(chat: Chat, word: str) -> None:
    if word.lower() in ("show", "hide"):
        chat.shows_reasoning = word.lower() == "show"
    elif word:
        chat.options = changed(chat.options, "think", word)
    if word:
        chat.save()
    think = chat.options.get("think", True)
    state = f"Thinking is {shown(think)}" if isinstance(think, bool) else f"Thinking is on, at effort {think}"
    chat.front.say(f"{state}, and {'shown' if chat.shows_reasoning else 'hidden'}." if think else f"{state}.")


def _set(chat: Chat, text: str) -> None:
    if not text:
        values = (chat.options.get(name.replace("-", "_")) for name in SETTINGS)
        cells = (Text("default", "dim") if value is None else shown(value) for value in values)
        chat.front.say(table(("", ""), zip(SETTINGS, cells, strict=True)))
        return
    name, *value = re.split(r"\s*=\s*|\s+", text, maxsplit=1)
    if not any(value):
        raise InputError(f"Give {name} a value, as in /set temperature 0.7, or /set {name} default.")
    chat.options = changed(chat.options, name, value[0])
    chat.save()
    chat.front.say(f"{name} is now {value[0]}.")


def _save(chat: Chat, name: str) -> None:
    if not chat.saving:
        raise InputError("This chat was started with --no-save. /export can still write it to a file.")
    path = library.path_of(name) if name else chat.file.path
    if path == chat.file.path:
        _last_prompt(chat, "save")
        chat.save()
    else:
        chat.save_as(path)
    if not chat.file.failing:
        chat.front.say(f"Saved as {chat.file.path.stem}, and again after each turn.")


def _sessions(chat: Chat, text: str) -> None:
    found = (
        (number, saved)
        for number, saved in enumerate(library.chats(), 1)
        if text.casefold() in f"{saved.path.stem} {saved.title}".casefold()
    )
    rows = [
        (
            number,
            Text(printable(saved.path.stem), "bold cyan" if saved.path == chat.file.path else ""),
            f"{duration(max(time.time() - library.changed_at(saved.path) / 1e9, 0))} ago",
            sum(message["role"] == "user" for message in saved.messages),
            saved.title,
        )
        for number, saved in islice(found, LISTED_CHATS)
    ]
    if not rows:
        chat.front.say("No saved chat matches that." if text else "There are no saved chats yet.")
        return
    chat.front.say(table(("", "Name", "Used", "Turns", "First message"), rows, right=(0, 2, 3)))
    more = " These are the newest; /sessions WORD finds others." if len(rows) == LISTED_CHATS else ""
    chat.front.say(f"/resume takes a number or a name.{more}")


def _resume(chat: Chat, key: str) -> None:
    saved = library.find(key) if key else library.latest(but=chat.file.path)
    if saved is None:
        raise InputError("There is no other saved chat. Each chat is saved from its first message on.")
    chat.resume(saved)


def _export(chat: Chat, text: str) -> None:
    _last_prompt(chat, "export")
    path = typed_path(text) if text else Path()
    as_json = path.suffix.lower() == ".json"
    messages = chat.transcript
    content = json.dumps(messages, indent=2, ensure_ascii=False) + "\n" if as_json else as_markdown(messages)
    try:
        path = path / f"{chat.file.path.stem}.md" if path.is_dir() else path
        with path.open("x", encoding="utf-8", errors="replace") as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another name, with /export FILE.") from error
    chat.front.say(f"Wrote {path}.")


def _stats(chat: Chat, _: str) -> None:
    if chat.stats is None:
        raise InputError("There is no reply to report on yet. Send a message first.")
    chat.front.say(table(("", ""), details(chat.stats, chat.engine.context)))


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
    "/read": Command(read, "FILE...", "add text files, folders or *.py to the next message"),
    "/image": Command(image, "FILE...", "add images to the next message, or drag them in"),
    "/save": Command(_save, "[NAME]", "name this chat; every turn is saved anyway"),
    "/sessions": Command(_sessions, "[WORD]", "list the saved chats"),
    "/resume": Command(
        _resume, "[NUMBER|NAME]", "continue a saved chat", lambda: (path.stem for path in library.paths())
    ),
    "/export": Command(_export, "[FILE]", "write this chat as Markdown, or as .json"),
    "/stats": Command(_stats, "", "speed, drafts and memory of the last reply"),
    "/quit": Command(_quit, "", "leave; so does Ctrl-D"),
}

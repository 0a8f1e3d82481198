"""`ds4mlx chats`: list, search, export and delete the saved chats."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds4mlx.cli.options import path
from ds4mlx.cli.ui.wording import duration, printable
from ds4mlx.errors import InputError

if TYPE_CHECKING:
    from rich.table import Table

    from ds4mlx.chats import SavedChat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no ACTION, it lists them. `ds4mlx chat --resume NAME` continues one."
    parser.set_defaults(words_to_find=[])
    parser.add_argument("--json", action="store_true", help="print JSON")
    actions = parser.add_subparsers(dest="action", metavar="ACTION", title="actions")
    listing = actions.add_parser("list", help="list the chats, the newest first")
    search = actions.add_parser("search", help="list the chats whose name or messages hold some text")
    search.add_argument("words_to_find", nargs="+", metavar="TEXT")
    export = actions.add_parser("export", help="write a chat as Markdown or JSON")
    export.add_argument("chat", metavar="NAME", help="a chat's name or number")
    export.add_argument("file", nargs="?", type=path, metavar="FILE", help="a new .md or .json file; default: print it")
    for action in listing, search, export:
        action.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")
    remove = actions.add_parser("rm", aliases=["delete"], help="delete chats, and their text in caches and history")
    remove.add_argument("names", nargs="+", metavar="NAME")


def run(args: argparse.Namespace) -> None:
    if args.action == "export":
        _export(args.chat, args.file, as_json=args.json)
    elif args.action in ("rm", "delete"):
        _delete(args.names)
    else:
        _list(" ".join(args.words_to_find), as_json=args.json)


def _list(text: str, *, as_json: bool) -> None:
    from ds4mlx import chats
    from ds4mlx.cli.ui.display import console, print_json

    found = list(chats.search(text))
    if as_json:
        print_json([_report(*entry) for entry in found])
    elif found:
        console().print(chats_table(found, is_search=bool(text)))
    else:
        print("No saved chat holds that." if text else "There are no saved chats yet.")


def _report(number: int, chat: SavedChat, passage: str) -> dict[str, Any]:
    from ds4mlx import chats

    return {
        "number": number,
        "name": chat.name,
        "changed_at": chats.changed_at(chat.path) // 10**9,
        "turns": sum(message["role"] == "user" for message in chat.messages),
        "title": chats.title(chat.messages),
        "passage": passage,
    }


def chats_table(found: Iterable[tuple[int, SavedChat, str]], *, is_search: bool, current: str = "") -> Table:
    """The results of `chats.search`. The chat called `current` stands out."""
    from rich.text import Text

    from ds4mlx.cli.ui.display import table

    rows = []
    for report in (_report(*entry) for entry in found):
        name = Text(printable(report["name"]), "bold cyan" if report["name"] == current else "")
        age = duration(max(time.time() - report["changed_at"], 0))
        rows.append((report["number"], name, f"{age} ago", report["turns"], report["passage"]))
    return table(("", "Name", "Used", "Turns", "Found" if is_search else "First message"), rows, right=(0, 2, 3))


def _export(key: str, file: Path | None, *, as_json: bool) -> None:
    from ds4mlx import chats
    from ds4mlx.cli.ui.display import print_json

    chat = chats.find(key)
    if file:
        print(printable(f"Wrote {chats.export(chat.name, chat.messages, file)}."))
    elif as_json:
        print_json(chat.messages)
    else:
        print(printable(chats.as_markdown(chat.messages)), end="")


def _delete(names: list[str]) -> None:
    """Delete all of these chats, or none."""
    from ds4mlx import chats

    for name in names:
        if name.isdecimal():
            raise InputError(f"Give chat {name} by its name, since the numbers change whenever a chat is used.")
        if not chats.path_of(name).exists():
            raise InputError(f"There is no saved chat {name}. `ds4mlx chats` lists them.")
    for name in dict.fromkeys(names):
        chats.delete(chats.path_of(name))
        print(f"Deleted {name}.")

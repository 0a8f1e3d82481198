"""`ds4mlx rm`: delete a model."""

import argparse
import sys

from ds4mlx.cli.options import path
from ds4mlx.cli.ui.wording import printable
from ds4mlx.errors import InputError
from ds4mlx.units import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name or a path that `ds4mlx list` shows")
    add("--download-dir", type=path, metavar="FOLDER", help="look in this cache too")
    add("-y", "--yes", action="store_true", help="delete without asking")


def run(args: argparse.Namespace) -> None:
    from ds4mlx.hub import inventory

    model = inventory.named(args.model, args.download_dir)
    if model.state == "absent":
        _confirm(f"{model.path} is not there now, so no file can be deleted. Forget {model.name}?", args)
        inventory.remove(model)
        print(printable(f"Forgot {model.name}."))
        return
    place = "" if model.name == str(model.path) else f" in {model.path}"
    _confirm(f"Delete {model.name}, {format_bytes(model.size)}{place}?", args)
    freed = inventory.remove(model)
    print(printable(f"Deleted {model.name}, which freed {format_bytes(freed)}."))
    if model.path.exists():
        print(printable(f"Other files in {model.path} were kept."))


def _confirm(question: str, args: argparse.Namespace) -> None:
    if args.yes:
        return
    if not sys.stdin.isatty():
        raise InputError(f"{question} There is no terminal to ask in, so add --yes.")
    print(printable(f"{question} [y/N] "), end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError("Nothing was deleted.")

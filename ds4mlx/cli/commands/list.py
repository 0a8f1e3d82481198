"""`ds4mlx list`: the models on this machine."""

import argparse

from ds4mlx.cli.options import RELEASE, path
from ds4mlx.units import format_bytes

_ADVICE = {
    "partial": "To finish a partial model, repeat its `ds4mlx pull` or `ds4mlx convert`.",
    "absent": "An absent model is on a disk that is not connected.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--download-dir", type=path, metavar="FOLDER", help="look in this cache too")
    parser.add_argument("--json", action="store_true", help="print the list as JSON, with sizes in bytes")


def run(args: argparse.Namespace) -> None:
    from ds4mlx.cli.ui.display import print_json
    from ds4mlx.cli.ui.wording import printable
    from ds4mlx.hub import inventory

    models = inventory.models(args.download_dir)
    if args.json:
        print_json({"models": [{"name": m.name, "state": m.state, "size": m.size, "path": m.path} for m in models]})
        return
    if not models:
        print(f"There are no models here yet. `ds4mlx pull {RELEASE}` downloads the current release.")
        return
    # Not a table that wraps to fit: people copy these names and paths.
    rows = [("MODEL", "STATE", "SIZE", "PLACE")]
    for model in models:
        place = "" if model.name == str(model.path) else str(model.path)
        rows.append((model.name, model.state, "" if model.state == "absent" else format_bytes(model.size), place))
    width = max(len(row[0]) for row in rows)
    for name, state, amount, place in rows:
        print(printable(f"{name:<{width}}  {state:<9}  {amount:>8}  {place}".rstrip()))
    for state, advice in _ADVICE.items():
        if any(model.state == state for model in models):
            print(advice)

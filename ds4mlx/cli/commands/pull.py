"""`ds4mlx pull`: download a model, or finish or update a download."""

from __future__ import annotations

import argparse
import shlex
import sys
from typing import TYPE_CHECKING

from ds4mlx.cli.options import RELEASE, add_download_arguments, path
from ds4mlx.cli.ui.wording import printable
from ds4mlx.errors import InputError
from ds4mlx.units import format_bytes

if TYPE_CHECKING:
    from ds4mlx.hub import Download, HubModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"{RELEASE} or v4 for the current release, a Hub id, ID@REVISION or a Hub URL")
    add("--to", type=path, metavar="FOLDER", help="keep its files in this folder, and not in the Hub's cache")
    add_download_arguments(parser)
    parser.epilog = "Stop it at any time. The same command continues from the same byte."


def run(args: argparse.Namespace) -> None:
    from huggingface_hub import constants

    from ds4mlx import hub
    from ds4mlx.cli import downloads
    from ds4mlx.cli.ui.display import progress_bars
    from ds4mlx.engine.machine import awake

    model = _model(args)
    if constants.is_offline_mode() and not args.to:
        found = hub.find(hub.ModelRef(f"hf.co/{model.id}", model.revision, args.download_dir))
        if found:
            print(printable(f"{model.id} is in {found.folder}. HF_HUB_OFFLINE is set, so no update was looked for."))
            return
    download = _planned(model, args)
    if download.missing_bytes:
        downloads.describe(download)
        if sys.stdin.isatty() and not (args.yes or download.is_chosen):
            download = downloads.ask(download)
        download.check()
    downloads.remember_store(download.store, is_chosen=download.is_chosen)
    with awake(), progress_bars() as progress:
        folder = download.run(progress)
    state = "has been downloaded" if download.missing_bytes else "is up to date"
    print(printable(f"{model.id} {state}: {format_bytes(download.total_bytes)} in {folder}"))
    name = model.id if not model.older else args.model
    name += f"@{model.revision}" if model.revision else ""
    print(printable(f"Run it with: ds4mlx chat {shlex.quote(name)}"))


def _model(args: argparse.Namespace) -> HubModel:
    from ds4mlx.hub.names import parse_hub_name

    if args.to and args.download_dir:
        raise InputError("--to and --download-dir each name the place. Give one.")
    if model := parse_hub_name(args.model, args.revision):
        return model
    raise InputError(f"{args.model} is not a model on the Hub. Give {RELEASE}, v4, OWNER/NAME or a URL.")


def _planned(model: HubModel, args: argparse.Namespace) -> Download:
    from ds4mlx.hub import Download
    from ds4mlx.hub.stores import FolderStore

    model = model._replace(older=())
    if args.to:
        return Download.of_model(model, FolderStore.choose(args.to.absolute(), model.id), is_chosen=True)
    return Download.plan(model, args.download_dir)

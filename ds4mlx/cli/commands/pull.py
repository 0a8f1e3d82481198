"""`ds4mlx pull`: download a model, or finish, update, copy or repair a download."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ds4mlx.cli.options import RELEASE, add_download_arguments, path
from ds4mlx.cli.ui.wording import printable
from ds4mlx.errors import CheckpointError, InputError
from ds4mlx.units import format_bytes

if TYPE_CHECKING:
    from ds4mlx.hub import Download, ModelRef


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"{RELEASE} or v4 for the current release, a Hub id, ID@REVISION or a Hub URL")
    add("--to", type=path, metavar="FOLDER", help="keep its files in this folder, and not in the Hub's cache")
    add("--mirror", action="store_true", help="with --to: only the files that a mirror reads, and no Engram tables")
    add(
        "--verify",
        action="store_true",
        help="read every file of MODEL, which may be a folder, and replace damaged ones",
    )
    add_download_arguments(parser)
    parser.epilog = "Stop it at any time. The same command continues from the same byte."


def run(args: argparse.Namespace) -> None:
    from ds4mlx import hub
    from ds4mlx.engine.machine import awake

    if args.to and args.download_dir:
        raise InputError("--to and --download-dir each name the place. Give one.")
    if args.mirror and not args.to:
        raise InputError("A mirror needs a folder on another disk. Name it with --to.")
    ref = hub.ModelRef(args.model, args.revision, args.download_dir)
    with awake():
        if args.verify and not args.to and (model := hub.find(ref)):
            _verify(model.folder.absolute())
        else:
            _pull(ref, args.to, is_mirror=args.mirror, yes=args.yes, reread=args.verify)


def _pull(ref: ModelRef, to: Path | None, *, is_mirror: bool, yes: bool, reread: bool) -> None:
    from huggingface_hub import constants

    from ds4mlx import hub
    from ds4mlx.cli import downloads
    from ds4mlx.cli.ui.display import progress_bars
    from ds4mlx.hub.names import parse_hub_name
    from ds4mlx.hub.stores import FolderStore, origin_of

    named = parse_hub_name(str(ref.source), ref.revision)
    if not named:
        raise InputError(f"{ref.source} is not a model on the Hub. Give {RELEASE}, v4, OWNER/NAME or a URL.")
    model = named._replace(older=())
    found = hub.find_download(named if is_mirror else model, ref.download_dir)
    if found and is_mirror:  # it must match the copy that is used, which may be older than the Hub's
        model = origin_of(found.folder) or model
    if found and constants.is_offline_mode() and not to:
        print(printable(f"{model.id} is in {found.folder}. HF_HUB_OFFLINE is set, so no update was looked for."))
        return
    if to:
        download = hub.Download(model, FolderStore.choose(to.absolute(), model.id, is_mirror=is_mirror), is_chosen=True)
    else:
        download = hub.Download.plan(model, ref.download_dir)
    if download.missing_bytes:
        downloads.describe(download)
        if to and download.copied_bytes and not is_mirror:
            downloads.say(
                f"For use with --mirror, {_mirror_size(download)} of it will do: add --mirror to this command."
            )
        if sys.stdin.isatty() and not (yes or download.is_chosen):
            download = downloads.ask(download)
        download.check()
    downloads.remember_store(download.store, is_chosen=download.is_chosen)
    with progress_bars() as progress:
        folder = download.run(progress, reread=reread)
    print(printable(f"{model.id} {_outcome(download)}: {format_bytes(download.total_bytes)} in {folder}"))
    arguments = [str(ref.source) if named.older else str(named)]
    if is_mirror:
        arguments += ["--mirror", str(folder)]
    elif hub.find_download(named) != hub.Model(folder, model.id):  # the name leads to another copy
        arguments = [str(folder)]
    print(printable(f"Run it with: ds4mlx chat {shlex.join(arguments)}"))


def _mirror_size(download: Download) -> str:
    return format_bytes(sum(download.repository.files[name].size for name in download.mirror_names))


def _outcome(download: Download) -> str:
    if not download.missing_bytes:
        return "is up to date"
    return "has been copied" if download.copied_bytes == download.missing_bytes else "has been downloaded"


def _verify(folder: Path) -> None:
    """Reads a whole model. A download's damaged files are fetched again, at the commit that the folder holds."""
    from ds4mlx import hub
    from ds4mlx.checkpoint.files import CHECKSUMS, Folder
    from ds4mlx.checkpoint.integrity import damaged_files
    from ds4mlx.cli.ui.display import progress_bars
    from ds4mlx.hub.stores import store_of

    names = Folder(folder).names
    store = store_of(folder)
    with progress_bars() as progress:
        damaged = damaged_files(folder, progress)
        if store and damaged != []:
            download = hub.Download(hub.HubModel(store.id, store.commit_of(folder)), store, is_chosen=True)
            download.run(progress, reread=damaged is None)
        elif damaged and CHECKSUMS in names:
            raise CheckpointError(
                f"In {folder}, these files are damaged or missing: {', '.join(damaged)}. "
                "Repeat the `ds4mlx convert` that made the folder, which writes only these again."
            )
        elif damaged != []:
            raise CheckpointError(
                f"{folder} has no record of its files' hashes and origin, so it cannot be verified. "
                "Compare it with the copy that it came from, or download or convert the model into a new folder."
            )
    print(printable(f"Every file in {folder} is intact{' now' if damaged else ''}."))

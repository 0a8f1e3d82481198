"""The question before a download: this much, onto which disk?"""

import argparse
import os
import sys
from pathlib import Path

from ds4mlx.checkpoint import hub
from ds4mlx.checkpoint.disk import free_bytes
from ds4mlx.cli.files import typed_path
from ds4mlx.cli.preferences import recall, remember
from ds4mlx.cli.ui.wording import printable
from ds4mlx.errors import DownloadError
from ds4mlx.units import format_bytes

VOLUMES = Path("/Volumes")  # where macOS mounts other disks


def download_folder(source: str, args: argparse.Namespace) -> Path | None:
    """The `download_dir` for a model: the flag, a remembered folder that has it, or the latest that the user chose."""
    if args.download_dir:
        return args.download_dir.absolute()
    folders = [Path(folder) for folder in recall("download_dirs") or []]
    holders = (folder for folder in folders if hub.local_folder(source, args.revision, folder))
    return next(holders, folders[0] if folders else None)


def confirm_download(source: str, args: argparse.Namespace) -> Path | None:
    """The `download_dir` for a model, once the user has agreed to whatever must be downloaded."""
    folder = download_folder(source, args)
    if here := hub.local_folder(source, args.revision, folder):
        if args.download_dir and folder and folder in here.parents:
            _remember(folder)
        return folder
    if folder and not args.download_dir and not folder.is_dir():
        raise DownloadError(
            f"Your models are kept in {folder}, which is not there now. "
            "Connect its disk, or choose another folder with --download-dir."
        )
    while download := hub.pending(source, args.revision, folder):
        _describe(source, download)
        if args.yes or not download.missing_bytes:
            break
        if not sys.stdin.isatty():
            raise DownloadError("There is no terminal to ask in. Add --yes to download, and --download-dir for a disk.")
        other = _ask(download)
        if other is None:
            break
        folder = other
    if folder and (download is None or download.missing_bytes <= download.free_bytes):
        folder.mkdir(parents=True, exist_ok=True)
        _remember(folder)
    return folder


def _remember(folder: Path) -> None:
    remember("download_dirs", list(dict.fromkeys([str(folder), *(recall("download_dirs") or [])])))


def _describe(source: str, download: hub.Download) -> None:
    amount = format_bytes(download.total_bytes)
    if download.missing_bytes < download.total_bytes:
        amount = f"{format_bytes(download.missing_bytes)} left of {amount}"
    verdict = "" if download.missing_bytes <= download.free_bytes else ", which is too little"
    _say(f"{source} is not on this machine yet.")
    _say(f"  Download  {amount}\n  Into      {download.destination}")
    _say(f"  Free      {format_bytes(download.free_bytes)}{verdict}")


def _ask(download: hub.Download) -> Path | None:
    """Another folder, or None to go ahead."""
    fits = download.missing_bytes <= download.free_bytes
    disks = [disk for disk in sorted(VOLUMES.glob("*")) if disk.is_mount() and os.access(disk, os.W_OK)]
    choices = {str(number): disk / "ds4mlx" for number, disk in enumerate(disks, 1)}
    _say("The model reads from its disk as it runs, so choose a fast SSD.")
    for number, folder in choices.items():
        _say(f"  {number}  {folder}  ({format_bytes(free_bytes(folder))} free)")
    question = f"{'Type y to download, n' if fits else 'Type n'} to stop, or {'a number or ' if disks else ''}"
    while True:
        _say(f"{question}another folder's path: ", end="")
        line = sys.stdin.readline()
        answer = line.strip()
        if not line or answer.lower() in ("n", "no", "q"):
            raise DownloadError("Nothing was downloaded. `ds4mlx chat demo` needs no download.")
        if fits and answer.lower() in ("y", "yes"):
            return None
        if answer in choices:
            return choices[answer]
        if "/" in answer or answer == "~":  # a bare word is more likely a slip than a folder
            return typed_path(answer).absolute()


def _say(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)

"""The question before a download: this much, onto which disk?"""

import argparse
import os
import sys
from pathlib import Path

from ds4mlx import hub
from ds4mlx.checkpoint.disk import free_bytes
from ds4mlx.cli.files import typed_path
from ds4mlx.cli.ui.wording import printable
from ds4mlx.errors import DownloadError
from ds4mlx.hub import lookup
from ds4mlx.hub.download import begun
from ds4mlx.hub.stores import CacheStore, Store
from ds4mlx.preferences import recall
from ds4mlx.units import format_bytes

VOLUMES = Path("/Volumes")  # where macOS mounts other disks


def confirm_download(source: str, args: argparse.Namespace) -> Path | None:
    """The `download_dir` for a model, once the user has agreed to whatever must be downloaded."""
    found = hub.locate(source, args.revision, args.download_dir)
    if isinstance(found, hub.Located):
        if args.download_dir and args.download_dir.absolute() in found.folder.parents:
            lookup.remember_cache(args.download_dir.absolute())
        return args.download_dir
    download = planned_download(found, args.download_dir)
    describe(download)
    if download.missing_bytes and not args.yes:
        if not sys.stdin.isatty():
            raise DownloadError("There is no terminal to ask in. Add --yes to download, and --download-dir for a disk.")
        download = ask(download)
    store = download.store
    remember_store(store, is_chosen=download.is_chosen)
    return store.cache if isinstance(store, CacheStore) else None


def planned_download(model: hub.HubModel, download_dir: Path | None) -> hub.Download:
    """Into `download_dir`; or else where it has begun, where the user last chose, or the Hub's own cache."""
    remembered = recall("download_dirs")
    if download_dir or begun(model) or not remembered:
        return hub.pending(model, download_dir)
    if not Path(remembered[0]).is_dir():
        raise DownloadError(
            f"Your models are kept in {remembered[0]}, which is not there now. "
            "Connect its disk, or choose another folder with --download-dir."
        )
    return hub.Download.of_model(model, CacheStore(Path(remembered[0]), model.id), is_chosen=False)


def remember_store(store: Store, *, is_chosen: bool) -> None:
    """Lets later commands find the model by its name. A cache that the user chose gets later downloads too."""
    if isinstance(store, CacheStore) and is_chosen:
        store.cache.mkdir(parents=True, exist_ok=True)
        lookup.remember_cache(store.cache)
    if store.path.parent != lookup.default_cache():
        lookup.remember_place(store.path, store.id)


def describe(download: hub.Download) -> None:
    amount = format_bytes(download.total_bytes)
    if download.missing_bytes < download.total_bytes:
        amount = f"{format_bytes(download.missing_bytes)} left of {amount}"
    store = download.store
    say(f"{store.id} is not {'all ' * (download.missing_bytes < download.total_bytes)}on this machine yet.")
    say(f"  Download  {amount}")
    say(f"  Into      {store.cache if isinstance(store, CacheStore) else store.path}")
    say(f"  Free      {format_bytes(download.free_bytes)}{'' if download.fits else ', which is too little'}")


def ask(download: hub.Download) -> hub.Download:
    """The download that the user agrees to, which may be to another folder."""
    while download.missing_bytes and (folder := _other_folder(download)):
        download = hub.pending(download.repository.model, folder)
        describe(download)
    return download


def _other_folder(download: hub.Download) -> Path | None:
    """None to go ahead."""
    disks = [disk for disk in sorted(VOLUMES.glob("*")) if disk.is_mount() and os.access(disk, os.W_OK)]
    choices = {str(number): disk / "ds4mlx" for number, disk in enumerate(disks, 1)}
    say("The model reads from its disk as it runs, so choose a fast SSD.")
    for number, folder in choices.items():
        say(f"  {number}  {folder}  ({format_bytes(free_bytes(folder))} free)")
    question = f"{'Type y to download, n' if download.fits else 'Type n'} to stop, or {'a number or ' if disks else ''}"
    while True:
        say(f"{question}another folder's path: ", end="")
        line = sys.stdin.readline()
        answer = line.strip()
        if not line or answer.lower() in ("n", "no", "q"):
            raise DownloadError("Nothing was downloaded. `ds4mlx chat demo` needs no download.")
        if download.fits and answer.lower() in ("y", "yes"):
            return None
        if answer in choices:
            return choices[answer]
        if "/" in answer or answer == "~":  # a bare word is more likely a slip than a folder
            return typed_path(answer).absolute()


def say(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)

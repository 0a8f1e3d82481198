"""The question before a download: this much, onto which disk?"""

import os
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from ds4mlx import hub
from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.disk import free_bytes
from ds4mlx.cli.files import typed_path
from ds4mlx.cli.ui.display import progress_bars
from ds4mlx.cli.ui.wording import printable
from ds4mlx.errors import DownloadError
from ds4mlx.files import as_path
from ds4mlx.hub import inventory
from ds4mlx.hub.stores import CacheStore, Store
from ds4mlx.units import format_bytes

VOLUMES = Path("/Volumes")  # where macOS mounts other disks


def obtain(ref: hub.ModelRef, *, yes: bool, memory: int | str | None = None) -> hub.Model:
    """`hub.resolve` for a command that will run the model: it asks before a download, and shows its progress."""

    def confirm(download: hub.Download) -> hub.Download:
        describe(download)
        if download.missing_bytes and not yes:
            if not sys.stdin.isatty():
                raise DownloadError(
                    "There is no terminal to ask in. Add --yes to download, and --download-dir for a disk."
                )
            download = ask(download)
        _require_memory(download.check(), memory)
        remember_store(download.store, is_chosen=download.is_chosen)
        return download

    with ExitStack() as stack:
        bars = cache(lambda: stack.enter_context(progress_bars()))  # not before, or they would cover the question
        model = hub.resolve(ref, confirm=confirm, progress=lambda *report: bars()(*report))
    if ref.download_dir and model.id:
        folder = as_path(ref.download_dir).absolute()
        if folder in model.folder.parents:
            inventory.remember_cache(folder)
    return model


def _require_memory(catalog: Catalog, memory: int | str | None) -> None:
    from ds4mlx.engine.memory.budget import Budget
    from ds4mlx.engine.memory.footprint import Footprint
    from ds4mlx.engine.memory.plan import make_plan

    make_plan(Footprint.of(catalog), Budget.here(memory))


def remember_store(store: Store, *, is_chosen: bool) -> None:
    """Lets later commands find the model by its name. A cache that the user chose gets later downloads too."""
    if isinstance(store, CacheStore) and is_chosen:
        store.cache.mkdir(parents=True, exist_ok=True)
        inventory.remember_cache(store.cache)
    if store.path.parent != inventory.default_cache():
        inventory.remember_place(store.path, None if store.is_mirror else store.id)


def describe(download: hub.Download) -> None:
    store = download.store
    fetched = download.missing_bytes - download.copied_bytes
    if download.copied_bytes:
        say(f"{store.id} is on this machine already, so its files are copied.")
        say(f"  Copy      {format_bytes(download.copied_bytes)}")
        if fetched:
            say(f"  Download  {format_bytes(fetched)}")
    elif fetched < download.total_bytes:
        say(f"{store.id} is not all on this machine yet.")
        say(f"  Download  {format_bytes(fetched)} left of {format_bytes(download.total_bytes)}")
    else:
        say(f"{store.id} is not on this machine yet.")
        say(f"  Download  {format_bytes(fetched)}")
    say(f"  Into      {store.cache if isinstance(store, CacheStore) else store.path}")
    say(f"  Free      {format_bytes(download.free_bytes)}{'' if download.fits else ', which is too little'}")


def ask(download: hub.Download) -> hub.Download:
    """The download that the user agrees to, which may be to another folder."""
    while download.missing_bytes and (folder := _other_folder(download)):
        download = hub.Download.plan(download.repository.model, folder)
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

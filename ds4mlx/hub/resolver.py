"""From a model's name to its folder. The network is used only for a model that is not here."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.disk import ProgressCallback, console_progress
from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.identity import fingerprint
from ds4mlx.checkpoint.integrity import is_essential, sha256_of
from ds4mlx.checkpoint.manifest import file_list
from ds4mlx.errors import CheckpointError
from ds4mlx.files import PathLike, as_path
from ds4mlx.hub import inventory
from ds4mlx.hub.download import Download
from ds4mlx.hub.names import DEMO, DEMO_NAME, HubModel, parse
from ds4mlx.hub.repository import Repository
from ds4mlx.preferences import recall, remember

logger = logging.getLogger("ds4mlx")


@dataclass(frozen=True)
class ModelRef:
    """A model as the user names it: a folder, "demo", a short name, a Hub id or a Hub URL."""

    source: PathLike = "demo"
    revision: str | None = None
    download_dir: PathLike | None = None  # a cache to look in first, and to download into

    def parse(self) -> Path | HubModel:
        return parse(self.source, self.revision)

    def hub_model(self) -> HubModel:
        """The repository of a model that `find` did not find."""
        model = self.parse()
        assert isinstance(model, HubModel)
        return model


@dataclass(frozen=True)
class Model:
    """A model on this machine. It has an `id` if it was asked for by a Hub name."""

    folder: Path
    id: str | None = None

    @property
    def is_demo(self) -> bool:
        return self.folder.resolve() == DEMO.resolve()

    @property
    def name(self) -> str:
        if self.is_demo:
            return DEMO_NAME
        return self.id.partition("/")[2] if self.id else self.folder.absolute().name

    def fingerprint(self) -> str:
        """What `Checkpoint.fingerprint` would be if the model were opened now."""
        files = Folder(self.folder)
        return fingerprint(files, file_list(files).downloads)

    def content_hash(self, progress: ProgressCallback | None = None) -> str:
        """A hash of every byte that replies depend on, the same for any copy. It reads files that are new here."""
        names = file_list(Folder(self.folder)).downloads
        paths = [self.folder / name for name in names if is_essential(name)]
        digests = sha256_of(paths, progress)
        return hashlib.sha256(" ".join(digests[path] for path in paths).encode()).hexdigest()[:16]


def find(ref: ModelRef) -> Model | None:
    """The model, or None if it would have to be downloaded. A short name gives its newest release that is whole."""
    wanted = ref.parse()
    if isinstance(wanted, Path):
        return Model(wanted)
    if model := find_download(wanted, ref.download_dir):
        if model.id != wanted.id:
            _announce_older(model, ref, wanted.id)
        return model
    path = as_path(ref.source)
    if path.as_posix() == wanted.id and path.parent.is_dir():
        raise CheckpointError(
            f"There is no folder {path.name} in {path.parent.absolute()}. Check the path. "
            f"If you meant the Hub's model of that name, write hf.co/{wanted.id}."
        )
    return None


def find_download(wanted: HubModel, download_dir: PathLike | None = None) -> Model | None:
    """The copy of a Hub model that commands use, if one is whole."""
    for model_id in wanted.id, *wanted.older:
        for store in inventory.stores(model_id, download_dir):
            if folder := inventory.whole_folder(store, wanted.revision):
                return Model(folder, model_id)
    return None


def resolve(
    ref: ModelRef,
    *,
    confirm: Callable[[Download], Download] | None = None,
    progress: ProgressCallback | None = None,
) -> Model:
    """The model, downloaded first if need be.

    `confirm` is shown the download before it starts. It returns that download or one to another place, or raises.
    Without `progress`, a download is shown on standard error.
    """
    if model := find(ref):
        return model
    wanted = ref.hub_model()
    download = Download.plan(wanted, ref.download_dir)
    if confirm:
        download = confirm(download)
    download.check()
    if progress:
        return Model(download.run(progress), wanted.id)
    logger.warning("Downloading %s into %s.", wanted.id, download.store.path)
    with console_progress() as bar:
        return Model(download.run(bar), wanted.id)


def catalog(ref: ModelRef) -> Catalog:
    """The model's checked description. Of a model that is not here, only the config and the headers are fetched."""
    if model := find(ref):
        return Catalog(Folder(model.folder))
    return Catalog(Repository(ref.hub_model()))


@cache
def _announce_older(model: Model, ref: ModelRef, current: str) -> None:
    """Says that an older release stands in for the current one. A command may look its model up several times."""
    notice = "Using %s, which is already here. `ds4mlx pull %s` downloads the current release, %s."
    logger.warning(notice, model.id, ref.source, current)


def default_model(download_dir: PathLike | None = None) -> ModelRef:
    """The model for a command that names none: the last one used, or else one that is whole here, or else the demo."""
    last = _last_model(download_dir)
    if last and _still_exists(last):
        return last
    for stored in sorted(inventory.models(download_dir), key=lambda model: model.rank):
        ref = ModelRef(stored.name, download_dir=download_dir)
        if stored.state in ("whole", "converted") and find(ref):
            return ref
    return ModelRef()


def remember_model(ref: ModelRef) -> None:
    """Makes a model the default from any folder. The demo never displaces a real model."""
    wanted = ref.parse()
    if isinstance(wanted, Path) and Model(wanted).is_demo:
        return
    source = str(wanted.absolute()) if isinstance(wanted, Path) else os.fspath(ref.source)
    saved = recall("model")
    kept = saved if isinstance(saved, dict) and saved["source"] == source else {}
    remember("model", kept | {"source": source, "revision": ref.revision})


def _last_model(download_dir: PathLike | None) -> ModelRef | None:
    saved = recall("model")
    if isinstance(saved, str):  # someone who edits the file may write just a name
        saved = {"source": saved}
    if not saved or saved["source"] == "demo":
        return None
    revision = saved.get("revision")
    return ModelRef(saved["source"], revision if isinstance(revision, str) else None, download_dir)


def _still_exists(ref: ModelRef) -> bool:
    """Whether a model is here or on an unplugged disk. Another model must not answer for one that is only unplugged."""
    wanted = ref.parse()
    if isinstance(wanted, Path):
        return wanted.exists() or inventory.is_unplugged(wanted)
    return bool(find(ref) or inventory.unplugged_place(wanted))

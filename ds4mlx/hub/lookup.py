"""Finds a model on this machine. Nothing here uses the network."""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import constants

from ds4mlx.checkpoint.files import CONFIG, INDEX, TOKENIZER, Folder
from ds4mlx.checkpoint.manifest import Manifest
from ds4mlx.errors import DownloadError
from ds4mlx.files import PathLike, as_path
from ds4mlx.hub.names import HubModel
from ds4mlx.hub.stores import CacheStore, FolderStore, Store
from ds4mlx.preferences import recall, remember


def is_whole(path: Path) -> bool:
    """Whether a downloaded folder has every file that the text model needs."""
    folder = Folder(path)
    if not ({CONFIG, TOKENIZER} <= set(folder.names) and {INDEX, "model.safetensors"} & set(folder.names)):
        return False
    return set(Manifest(folder).shards) <= set(folder.names)


def default_cache() -> Path:
    return as_path(constants.HF_HUB_CACHE).absolute()


def caches(download_dir: PathLike | None = None) -> list[Path]:
    """The folders in huggingface_hub's layout: the one named, those that the user chose before, and its own."""
    folders = [*([download_dir] if download_dir else []), *(recall("download_dirs") or []), default_cache()]
    return list(dict.fromkeys(as_path(folder).absolute() for folder in folders))


def stores(model_id: str, download_dir: PathLike | None = None) -> list[Store]:
    """Every place where a Hub model may be."""
    folders = (FolderStore.open(path) for path, holds in known_places().items() if holds == model_id)
    return [*(CacheStore(cache, model_id) for cache in caches(download_dir)), *filter(None, folders)]


def known_places() -> dict[Path, str | None]:
    """Where commands have put models outside the Hub's own cache, with each one's Hub id. A conversion has none."""
    return {Path(path): model_id for path, model_id in (recall("models") or {}).items()}


def remember_place(path: Path, model_id: str | None) -> None:
    remember("models", (recall("models") or {}) | {str(path.absolute()): model_id})


def forget_place(path: Path) -> None:
    remember("models", {str(place): model_id for place, model_id in known_places().items() if place != path})


def remember_cache(cache: Path) -> None:
    """Makes `cache` the first place to look, and the command line's place for downloads."""
    remember("download_dirs", list(dict.fromkeys([str(cache), *(recall("download_dirs") or [])])))


def absent_disk(path: Path) -> Path | None:
    """The missing place that `path` leads to, if it passes through a dangling link or an unmounted volume."""
    for step in reversed([path, *path.parents]):
        if not step.exists():
            is_volume = step.parent == Path("/Volumes")
            return step.resolve() if step.is_symlink() or is_volume else None
    return None


def is_unplugged(path: Path) -> bool:
    """Whether a remembered place has gone with its disk. If its neighbours are still there, it was only deleted."""
    return not path.exists() and bool(absent_disk(path) or not any(path.parent.glob("*")))


def unplugged_place(model: HubModel) -> Path | None:
    """A place that held the model, and is on a disk that is not connected."""
    absent = []
    for model_id in model.id, *model.older:
        absent.append(absent_disk(CacheStore(default_cache(), model_id).path))
        absent += [path for path, holds in known_places().items() if holds == model_id and is_unplugged(path)]
    return next(filter(None, absent), None)


def require_connected(model: HubModel, destination: Store, *, is_chosen: bool) -> None:
    """Refuses to download what may be on an unplugged disk, unless the user has just chosen the destination."""
    absent = [absent_disk(destination.path)]
    if not is_chosen:
        absent.append(unplugged_place(model))
    if destination.path.is_dir():  # its files may be links to another disk too
        links = [*destination.blobs.glob("*"), *(file for folder in destination.folders() for file in folder.glob("*"))]
        absent += [absent_disk(destination.blobs)]
        absent += [link.resolve().parent for link in links if not link.resolve().parent.exists()]
    if place := next(filter(None, absent), None):
        raise DownloadError(
            f"{model.id} is kept in {place}, which is not there now. Connect its disk, or choose another folder with "
            "--download-dir. If the model is gone for good, `ds4mlx rm` forgets it."
        )

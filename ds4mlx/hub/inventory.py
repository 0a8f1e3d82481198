"""The models on this machine, and the places that are remembered for them. Nothing here uses the network."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import constants

from ds4mlx.checkpoint.files import (
    CHECKSUMS,
    COMPANIONS,
    CONFIG,
    INDEX,
    JOURNAL,
    SCRATCH,
    TOKENIZER,
    VISION_SHARD,
    Folder,
)
from ds4mlx.checkpoint.integrity import edited_files, read_checksums
from ds4mlx.checkpoint.manifest import file_list
from ds4mlx.config import Config
from ds4mlx.errors import CheckpointError, DownloadError, InputError
from ds4mlx.files import PathLike, as_path, exclusive
from ds4mlx.generations import supported_type
from ds4mlx.hub.names import RELEASES, HubModel, parse
from ds4mlx.hub.stores import CacheStore, FolderStore, Store, delete_files, disk_bytes
from ds4mlx.preferences import recall, remember

State = Literal["whole", "partial", "converted", "mirror", "absent"]

_CONVERTERS_KEYS = {"ds4mlx", "quantization", "omlx_deepseek_v41"}  # in a config
_RELEASE_IDS = [model_id for family in RELEASES.values() for model_id in family]


@dataclass(frozen=True)
class StoredModel:
    """One model in one place. `name` is its Hub id, or the path of a conversion. An absent one's disk is unplugged."""

    name: str
    state: State
    size: int
    path: Path
    store: Store | None = None  # none for a conversion, or an absent model

    @property
    def rank(self) -> int:
        """Lower for a better default: DeepSeek's releases come first, and the newest of them first."""
        return _RELEASE_IDS.index(self.name) if self.name in _RELEASE_IDS else len(_RELEASE_IDS)


def models(download_dir: PathLike | None = None) -> list[StoredModel]:
    """The models that ds4mlx can run, or has begun to download. Others in the Hub's cache are left out."""
    found = {model.path: model for cache in caches(download_dir) for model in _in_cache(cache)}
    for path, model_id in known_places().items():
        if path not in found and (model := _in_folder(path, model_id)):
            found[path] = model
    return sorted(found.values(), key=lambda model: (model.name, model.path))


def named(source: str, download_dir: Path | None = None) -> StoredModel:
    """The one model that `source` means: by a Hub name, or by the path that `list` shows."""
    wanted = parse(source)
    listed = models(download_dir)
    if isinstance(wanted, Path):
        path = as_path(source).resolve()
        matches = [model for model in listed if model.path.resolve() == path]
        if not matches and path.is_dir() and (model := _in_folder(path, None)):
            matches = [model]
    elif wanted.revision:
        raise InputError(f"`rm` deletes every revision of a model. Leave the revision out: {wanted.id}.")
    else:
        matches = [model for model in listed if model.name in (wanted.id, *wanted.older)]
    if not matches:
        raise InputError(f"{source} is not a model that was downloaded or converted here. `ds4mlx list` shows those.")
    if len(matches) > 1:
        choices = " or ".join(f"{model.name} in {model.path}" for model in matches)
        raise InputError(f"{source} may mean {choices}. Name one by its id or its path.")
    return matches[0]


def remove(model: StoredModel) -> int:
    """Deletes a model, and returns the bytes that this freed. Files that another model shares stay."""
    files = {path.resolve() for path in model.path.rglob("*") if path.is_file()}
    sizes = {file: status.st_size for file in files if (status := file.stat()).st_nlink == 1}
    try:
        if model.store:
            with model.store.locked(refusal=f"{model.name} is being downloaded. Stop that first."):
                model.store.delete()
        elif model.state != "absent":
            _delete_conversion(model.path)
        elif model.path.is_symlink():
            model.path.unlink()
    except OSError as error:
        raise InputError(f"Cannot delete {error.filename}: {error.strerror}. Check its permissions.") from error
    _forget(model.path)
    return sum(size for file, size in sizes.items() if not file.exists())


def is_whole(path: Path) -> bool:
    """Whether a downloaded folder has every file that the text model needs."""
    try:
        folder = Folder(path)
        names = set(folder.names)
        if not ({CONFIG, TOKENIZER} <= names and {INDEX, "model.safetensors"} & names):
            return False
        return set(file_list(folder).shards) <= names
    except CheckpointError:  # a download replaces a damaged config or index
        return False


def whole_folder(store: Store, revision: str | None) -> Path | None:
    return next(filter(is_whole, store.candidates(revision)), None)


def default_cache() -> Path:
    return as_path(constants.HF_HUB_CACHE).absolute()


def caches(download_dir: PathLike | None = None) -> list[Path]:
    """The folders in huggingface_hub's layout: the one named, those that the user chose before, and its own."""
    folders = [download_dir, *(recall("download_dirs") or []), default_cache()]
    return list(dict.fromkeys(as_path(folder).absolute() for folder in folders if folder))


def stores(model_id: str, download_dir: PathLike | None = None) -> list[Store]:
    """Every place where a Hub model may be."""
    folders = (FolderStore.open(path) for path, holds in known_places().items() if holds == model_id)
    return [*(CacheStore(cache, model_id) for cache in caches(download_dir)), *filter(None, folders)]


def known_places() -> dict[Path, str | None]:
    """Where commands have put models outside the Hub's own cache, with the Hub id by which each is found, if any."""
    return {Path(path): model_id for path, model_id in (recall("models") or {}).items()}


def remember_place(path: Path, model_id: str | None) -> None:
    remember("models", (recall("models") or {}) | {str(path.absolute()): model_id})


def remember_cache(cache: Path) -> None:
    """Makes `cache` the first place to look, and the place for later downloads."""
    remember("download_dirs", list(dict.fromkeys([str(cache), *(recall("download_dirs") or [])])))


def is_unplugged(path: Path) -> bool:
    """Whether a remembered place has gone with its disk. If its neighbours are still there, it was only deleted."""
    return not path.exists() and bool(_absent_disk(path) or not any(path.parent.glob("*")))


def unplugged_place(model: HubModel) -> Path | None:
    """A place that held the model, and is on a disk that is not connected."""
    for model_id in model.id, *model.older:
        if place := _absent_disk(CacheStore(default_cache(), model_id).path):
            return place
        for path, holds in known_places().items():
            if holds == model_id and is_unplugged(path):
                return path
    return None


def require_connected(model: HubModel, destination: Store, *, is_chosen: bool) -> None:
    """Refuses to download what may be on an unplugged disk, unless the user has just chosen the destination."""
    absent = [_absent_disk(destination.path)]
    if not is_chosen:
        absent.append(unplugged_place(model))
    if destination.path.is_dir():  # its files may be links to another disk too
        links = [*destination.blobs.glob("*"), *(file for folder in destination.folders() for file in folder.glob("*"))]
        absent += [_absent_disk(destination.blobs)]
        absent += [link.resolve().parent for link in links if not link.resolve().parent.exists()]
    if place := next(filter(None, absent), None):
        raise DownloadError(
            f"{model.id} is kept in {place}, which is not there now. Connect its disk, or choose another folder with "
            "--download-dir. If the model is gone for good, `ds4mlx rm` forgets it."
        )


def _forget(place: Path) -> None:
    """Removes a deleted model from the preferences, where it could pass for one on an unplugged disk."""
    remember("models", {str(path): model_id for path, model_id in known_places().items() if path != place})
    if str(place) in (chosen := recall("download_dirs") or []):
        remember("download_dirs", [folder for folder in chosen if folder != str(place)])
    last = recall("model")
    if isinstance(last, dict) and Path(last["source"]).resolve() == place.resolve():
        remember("model", None)


def _absent_disk(path: Path) -> Path | None:
    """The missing place that `path` leads to, if it passes through a dangling link or an unmounted volume."""
    for step in reversed([path, *path.parents]):
        if not step.exists():
            is_volume = step.parent == Path("/Volumes")
            return step.resolve() if step.is_symlink() or is_volume else None
    return None


def _in_cache(cache: Path) -> Iterator[StoredModel]:
    if _absent_disk(cache):
        yield StoredModel(str(cache), "absent", 0, cache)
    for path in sorted(cache.glob("models--*--*")):
        store = CacheStore.at(path)
        if not path.exists():
            yield StoredModel(store.id, "absent", 0, path)
        elif _holds_our_model(store):
            yield _downloaded(store)


def _holds_our_model(store: CacheStore) -> bool:
    """Whether an entry of the Hub's cache has the config of a model of ours, or any weights of a release."""
    if any(_config(folder) for folder in store.folders()):
        return True
    weights = [*store.blobs.glob("*.incomplete"), *store.path.glob("snapshots/*/model-*.safetensors")]
    return store.id in _RELEASE_IDS and bool(weights)


def _in_folder(path: Path, model_id: str | None) -> StoredModel | None:
    if not path.exists():
        return StoredModel(model_id or str(path), "absent", 0, path) if is_unplugged(path) else None
    if store := FolderStore.open(path):
        return _downloaded(store)
    if "ds4mlx" in _config(path):
        return StoredModel(str(path), "converted", disk_bytes(path), path)
    if "ds4mlx" in _config(path, JOURNAL):
        return StoredModel(str(path), "partial", disk_bytes(path), path)
    return None


def _downloaded(store: Store) -> StoredModel:
    state: State = "partial"
    for folder in store.folders():
        if store.is_mirror and (folder / CONFIG).exists():
            state = "mirror"
        elif is_whole(folder):
            state = "converted" if _CONVERTERS_KEYS & _config(folder).keys() else "whole"
    return StoredModel(store.id, state, disk_bytes(store.path), store.path, store)


def _config(folder: Path, name: str = CONFIG) -> dict[str, Any]:
    """A folder's config if it is of a model of ours, and otherwise nothing."""
    with suppress(CheckpointError):
        document = Folder(folder).document(name)
        if supported_type(document):
            return document
    return {}


def _delete_conversion(folder: Path) -> None:
    """Deletes the files that `convert` wrote. The config is last, so that an interrupted `rm` can be repeated."""
    with exclusive(folder, refusal=f"A conversion is writing to {folder}. Stop that first."):
        shutil.rmtree(folder / SCRATCH, ignore_errors=True)
        written = _conversion_files(folder) - {CONFIG, *edited_files(folder)}
        delete_files(folder, [*written, CHECKSUMS, CONFIG, JOURNAL])


def _conversion_files(folder: Path) -> set[str]:
    """The files in a conversion's checksums. Format 1 may have none, so the names also follow from the config."""
    names = set(read_checksums(folder))
    config = Config.from_dict(_config(folder) or _config(folder, JOURNAL))
    backbone = len(config.layers) + 2
    counts = {backbone, backbone + len(config.draft.stages)} if config.draft else {backbone}
    names |= {f"model-{i:05d}-of-{count:05d}.safetensors" for count in counts for i in range(1, count + 1)}
    names |= {f"engram-{layer}.safetensors" for layer in (config.engram.layer_ids if config.engram else ())}
    if INDEX not in names:
        names |= {VISION_SHARD, INDEX, *COMPANIONS, "README.md", "ds4mlx_model.py"}
    return names

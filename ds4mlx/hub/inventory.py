"""The models on this machine, for `list`, and their deletion, for `rm`."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import utils

from ds4mlx.checkpoint.files import COMPANIONS, CONFIG, DOWNLOAD_RECORD, INDEX, JOURNAL, VISION_SHARD, Folder
from ds4mlx.errors import CheckpointError, InputError
from ds4mlx.files import PathLike, as_path
from ds4mlx.generations import supported_type
from ds4mlx.hub import lookup
from ds4mlx.hub.names import RELEASES, parse
from ds4mlx.hub.stores import CacheStore, FolderStore, Store, delete_inside, disk_bytes

State = Literal["whole", "partial", "converted", "absent"]

_CONVERTERS_KEYS = {"ds4mlx", "quantization", "omlx_deepseek_v41"}  # in a config


@dataclass(frozen=True)
class LocalModel:
    """One model in one place. `name` is its Hub id, or the path of a conversion. An absent one's disk is unplugged."""

    name: str
    state: State
    size: int
    path: Path
    store: Store | None = None  # none for a conversion, or an absent model


def models(download_dir: PathLike | None = None) -> list[LocalModel]:
    """The models that ds4mlx can run, or has begun to download. Others in the Hub's cache are left out."""
    found = {model.path: model for cache in lookup.caches(download_dir) for model in _cached(cache)}
    for path, model_id in lookup.known_places().items():
        if path not in found and (model := _at(path, model_id)):
            found[path] = model
    return sorted(found.values(), key=lambda model: (model.name, model.path))


def by_preference(download_dir: PathLike | None = None) -> list[LocalModel]:
    """The models here: DeepSeek's releases first, newest first, and then the others by name."""
    releases = [model_id for family in RELEASES.values() for model_id in family]
    ranks = {model_id: rank for rank, model_id in enumerate(releases)}
    return sorted(models(download_dir), key=lambda model: ranks.get(model.name, len(ranks)))


def named(source: str, download_dir: Path | None = None) -> LocalModel:
    """The one model that `source` means: by a Hub name, or by the path that `list` shows."""
    wanted = parse(source)
    listed = models(download_dir)
    if isinstance(wanted, Path):
        path = as_path(source).resolve()
        matches = [model for model in listed if model.path.resolve() == path]
        if not matches and path.is_dir() and (model := _at(path, None)):
            matches = [model]
    elif wanted.revision:
        raise InputError(f"`rm` deletes every revision of a model. Leave the revision out: {wanted.id}.")
    else:
        matches = [model for model in listed if model.name in (wanted.id, *wanted.older)]
    if not matches:
        raise InputError(f"{source} is not a model that was downloaded or converted here. `ds4mlx list` shows those.")
    if matches[1:]:
        choices = " or ".join(f"{model.name} in {model.path}" for model in matches)
        raise InputError(f"{source} may mean {choices}. Name one by its id or its path.")
    return matches[0]


def remove(model: LocalModel) -> int:
    """Deletes a model, and returns the bytes that this freed. Files that another model shares stay."""
    files = {path.resolve() for path in model.path.rglob("*") if path.is_file()}
    sizes = {file: status.st_size for file in files if (status := file.stat()).st_nlink == 1}
    if isinstance(model.store, CacheStore):
        with model.store.locked(wait=False):
            _remove_from_cache(model.store)
    elif isinstance(model.store, FolderStore):
        with model.store.locked(wait=False):
            _remove_files(model.path, [*model.store.digests(), DOWNLOAD_RECORD], model.store.blobs)
    elif model.state != "absent":
        _remove_conversion(model.path)
    elif model.path.is_symlink():
        model.path.unlink()
    lookup.forget_place(model.path)
    return sum(size for file, size in sizes.items() if not file.exists())


def _cached(cache: Path) -> Iterator[LocalModel]:
    if lookup.absent_disk(cache):
        yield LocalModel(str(cache), "absent", 0, cache)
    releases = {model_id for family in RELEASES.values() for model_id in family}
    for path in sorted(cache.glob("models--*--*")):
        model_id = path.name.removeprefix("models--").replace("--", "/")
        if not path.exists():
            yield LocalModel(model_id, "absent", 0, path)
        elif path.is_dir():
            store = CacheStore(cache, model_id)
            if model_id in releases or any(_config(folder) for folder in store.folders()):
                yield _downloaded(store)


def _at(path: Path, model_id: str | None) -> LocalModel | None:
    if not path.exists():
        return LocalModel(model_id or str(path), "absent", 0, path) if lookup.is_unplugged(path) else None
    if store := FolderStore.open(path):
        return _downloaded(store)
    if "ds4mlx" in _config(path):
        return LocalModel(str(path), "converted", disk_bytes(path), path)
    if "ds4mlx" in _config(path, JOURNAL):
        return LocalModel(str(path), "partial", disk_bytes(path), path)
    return None


def _downloaded(store: Store) -> LocalModel:
    state: State = "partial"
    for folder in store.folders():
        with suppress(CheckpointError):
            if lookup.is_whole(folder):
                state = "converted" if _CONVERTERS_KEYS & _config(folder).keys() else "whole"
    return LocalModel(store.id, state, disk_bytes(store.path), store.path, store)


def _config(folder: Path, name: str = CONFIG) -> dict[str, Any]:
    """A folder's config if it is of a model of ours, and otherwise nothing."""
    with suppress(CheckpointError):
        document = Folder(folder).document(name)
        if supported_type(document):
            return document
    return {}


def _remove_from_cache(store: CacheStore) -> None:
    # huggingface_hub also frees the files of its cache-wide store to which no other model links.
    nothing: frozenset[Path] = frozenset()
    entry = store.path.resolve() if store.path.is_symlink() else store.path
    utils.DeleteCacheStrategy(0, nothing, nothing, frozenset([entry]), nothing, cache_dir=store.cache).execute()
    if entry.exists():  # it only logs a failure
        raise InputError(f"Cannot delete all of {entry}. Check its permissions.")
    store.path.unlink(missing_ok=True)


def _remove_conversion(path: Path) -> None:
    shards = [file.name for pattern in ("model-*-of-*", "engram-*") for file in path.glob(f"{pattern}.safetensors")]
    documents = [*COMPANIONS, INDEX, "README.md", "ds4mlx_model.py", CONFIG, JOURNAL]
    _remove_files(path, [*shards, VISION_SHARD, *documents], path / ".converting")


def _remove_files(folder: Path, names: list[str], scratch: Path) -> None:
    """Whatever else the user has put in the folder stays, and then so does the folder."""
    if scratch.is_dir():
        shutil.rmtree(scratch)
    for name in [*names, ".DS_Store"]:
        delete_inside(folder, name)
    for subfolder in [*{name.partition("/")[0] for name in names if "/" in name} - {"", ".."}, ""]:
        with suppress(OSError):
            (folder / subfolder).rmdir()

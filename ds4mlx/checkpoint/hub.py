"""From what a user calls a model, a folder or a Hub id, to a folder. A model that is already here needs no network."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ds4mlx.checkpoint.catalog import Catalog, shard_names
from ds4mlx.checkpoint.disk import Meter, ProgressCallback, free_bytes, require_space
from ds4mlx.checkpoint.files import COMPANIONS, CONFIG, INDEX, TOKENIZER, Files, Folder
from ds4mlx.config import Config
from ds4mlx.errors import CheckpointError, InputError
from ds4mlx.files import as_path

if TYPE_CHECKING:  # huggingface_hub takes a while to import, and a folder has no need of it
    from ds4mlx.checkpoint.repository import Repository

Source = str | os.PathLike[str]

DEMO = Path(__file__).parent.parent / "demo"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Download:
    """What opening a Hub id would fetch. Sizes count only the files that ds4mlx uses."""

    repository: Repository
    destination: Path
    names: list[str]
    total_bytes: int
    missing_bytes: int
    free_bytes: int


def resolve(
    source: Source,
    revision: str | None = None,
    download_dir: Source | None = None,
    progress: ProgressCallback | None = None,
    check: Callable[[Catalog], object] = id,
) -> Path:
    """The model's folder, downloaded first if need be and if `check` raises nothing."""
    if folder := local_folder(source, revision, download_dir):
        return folder
    download = _survey(str(source), revision, download_dir)
    repository, cache = download.repository, download.destination
    require_space(cache, download.missing_bytes, f"Downloading {source}", "choose another disk with --download-dir")
    check(Catalog(repository))  # refuse a model that would not load before spending hours on it
    meter = Meter("Downloading", download.total_bytes, progress, download.total_bytes - download.missing_bytes)
    # Asking for one file by the revision's name has the cache note its commit, which is how we find it offline.
    repository.download(CONFIG, lambda _: None, cache_dir=cache, revision=revision)
    paths = [repository.download(name, meter.advance, cache_dir=cache) for name in download.names]
    meter.finish()
    return paths[0].parent


def pending(source: Source, revision: str | None = None, download_dir: Source | None = None) -> Download | None:
    """What `resolve` would download, if anything."""
    return None if local_folder(source, revision, download_dir) else _survey(str(source), revision, download_dir)


def catalog(source: Source, revision: str | None = None, download_dir: Source | None = None) -> Catalog:
    """A model's checked description. For one on the Hub, only the config and the headers are fetched."""
    from ds4mlx.checkpoint.repository import Repository

    folder = local_folder(source, revision, download_dir)
    return Catalog(Folder(folder) if folder else Repository(str(source), revision))


def local_folder(source: Source, revision: str | None = None, download_dir: Source | None = None) -> Path | None:
    """The path that `source` is, or a Hub id's finished download. None for a Hub id that has none."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A model is a folder, a Hub id or 'demo', not {source!r}.")
    path = as_path(source)
    if source == "demo" and not os.path.lexists(path):
        return DEMO
    if not (isinstance(source, str) and _HUB_ID.fullmatch(source)) or os.path.lexists(path):
        if revision is not None and path.exists():
            raise InputError(f"{source} is a folder, and a revision applies only to a Hub id. Leave it out.")
        return path
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    for cache in dict.fromkeys([_cache(download_dir), _cache(None)]):
        try:
            config = try_to_load_from_cache(source, CONFIG, cache, revision)
        except HFValidationError:
            return path
        if isinstance(config, str) and _is_whole(Folder(Path(config).parent)):
            return Path(config).parent
    if path.parent.is_dir():
        raise CheckpointError(
            f"There is no folder {path.name} in {path.parent.absolute()}. Check the path. "
            "If you meant the Hub's model of that name, run this from another folder."
        )
    return None


def _cache(download_dir: Source | None) -> Path:
    """Laid out as huggingface_hub's own, so that what `hf download` or mlx-lm fetched is not fetched again."""
    from huggingface_hub import constants

    return as_path(download_dir or constants.HF_HUB_CACHE).absolute()


def _shards(files: Files) -> list[str]:
    return shard_names(files, Config.from_dict(files.config(), files.where(CONFIG)), files.index())


def _is_whole(folder: Folder) -> bool:
    listed = INDEX in folder.names or "model.safetensors" in folder.names
    return listed and {TOKENIZER, *_shards(folder)} <= set(folder.names)


def _survey(name: str, revision: str | None, download_dir: Source | None) -> Download:
    from huggingface_hub.file_download import repo_folder_name

    from ds4mlx.checkpoint.repository import Repository

    repository, cache = Repository(name, revision), _cache(download_dir)
    shards = _shards(repository)
    repository.require([TOKENIZER, *shards])
    names = [*(name for name in (CONFIG, INDEX, *COMPANIONS) if name in repository.names), *shards]
    storage = cache / repo_folder_name(repo_id=name, repo_type="model")

    def is_here(file: str) -> bool:  # a blob outlives its commit: an edit to the model card does not restart anything
        blob = storage / "blobs" / repository.digests.get(file, file)
        return blob.exists() or (storage / "snapshots" / str(repository.commit) / file).exists()

    sizes = {file: repository.shard(file).size for file in names}
    missing = sum(size for file, size in sizes.items() if not is_here(file))
    return Download(repository, cache, names, sum(sizes.values()), missing, free_bytes(cache))

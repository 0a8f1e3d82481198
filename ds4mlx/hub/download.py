"""Which of a repository's files are fetched, to where, and in what order."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.disk import Meter, ProgressCallback, free_bytes, require_space
from ds4mlx.checkpoint.files import CONFIG, TOKENIZER
from ds4mlx.checkpoint.manifest import Manifest
from ds4mlx.errors import DownloadError, ResourceError
from ds4mlx.files import PathLike, as_path
from ds4mlx.hub import lookup
from ds4mlx.hub.names import HubModel
from ds4mlx.hub.partial import PartialFile
from ds4mlx.hub.remote import RemoteFile
from ds4mlx.hub.repository import Repository
from ds4mlx.hub.stores import CacheStore, Store, disk_bytes


class Download:
    """The files to fetch from a repository into a store. Making one changes nothing on disk.

    `is_chosen` says that the user has just named the place.
    """

    def __init__(self, repository: Repository, store: Store, names: list[str], *, is_chosen: bool = False) -> None:
        self.repository = repository
        self.store = store
        self.is_chosen = is_chosen
        self.files = [repository.files[name] for name in names]
        self.total_bytes = sum(file.size for file in self.files)
        self.missing_bytes = self._count_missing()
        self.free_bytes = free_bytes(store.path)

    @classmethod
    def of_model(cls, model: HubModel, store: Store, *, is_chosen: bool) -> Download:
        """All that ds4mlx uses of a model."""
        lookup.require_connected(model, store, is_chosen=is_chosen)
        repository = Repository(model)
        manifest = Manifest(repository)
        repository.require([TOKENIZER, *manifest.shards])
        return cls(repository, store, manifest.downloads(), is_chosen=is_chosen)

    @classmethod
    def plan(cls, model: HubModel, download_dir: PathLike | None = None) -> Download:
        """Into `download_dir`; or else where the model has begun, where the user last chose, or the Hub's cache."""
        if download_dir:
            return cls.of_model(model, CacheStore(as_path(download_dir).absolute(), model.id), is_chosen=True)
        if begun := [store for store in lookup.stores(model.id) if store.path.is_dir()]:
            return cls.of_model(model, max(begun, key=lambda store: disk_bytes(store.path)), is_chosen=False)
        cache = lookup.caches()[0]
        if cache != lookup.default_cache() and not cache.is_dir():
            raise DownloadError(
                f"Your models are kept in {cache}, which is not there now. "
                "Connect its disk, or choose another folder with --download-dir."
            )
        return cls.of_model(model, CacheStore(cache, model.id), is_chosen=False)

    @cached_property
    def catalog(self) -> Catalog:
        """The model's checked headers, read from the Hub."""
        return Catalog(self.repository)

    def check(self) -> Catalog:
        """Refuses a model that does not fit the disk or would not load, before hours are spent on it."""
        self.require_space()
        return self.catalog

    @property
    def fits(self) -> bool:
        return self.missing_bytes <= self.free_bytes

    def run(self, progress: ProgressCallback | None = None) -> Path:
        try:
            with self.store.locked(wait=True):
                self._delete_remnants()
                self.missing_bytes = self._count_missing()  # another run may have done some of it meanwhile
                self.require_space()
                meter = Meter("Downloading", self.total_bytes, progress, self.total_bytes - self.missing_bytes)
                for file in self.files:
                    self._fetch(file, meter)
                    if file.name == CONFIG:
                        self.store.begin(self.repository)
                folder = self.store.finish(self.repository, self.files)
        except OSError as error:
            raise ResourceError(
                f"Cannot write to {self.store.path}: {error.strerror or error}. Put that right and run this again."
            ) from error
        meter.finish()
        return folder

    def require_space(self) -> None:
        remedy = "choose another disk with `ds4mlx pull --to` or --download-dir"
        require_space(self.store.path, self.missing_bytes, f"Downloading {self.store.id}", remedy)

    def _fetch(self, file: RemoteFile, meter: Meter) -> None:
        with self.store.blob_lock(file):
            if not self.store.has(file, self.repository.commit):
                self.repository.download(file.name, self.store.blobs / file.digest, meter.advance)

    def _count_missing(self) -> int:
        absent = {file.digest: file for file in self.files if not self.store.has(file, self.repository.commit)}
        partials = (PartialFile(self.store.blobs / file.digest, file.size) for file in absent.values())
        return sum(partial.size - partial.written_bytes for partial in partials)

    def _delete_remnants(self) -> None:
        """Deletes the partial files that nothing will continue, such as those of a killed `hf download`."""
        for file in self.files:
            with self.store.blob_lock(file):
                remnants = set(self.store.blobs.glob(f"{file.digest}*.incomplete"))
                if remnants and not self.store.has(file, self.repository.commit):
                    partial = PartialFile(self.store.blobs / file.digest, file.size)
                    remnants -= {partial.data_path, partial.journal_path}
                for remnant in remnants:
                    remnant.unlink()

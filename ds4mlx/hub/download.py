"""Which of a repository's files are fetched, to where, and in what order."""

from __future__ import annotations

import logging
from collections.abc import Callable

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.disk import Meter, ProgressCallback, free_bytes, require_space
from ds4mlx.checkpoint.files import CONFIG, TOKENIZER, Folder
from ds4mlx.checkpoint.manifest import Manifest
from ds4mlx.errors import ResourceError
from ds4mlx.files import PathLike, as_path
from ds4mlx.hub import lookup
from ds4mlx.hub.lookup import Located
from ds4mlx.hub.names import HubModel, parse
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

    @property
    def fits(self) -> bool:
        return self.missing_bytes <= self.free_bytes

    def run(self, progress: ProgressCallback | None = None) -> Located:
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
        return Located(folder, self.store.id)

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


def resolve(
    source: PathLike,
    revision: str | None = None,
    download_dir: PathLike | None = None,
    progress: ProgressCallback | None = None,
    check: Callable[[Catalog], object] = id,
) -> Located:
    """The model on this machine, downloaded first if need be and if `check` raises nothing."""
    found = find(source, revision, download_dir)
    if isinstance(found, Located):
        return found
    download = pending(found, download_dir)
    download.require_space()
    check(Catalog(download.repository))  # refuse a model that would not load before spending hours on it
    return download.run(progress)


def find(source: PathLike, revision: str | None = None, download_dir: PathLike | None = None) -> Located | HubModel:
    """`locate`, with a notice if an older release stands in for the current one."""
    found = lookup.locate(source, revision, download_dir)
    wanted = parse(source, revision)
    if isinstance(wanted, HubModel) and found.id != wanted.id:
        notice = "Using %s, which is already here. `ds4mlx pull %s` downloads the current release, %s."
        logging.getLogger("ds4mlx").warning(notice, found.id, source, wanted.id)
    return found


def pending(model: HubModel, download_dir: PathLike | None = None) -> Download:
    """The download into `download_dir`. Without one, it goes on wherever it has begun, or else in the Hub's cache."""
    if download_dir:
        return Download.of_model(model, CacheStore(as_path(download_dir).absolute(), model.id), is_chosen=True)
    store = begun(model) or CacheStore(lookup.default_cache(), model.id)
    return Download.of_model(model, store, is_chosen=False)


def begun(model: HubModel) -> Store | None:
    """The place that holds the most of a model, if any holds some."""
    present = [store for store in lookup.stores(model.id) if store.path.is_dir()]
    return max(present, key=lambda store: disk_bytes(store.path), default=None)


def catalog(source: PathLike, revision: str | None = None, download_dir: PathLike | None = None) -> Catalog:
    """A model's checked description. For one on the Hub, only the config and the headers are fetched."""
    found = find(source, revision, download_dir)
    return Catalog(Folder(found.folder) if isinstance(found, Located) else Repository(found))

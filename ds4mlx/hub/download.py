"""Which of a repository's files are fetched, from where, and to where."""

from __future__ import annotations

import logging
from functools import cached_property
from pathlib import Path

from ds4mlx.checkpoint import integrity
from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.disk import Meter, ProgressCallback, free_bytes, require_space
from ds4mlx.checkpoint.files import CONFIG, TOKENIZER
from ds4mlx.checkpoint.manifest import Manifest
from ds4mlx.errors import DownloadError, ResourceError
from ds4mlx.files import PathLike, as_path
from ds4mlx.hub import inventory
from ds4mlx.hub.names import HubModel
from ds4mlx.hub.repository import RemoteFile, Repository
from ds4mlx.hub.stores import CacheStore, Store, disk_bytes
from ds4mlx.hub.transfer import PartialFile, fetch_file


class Download:
    """The files of a Hub model that a store is to hold. Making one changes nothing on disk.

    `is_chosen` says that the user has just named the place.
    """

    def __init__(self, model: HubModel, store: Store, *, is_chosen: bool = False) -> None:
        inventory.require_connected(model, store, is_chosen=is_chosen)
        self.repository = Repository(model)
        self.store = store
        self.is_chosen = is_chosen
        manifest = Manifest(self.repository)
        self.repository.require([TOKENIZER, *manifest.shards])
        names = self.mirror_names if store.is_mirror else manifest.downloads()
        self.files = [self.repository.files[name] for name in names]
        self.total_bytes = sum(file.size for file in self.files)
        self.free_bytes = free_bytes(store.path)
        self._other_stores = [other for other in inventory.stores(model.id) if other.path != store.path]
        self._count_missing()

    @classmethod
    def plan(cls, model: HubModel, download_dir: PathLike | None = None) -> Download:
        """The download into `download_dir`, or else into the best place for the model.

        That is the copy that commands use, or the largest that was begun, or the last chosen cache, or the Hub's own.
        """
        if download_dir:
            return cls(model, CacheStore(as_path(download_dir).absolute(), model.id), is_chosen=True)
        begun = [store for store in inventory.stores(model.id) if store.has_place_for(model.revision)]
        if whole := [store for store in begun if inventory.whole_folder(store, model.revision)]:
            return cls(model, whole[0])
        if begun:
            return cls(model, max(begun, key=lambda store: disk_bytes(store.path)))
        cache = inventory.caches()[0]
        if cache != inventory.default_cache() and not cache.is_dir():
            raise DownloadError(
                f"Your models are kept in {cache}, which is not there now. "
                "Connect its disk, or choose another folder with --download-dir."
            )
        return cls(model, CacheStore(cache, model.id))

    @cached_property
    def catalog(self) -> Catalog:
        """The model's checked headers, read from the Hub."""
        return Catalog(self.repository)

    @property
    def mirror_names(self) -> list[str]:
        """The files that a mirror needs."""
        return [CONFIG, *sorted(map(self.repository.name_of, self.catalog.expert_shards))]

    @property
    def fits(self) -> bool:
        return self.missing_bytes <= self.free_bytes

    def check(self) -> Catalog:
        """Refuses a model that does not fit the disk or would not load, before hours are spent on it."""
        self._require_space()
        return self.catalog

    def run(self, progress: ProgressCallback | None = None, *, reread: bool = False) -> Path:
        """Fetches the files that are missing or damaged, and returns the model's folder.

        A file that is there already is hashed if it has changed since it was last hashed, or with `reread`.
        """
        try:
            with self.store.locked():
                self._delete_damaged(progress, reread)
                self._delete_remnants()
                self._count_missing()  # another run may have done some of it meanwhile
                self._require_space()
                stage = "Copying" if 0 < self.missing_bytes == self.copied_bytes else "Downloading"
                meter = Meter(stage, self.total_bytes, progress, self.total_bytes - self.missing_bytes)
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

    def _require_space(self) -> None:
        remedy = "choose another disk with `ds4mlx pull --to` or --download-dir"
        require_space(self.store.path, self.missing_bytes, f"Downloading {self.store.id}", remedy)

    def _held(self, file: RemoteFile) -> list[Path]:
        return self.store.copies(file, self.repository.commit)

    def _local_copy(self, file: RemoteFile) -> Path | None:
        """The same file in another store on this machine."""
        return next((path for store in self._other_stores for path in store.copies(file, self.repository.commit)), None)

    def _partial(self, file: RemoteFile) -> PartialFile:
        return PartialFile(self.store.blobs / file.digest, file.size)

    def _fetch(self, file: RemoteFile, meter: Meter) -> None:
        with self.store.blob_lock(file):
            if not self._held(file):
                blob = self.store.blobs / file.digest
                fetch_file(self.repository, file.name, blob, meter.advance, self._local_copy(file))

    def _count_missing(self) -> None:
        """Counts the bytes that the store lacks, and how many of them can be copied from elsewhere on this machine."""
        absent = {file.digest: file for file in self.files if not self._held(file)}
        lacking = {file: file.size - self._partial(file).written_bytes for file in absent.values()}
        self.missing_bytes = sum(lacking.values())
        self.copied_bytes = sum(count for file, count in lacking.items() if self._local_copy(file))

    def _delete_damaged(self, progress: ProgressCallback | None, reread: bool) -> None:
        folder = self.store.path
        held = {path.relative_to(folder).as_posix(): file for file in self.files for path in self._held(file)}
        expected = {place: file.digest for place, file in held.items()}
        damaged = integrity.mismatches(folder, expected, progress, reread=reread)
        for name in sorted({held[place].name for place in damaged}):
            logging.getLogger("ds4mlx").warning("%s is damaged, and is fetched again.", name)
        for place in damaged:
            (folder / place).unlink()

    def _delete_remnants(self) -> None:
        """Deletes the partial files that nothing will continue, such as those of a killed `hf download`."""
        for file in self.files:
            with self.store.blob_lock(file):
                remnants = set(self.store.blobs.glob(f"{file.digest}*.incomplete"))
                if remnants and not self._held(file):
                    partial = self._partial(file)
                    remnants -= {partial.data_path, partial.journal_path}
                for remnant in remnants:
                    remnant.unlink()

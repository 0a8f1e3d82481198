"""A model in a folder: its checked catalog, and the threads that read from it."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.identity import fingerprint, identity, identity_v1, vision_identity
from ds4mlx.checkpoint.threads import DaemonThreadPool

_THREADS = 16  # an SSD needs about this many reads in flight to reach its speed


class Checkpoint(Catalog):
    """A model's folder, open for reading. Opening one reads and checks the config and all headers, and no weight."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        files = Folder(Path(folder))
        super().__init__(files)
        self.folder = files.path
        self.fingerprint = fingerprint(files, self.file_names)
        self.threads = DaemonThreadPool(_THREADS, "ds4mlx-read")

    @cached_property
    def identity(self) -> str:
        """The digest that tells this model from others."""
        return identity(self, self.threads)

    @cached_property
    def identity_v1(self) -> str:
        """The digest by which a conversion of ds4mlx 0.1 names its source."""
        return identity_v1(self, self.threads)

    @property
    def vision_identity(self) -> str | None:
        """The digest that tells its vision tower from others."""
        return vision_identity(self, self.threads)

    def close(self) -> None:
        """Drops the reads that have not begun, and waits for the others."""
        self.threads.shutdown(cancel_futures=True)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

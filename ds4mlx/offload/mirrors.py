"""Mirrors: other copies of a model's folder, on other disks, that share the reads of streamed experts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.disk import ProgressCallback
from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.integrity import sha256_of
from ds4mlx.checkpoint.shard import Shard
from ds4mlx.errors import CheckpointError, InputError


class Mirror(NamedTuple):
    """A checked copy of the files that hold a model's routed experts."""

    folder: Path
    shards: Mapping[Shard, Shard]  # its copy of each of the model's

    def is_available(self) -> bool:
        """Whether every file can be opened, and is as it was when it was checked."""
        try:
            for shard in self.shards.values():
                shard.open()
        except CheckpointError:
            return False
        return True


def open_mirrors(catalog: Catalog, folders: Sequence[Path], progress: ProgressCallback | None = None) -> list[Mirror]:
    """Checks each folder against the model, or raises an error that names the first file that differs.

    Both copies of a file are hashed, unless `pull`, `convert` or an earlier start has hashed them as they are now.
    """
    if not folders:
        return []
    originals = {catalog.files.name_of(shard): shard for shard in catalog.expert_shards}
    mirrors: list[Mirror] = []
    for folder in folders:
        mirror = _open_mirror(folder, originals)
        if all(copy.path.samefile(original.path) for original, copy in mirror.shards.items()):
            raise _no_copy(folder, "has the files of the model's own folder, or links to them")
        if any(folder.samefile(other.folder) for other in mirrors):
            raise _no_copy(folder, "is named twice")
        digests = sha256_of([shard.path for pair in mirror.shards.items() for shard in pair], progress)
        for original, copy in mirror.shards.items():
            if digests[copy.path] != digests[original.path]:
                raise _refusal(folder, f"its {catalog.files.name_of(original)} holds other bytes than the model's")
        mirrors.append(mirror)
    return mirrors


def _open_mirror(folder: Path, originals: Mapping[str, Shard]) -> Mirror:
    files = Folder(folder)
    shards = {}
    for name, original in sorted(originals.items()):
        if name not in files.names:
            raise _refusal(folder, f"it has no {name}")
        copy = files.shard(name)
        if copy.size != original.size:
            raise _refusal(folder, f"its {name} has {copy.size:,} bytes, and the model's has {original.size:,}")
        shards[original] = copy
    return Mirror(folder, shards)


def _refusal(folder: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"The mirror {folder} is not a copy of this model: {reason}. `ds4mlx pull --verify FOLDER` mends a damaged "
        "copy, and `ds4mlx pull MODEL --to FOLDER --mirror` makes a new one."
    )


def _no_copy(folder: Path, reason: str) -> InputError:
    return InputError(f"The mirror {folder} {reason}. A mirror is another copy, on another disk.")

"""Mirrors: other copies of a model's folder, on other disks, that share the reads of streamed experts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.files import Folder
from ds4mlx.checkpoint.shard import Shard
from ds4mlx.errors import CheckpointError, InputError

_SAMPLES = 64  # of each file, evenly spaced from its first byte to its last
_SAMPLE_BYTES = 1 << 16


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


def open_mirrors(catalog: Catalog, folders: Sequence[Path]) -> list[Mirror]:
    """Check each folder against the model, or raise an error that names the first file that differs."""
    if not folders:
        return []
    experts = (expert for layer in catalog.experts.values() for expert in layer)
    shards = {part.shard for expert in experts for matrix in expert for part in matrix.parts}
    originals = {catalog.files.name_of(shard): shard for shard in shards}
    mirrors: list[Mirror] = []
    for folder in folders:
        mirror = _open_mirror(folder, originals)
        if all(copy.path.samefile(original.path) for original, copy in mirror.shards.items()):
            raise _no_copy(folder, "has the files of the model's own folder, or links to them")
        if any(folder.samefile(other.folder) for other in mirrors):
            raise _no_copy(folder, "is named twice")
        mirrors.append(mirror)
    return mirrors


def _open_mirror(folder: Path, originals: Mapping[str, Shard]) -> Mirror:
    """Compare sizes and samples. Reading all of both copies would take minutes at every start."""
    files = Folder(folder)
    shards = {}
    for name, original in sorted(originals.items()):
        if name not in files.names:
            raise _refusal(folder, f"it has no {name}")
        copy = files.shard(name)
        if copy.size != original.size:
            raise _refusal(folder, f"its {name} has {copy.size:,} bytes, and the model's has {original.size:,}")
        if _samples(copy) != _samples(original):
            raise _refusal(folder, f"its {name} holds other bytes than the model's")
        shards[original] = copy
    return Mirror(folder, shards)


def _samples(shard: Shard) -> bytes:
    if shard.size <= _SAMPLES * _SAMPLE_BYTES:
        return shard.open().gather([0], shard.size)
    offsets = [(shard.size - _SAMPLE_BYTES) * index // (_SAMPLES - 1) for index in range(_SAMPLES)]
    return shard.open().gather(offsets, _SAMPLE_BYTES)


def _refusal(folder: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"The mirror {folder} is not a copy of this model: {reason}. Copy the model's folder there again "
        "(`cp -RL` follows the links in the Hub's cache), or leave the mirror out."
    )


def _no_copy(folder: Path, reason: str) -> InputError:
    return InputError(f"The mirror {folder} {reason}. A mirror is another copy, on another disk.")

"""The speed at which a model's disks give experts, for `plan`, `bench` and `doctor`."""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import dataclass

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.files import Folder
from ds4mlx.offload.loader import ExpertLoader
from ds4mlx.offload.timing import time_reads

SAMPLE_BYTES = 10**9


@dataclass(frozen=True)
class Disks:
    """The speed of a model's disk and its mirrors together, in bytes a second."""

    one_miss: float  # reading one expert at a time
    many_misses: float
    shares: dict[str, float]  # of the bytes, by folder


def can_time_disks(catalog: Catalog) -> bool:
    """Whether the model is on this machine, and large enough that reading it times the disk and not Python."""
    nbytes = sum(len(layer) * layer[0].nbytes for layer in catalog.experts.values())
    return isinstance(catalog.files, Folder) and nbytes >= SAMPLE_BYTES


def time_disks(catalog: Catalog, loader: ExpertLoader | None = None) -> Disks:
    """Read random experts through an engine's idle `loader`, or else from the model's disk, past the file cache."""
    assert isinstance(catalog.files, Folder)
    experts = [expert for layer in catalog.experts.values() for expert in layer]
    with ExitStack() as held:
        loader = loader or held.enter_context(closing(ExpertLoader(page_cache=False)))
        one = time_reads(experts, loader, at_once=1, nbytes=SAMPLE_BYTES // 4)
        many = time_reads(experts, loader, nbytes=SAMPLE_BYTES)
        folders = [disk.mirror.folder if disk.mirror else catalog.files.path for disk in loader.disks]
    shares = {str(folder): nbytes / many.nbytes for folder, nbytes in zip(folders, many.by_disk, strict=True)}
    return Disks(one.bytes_per_second, many.bytes_per_second, shares)

"""How fast the model's disk gives what decoding waits for: whole experts, many at once, from all over the files."""

import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.stored import StoredExpert
from ds4mlx.offload.slots import THREADS
from ds4mlx.tools.doctor.check import Check
from ds4mlx.units import format_bytes

SAMPLE_BYTES = 2 * 10**9

_SLOW = 1.5e9  # bytes a second: under any Mac's own SSD, and over USB 3.2's 10 Gbit/s
_LEAST_JUDGED = 10**8  # bytes: a smaller sample times Python and not the disk


def check_disk(catalog: Catalog) -> Iterator[Check]:
    """Reads past the file cache. The sample is new each time, as macOS still serves what that cache already holds."""
    experts = [expert for layer in catalog.experts.values() for expert in layer]
    sample = random.sample(experts, min(len(experts), 1 + SAMPLE_BYTES // experts[0].nbytes))
    started = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as threads:
        nbytes = sum(threads.map(_read, sample))
    speed = nbytes / (time.perf_counter() - started)
    detail = f"{format_bytes(speed)}/s over {format_bytes(nbytes)} of experts"
    figures = {"bytes_per_second": speed, "bytes": nbytes}
    if nbytes >= _LEAST_JUDGED and speed < _SLOW:
        yield Check("disk", "warning", f"{detail}; use the internal SSD or a Thunderbolt one", figures)
    else:
        yield Check("disk", "ok", detail, figures)


def _read(expert: StoredExpert) -> int:
    tensors = [tensor for matrix in expert for tensor in matrix.parts]
    for tensor in tensors:
        tensor.into(np.empty(tensor.nbytes, np.uint8)).run(False)
    return sum(tensor.nbytes for tensor in tensors)

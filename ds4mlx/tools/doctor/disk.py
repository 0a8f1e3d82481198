"""How fast the model's disk gives what decoding waits for: whole experts, many at once, from all over the files."""

from collections.abc import Iterator
from contextlib import closing

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.offload.loader import ExpertLoader
from ds4mlx.offload.timing import time_reads
from ds4mlx.tools.doctor.check import Check
from ds4mlx.units import format_bytes

_SLOW = 1.5e9  # bytes a second: under any Mac's own SSD, and over USB 3.2's 10 Gbit/s
_LEAST_JUDGED = 10**8  # bytes: a smaller sample times Python and not the disk


def check_disk(catalog: Catalog) -> Iterator[Check]:
    """Reads past the file cache."""
    with closing(ExpertLoader(page_cache=False)) as loader:
        timing = time_reads([expert for layer in catalog.experts.values() for expert in layer], loader)
    speed = timing.bytes_per_second
    detail = f"{format_bytes(speed)}/s over {format_bytes(timing.nbytes)} of experts"
    figures = {"bytes_per_second": speed, "bytes": timing.nbytes}
    if timing.nbytes >= _LEAST_JUDGED and speed < _SLOW:
        yield Check("disk", "warning", f"{detail}; use the internal SSD or a Thunderbolt one", figures)
    else:
        yield Check("disk", "ok", detail, figures)

"""What Apple's chips, and the SSDs that come with them, can sustain."""

from __future__ import annotations

import re
from typing import NamedTuple

from ds4mlx.errors import InputError

# Apple's figures for the larger version of each chip: the memory's GB/s, and the GPU's cores.
_DATA_SHEET = {
    **{"M1": (68, 8), "M1 Pro": (200, 16), "M1 Max": (400, 32), "M1 Ultra": (800, 64)},
    **{"M2": (100, 10), "M2 Pro": (200, 19), "M2 Max": (400, 38), "M2 Ultra": (800, 76)},
    **{"M3": (100, 10), "M3 Pro": (150, 18), "M3 Max": (400, 40), "M3 Ultra": (819, 80)},
    **{"M4": (120, 10), "M4 Pro": (273, 20), "M4 Max": (546, 40)},
    **{"M5": (153, 10), "M5 Pro": (307, 20), "M5 Max": (614, 40), "M5 Ultra": (1200, 80)},
}
# The GFLOP/s that a core sustains in prefill: about 70% of its peak, or on an M5 what other runners' prefill implies.
_CORE_GFLOPS = {"M1": 220, "M2": 250, "M3": 250, "M4": 280, "M5": 750}
_FAST_SSDS = "M5 Pro", "M5 Max", "M5 Ultra"
_NAME = re.compile(r"(?:apple\s+)?(?<![\w.])(M\d+)(?:[\s-]*(Pro|Max|Ultra))?\b", re.IGNORECASE)


class Chip(NamedTuple):
    """A chip and its Mac's SSD."""

    name: str
    bandwidth: float  # bytes a second that the GPU reads from memory
    ssd: float  # bytes a second
    flops: float  # floating-point operations a second, in large matrix products


def _chip(name: str) -> Chip:
    gigabytes_a_second, cores = _DATA_SHEET[name]
    # Others have measured 705 GB/s of an M3 Ultra's 819. The share for the smaller chips is an assumption.
    sustained = 0.86 if name.endswith("Ultra") else 0.9
    ssd = 13.5e9 if name in _FAST_SSDS else 6.5e9
    return Chip(f"Apple {name}", sustained * gigabytes_a_second * 1e9, ssd, cores * _CORE_GFLOPS[name[:2]] * 1e9)


CHIPS = {chip.name: chip for chip in map(_chip, _DATA_SHEET)}
"""By the name that Metal gives, such as "Apple M3 Ultra"."""


def usual_chip(memory: int) -> Chip:
    """One that is sold with this much memory."""
    return CHIPS["Apple M3 Ultra" if memory > 140e9 else "Apple M4 Max"]


def split_chip(mac: str) -> tuple[str, str]:
    """The chip's name, if any, in text such as "M5 Max 128GB", and the rest of the text."""
    if not (match := _NAME.search(mac)):
        return "", mac
    name = f"Apple {match[1]} {match[2] or ''}".title().strip()
    if name not in CHIPS:
        raise InputError(f"The speed of an {name} is not known here. Give only the Mac's memory, as in 128GB.")
    if not (rest := mac.replace(match[0], "").strip(" ,")):
        raise InputError(f"Give the Mac's memory too, as in '{mac} 128GB'.")
    return name, rest

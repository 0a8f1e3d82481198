"""The limits of a Mac with a given amount of memory."""

import re
from dataclasses import dataclass

_GIB = 1 << 30
_WORKING_SET_SHARES = {256: 0.87, 128: 0.84, 64: 0.81, 36: 0.75, 0: 2 / 3}  # from each size in GiB up
_CHIPS = {  # by whether it is an M5, and whether it is an Ultra
    (False, False): ("Apple M4 Max", "applegpu_g16s"),
    (False, True): ("Apple M3 Ultra", "applegpu_g15d"),
    (True, False): ("Apple M5 Max", "applegpu_g17s"),
    (True, True): ("Apple M5 Ultra", "applegpu_g17d"),
}


@dataclass(frozen=True)
class Device:
    """What `mx.device_info()` reports, under the same names."""

    device_name: str
    architecture: str
    memory_size: int
    max_recommended_working_set_size: int
    max_buffer_length: int
    resource_limit: int = 499_000

    @classmethod
    def with_memory(cls, memory: int | str, working_set: int | None = None, m5: bool = False) -> "Device":
        """`memory` is in bytes, or as Apple writes it: "64GB" is 64 GiB. The shares are those that owners report."""
        if isinstance(memory, str):
            match = re.fullmatch(r"\s*([1-9]\d{0,3})\s*Gi?B?\s*", memory, re.IGNORECASE)
            if not match:
                raise ValueError(f"{memory!r} is not a Mac's memory. Write it like 64GB.")
            memory = int(match[1]) * _GIB
        chip = _CHIPS[m5, memory > 128 * _GIB]
        share = next(share for least, share in _WORKING_SET_SHARES.items() if memory >= least * _GIB)
        return cls(*chip, memory, working_set or int(share * memory), int(0.61 * memory))

"""How much memory a model may take."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, replace
from numbers import Real

import mlx.core as mx

from ds4mlx.errors import InputError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(I?)B?|B)?\s*", re.IGNORECASE)
_LEFT_TO_MACOS = 8 << 30
_CPU_BUFFER = 1 << 32  # MLX's CPU products index a stack with 31 bits, and no weight array has items under 2 bytes


@dataclass(frozen=True)
class Budget:
    bytes: int
    physical: int  # the machine's memory
    buffer: int  # the largest array that it allows
    gpu: bool
    chip: str = ""
    asked: int = 0  # if that was more than can be given

    @classmethod
    def here(cls, memory: int | str | None = None) -> Budget:
        """`memory`, as far as this machine can give it. On a Mac the limit is the GPU's working set."""
        if mx.default_device() == mx.gpu:
            info = mx.device_info()
            limit = int(info["max_recommended_working_set_size"])
            physical = int(info["memory_size"])
            most = default = cls(limit, physical, int(info["max_buffer_length"]), True, str(info["device_name"]))
        else:
            physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            most = cls(physical, physical, _CPU_BUFFER, False)
            default = replace(most, bytes=physical * 4 // 5)
        if memory is None:
            return default
        asked = parse_size(memory)
        return replace(most, bytes=asked) if asked <= most.bytes else replace(default, asked=asked)

    @classmethod
    def of_mac(cls, size: int | str) -> Budget:
        """The default of a Mac that is sold as having this much memory. Apple's GB are GiB."""
        physical = parse_size(size)
        physical = physical if physical % 2**30 == 0 else int(physical / 1e9 * 2**30)
        return cls(int(physical * (0.75 if physical < 200e9 else 0.81)), physical, int(0.61 * physical), True)

    @classmethod
    def supposed(cls, memory: int | str | None = None) -> Budget:
        """Like `here`, but more than this machine has is taken to be the budget of a larger Mac."""
        budget = cls.here(memory)
        return (
            cls(budget.asked, budget.asked, int(0.61 * budget.asked), True)
            if budget.asked > budget.physical
            else budget
        )

    @property
    def raisable(self) -> int:
        """What the GPU's limit could safely be raised to."""
        return max(self.bytes, self.physical - max(_LEFT_TO_MACOS, self.physical // 20)) if self.gpu else self.bytes

    def sysctl(self, wanted: int) -> str:
        return f"sudo sysctl iogpu.wired_limit_mb={math.ceil(min(wanted, self.raisable) / 2**20)}"


def parse_size(size: int | str) -> int:
    """Bytes, from a number of them or from text such as "96GB" (10**9) or "96 GiB"."""
    value = 0.0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        value = float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index((match[2] or " ").upper())
    elif isinstance(size, Real) and not isinstance(size, bool):
        value = float(size)
    if not 1 <= value < math.inf:
        raise InputError(f"{size!r} is not a size of memory. Write it like 96GB or 96GiB, or as a number of bytes.")
    if value < 4096:
        raise InputError(f"A memory of {size} would be that many bytes. Add a unit, as in {value:.0f}GB.")
    return round(value)


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"

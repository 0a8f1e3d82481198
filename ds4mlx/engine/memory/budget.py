"""How much memory a model may take."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, replace
from numbers import Real

import mlx.core as mx

from ds4mlx.engine.machine import on_metal
from ds4mlx.engine.memory.chips import split_chip
from ds4mlx.errors import InputError
from ds4mlx.units import format_bytes

USABLE_SHARE = 0.95
"""Of the GPU's working set. Above it, MLX empties its buffer cache at every miss, and each token allocates afresh."""

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(I?)B?|B)?\s*", re.IGNORECASE)
# The GPU's share of a Mac's memory, from each size in GiB up. Owners report these for 64, 128 and 256 GB. For smaller
# Macs, and on macOS 15, about three quarters is usual.
_WORKING_SET_SHARES = {256: 0.87, 128: 0.84, 64: 0.81, 0: 0.75}
_LEFT_TO_MACOS = 8 << 30
_CPU_BUFFER = 1 << 32  # MLX's CPU products index a stack with 31 bits, and no weight array has items under 2 bytes


@dataclass(frozen=True)
class Budget:
    """The memory that a plan may use, and the limits of the machine that gives it."""

    bytes: int
    physical: int  # the machine's memory
    buffer: int  # the largest array that it allows
    gpu: bool  # a Mac's, through Metal
    chip: str = ""
    asked: int = 0  # if that was more than can be given
    working_set: int = 0  # what macOS lets the GPU use

    @classmethod
    def here(cls, memory: float | str | None = None) -> Budget:
        """`memory`, as far as this machine can give it. On a Mac the limit is 95% of the GPU's working set."""
        if on_metal():
            info = mx.device_info()
            working_set = int(info["max_recommended_working_set_size"])
            default = cls._of_gpu(working_set, int(info["memory_size"]))
            default = replace(default, buffer=int(info["max_buffer_length"]), chip=str(info["device_name"]))
            most = default.bytes
        else:
            most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            default = cls(most * 4 // 5, most, _CPU_BUFFER, gpu=False)
        if memory is None:
            return default
        asked = parse_size(memory)
        return replace(default, bytes=asked) if asked <= most else replace(default, asked=asked)

    @classmethod
    def of_mac(cls, size: int | str) -> Budget:
        """The default of a Mac that is sold as "128GB", or as "M5 Max 128GB". Apple's GB are GiB."""
        chip = ""
        if isinstance(size, str):
            chip, size = split_chip(size)
        physical = parse_size(size)
        if physical % 2**30:
            physical = int(physical / 1e9 * 2**30)
        share = next(share for least, share in _WORKING_SET_SHARES.items() if physical >= least << 30)
        return replace(cls._of_gpu(int(share * physical), physical), chip=chip)

    @classmethod
    def supposed(cls, memory: int | str | None = None) -> Budget:
        """Like `here`, but more than this machine has is taken to be the budget of a larger Mac."""
        budget = cls.here(memory)
        if budget.asked <= budget.physical:
            return budget
        working_set = math.ceil(budget.asked / USABLE_SHARE)
        return replace(cls._of_gpu(working_set, budget.asked), bytes=budget.asked)

    @classmethod
    def _of_gpu(cls, working_set: int, physical: int) -> Budget:
        return cls(int(USABLE_SHARE * working_set), physical, int(0.61 * physical), gpu=True, working_set=working_set)

    @property
    def description(self) -> str:
        """The budget in words, with the reason where that is the GPU's limit."""
        if self.bytes != int(USABLE_SHARE * self.working_set):
            return format_bytes(self.bytes)
        return (
            f"{format_bytes(self.bytes)}, which is {USABLE_SHARE:.0%} of the GPU's working set of "
            f"{format_bytes(self.working_set)} (above that, MLX stops reusing its buffers)"
        )

    @property
    def raisable(self) -> int:
        """The budget with the GPU's working set raised as far as is safe."""
        if not self.gpu:
            return self.bytes
        working_set = self.physical - max(_LEFT_TO_MACOS, self.physical // 20)
        return max(self.bytes, int(USABLE_SHARE * working_set))

    def raised(self) -> Budget:
        """This Mac's budget after `sysctl(raisable)`."""
        return replace(self, bytes=self.raisable, working_set=math.ceil(self.raisable / USABLE_SHARE))

    def sysctl(self, wanted: int) -> str:
        """The command that raises the budget to `wanted`, or as near to it as is safe."""
        working_set = min(wanted, self.raisable) / USABLE_SHARE
        return f"sudo sysctl iogpu.wired_limit_mb={math.ceil(working_set / 2**20)}"


def parse_size(size: float | str, *, allow_zero: bool = False) -> int:
    """Bytes, from a number of them or from text such as "96GB" (10**9) or "96 GiB"."""
    value, has_unit = math.nan, False
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        value = float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index((match[2] or " ").upper())
        has_unit = bool(match[2])
    elif isinstance(size, Real) and not isinstance(size, bool):
        value = float(size)
    if allow_zero and value == 0:
        return 0
    if not 1 <= value < math.inf:
        raise InputError(f"{size!r} is not a size of memory. Write it like 96GB or 96GiB, or as a number of bytes.")
    if value < 4096 and not has_unit:
        raise InputError(f"A memory of {size} would be that many bytes. Add a unit, as in {value:.0f}GB.")
    return round(value)

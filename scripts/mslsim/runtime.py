"""The Python side of runtime.cpp: memory as a kernel sees it, and one dispatch over it."""

import ctypes
import enum
import re
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .errors import CompileError, KernelError

MAX_THREADGROUP_BYTES = 32768
GUARD_BYTES = 1 << 16
_ONE_DISPATCH = threading.Lock()  # runtime.cpp has one set of fibers for the whole process


class Order(enum.IntEnum):
    """The order in which threadgroups, SIMD groups and lanes take their turns. A GPU promises none."""

    ASCENDING = 0
    DESCENDING = 1
    SHUFFLED = 2


@dataclass(frozen=True)
class Buffer:
    name: str
    data: np.ndarray  # bytes
    written: np.ndarray | None = None  # for an output, a flag for each byte

    @classmethod
    def holding(cls, name: str, values: np.ndarray, written: np.ndarray | None = None) -> "Buffer":
        """An aligned copy with unowned bytes on either side, so that an overrun lands in no other buffer."""
        content = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        block = np.empty(content.size + 2 * GUARD_BYTES, np.uint8)
        data = block[GUARD_BYTES - block.ctypes.data % 256 :][: content.size]
        data[:] = content
        return cls(name, data, written)


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("written", ctypes.c_void_p),
        ("loaded", ctypes.c_size_t),
    )


class Program:
    """A compiled kernel, loaded into this process."""

    def __init__(self, runtime: Path, library: Path) -> None:
        self._dispatch = ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL).sim_dispatch
        self._dispatch.restype = ctypes.c_char_p
        self._library = library
        self._table = (ctypes.c_size_t * 5).in_dll(ctypes.CDLL(str(library)), "sim_kernel")
        if (size := self._table[2] - self._table[1]) > MAX_THREADGROUP_BYTES:
            raise CompileError(f"{size} bytes of threadgroup memory; Metal has {MAX_THREADGROUP_BYTES}")

    def dispatch(
        self, buffers: Sequence[Buffer], grid: Sequence[int], threadgroup: Sequence[int], order: Order
    ) -> dict[str, int]:
        """Runs every thread. Returns the bytes loaded from each buffer."""
        table = (_Buffer * len(buffers))()
        for entry, buffer in zip(table, buffers, strict=True):
            entry.name, entry.data, entry.size = buffer.name.encode(), buffer.data.ctypes.data, buffer.data.size
            entry.written = None if buffer.written is None else buffer.written.ctypes.data
        size3 = ctypes.c_uint32 * 3
        sizes = size3(*grid), size3(*map(min, threadgroup, grid))
        address = ctypes.c_size_t()
        with _ONE_DISPATCH:
            error = self._dispatch(self._table, table, len(table), *sizes, int(order), ctypes.byref(address))
        if error:
            raise KernelError(self._source_line(address.value) + error.decode())
        return {entry.name.decode(): entry.loaded for entry in table}

    def _source_line(self, address: int) -> str:
        frames = subprocess.run(["addr2line", "-ie", self._library, hex(address)], capture_output=True, text=True)
        where = re.search(r"kernel\.metal:\d+", frames.stdout)
        return f"{where[0]}: " if where else ""

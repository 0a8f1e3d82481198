"""The Python side of runtime.cpp: the orders in which it can run threads, and loading a kernel for it."""

import ctypes
import enum
from pathlib import Path

from .errors import CompileError

MAX_THREADGROUP_BYTES = 32768


class Order(enum.IntEnum):
    """The order in which threadgroups, SIMD groups and lanes take their turns. A GPU promises none."""

    ASCENDING = 0
    DESCENDING = 1
    SHUFFLED = 2


def load(runtime: Path, library: Path) -> tuple[int, int]:
    """Loads a compiled kernel for good. Returns the addresses of `sim_dispatch` and of the kernel's table."""
    dispatch = ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL).sim_dispatch
    table = (ctypes.c_size_t * 5).in_dll(ctypes.CDLL(str(library)), "sim_kernel")
    if (size := table[2] - table[1]) > MAX_THREADGROUP_BYTES:
        raise CompileError(f"{size} bytes of threadgroup memory; Metal has {MAX_THREADGROUP_BYTES}")
    return ctypes.cast(dispatch, ctypes.c_void_p).value or 0, ctypes.addressof(table)

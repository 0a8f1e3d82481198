"""Tensors in the released storage formats, drawn chunk by chunk from tables, and their safetensors header."""

import functools
import itertools
import json
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# In the order in which safetensors files store them.
ITEM_BYTES = {"F32": 4, "BF16": 2, "F8_E8M0": 1, "F8_E4M3": 1, "I8": 1}
CHUNK_ITEMS = 1 << 17


@functools.cache
def normal_table(size: int) -> Floats:
    """Evenly spaced quantiles of the standard normal distribution."""
    return np.array([NormalDist().inv_cdf((i + 0.5) / size) for i in range(size)], np.float32)


@functools.cache
def e4m3_table() -> tuple[NDArray[np.uint8], float]:
    """256 roughly normal E4M3 codes, with zeros, subnormals and the largest value; and their RMS."""
    exponent, mantissa = np.divmod(np.arange(127), 8)
    values = np.where(exponent > 0, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    codes = np.abs(normal_table(256)[128:, None] * 152.0 - values).argmin(axis=1)
    codes[:2] = 0, 5
    return np.concatenate([codes, codes | 0x80]).astype(np.uint8), math.sqrt(np.mean(values[codes] ** 2))


E2M1_RMS = math.sqrt(sum(v * v for v in (0, 0.5, 1, 1.5, 2, 3, 4, 6)) / 8)


@functools.cache
def e8m0_table(rms: float) -> NDArray[np.uint8]:
    """256 scale codes, over two or three neighbouring powers of two, whose RMS is close to `rms`."""
    tables = np.floor(math.log2(rms) + np.linspace(-1, 1, 129)[:, None] + np.linspace(-0.75, 0.75, 256))
    best = np.abs(np.mean(4.0**tables, axis=1) - rms * rms).argmin()
    return np.asarray(tables[best] + 127, np.uint8)


def to_bf16(values: Floats) -> NDArray[np.uint16]:
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    items: Callable[[int, int], NDArray[Any]]  # (start, count) of the flattened tensor, in whole rows

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def chunks(self) -> Iterator[NDArray[Any]]:
        total = math.prod(self.shape)
        row = self.shape[-1]
        step = max(1, CHUNK_ITEMS // row) * row
        for start in range(0, total, step):
            values = self.items(start, min(step, total - start))
            yield to_bf16(values) if self.dtype == "BF16" else values


def safetensors_header(tensors: list[Tensor]) -> bytes:
    """All of a file that comes before the tensors' data: the table's length, then the table."""
    ends = itertools.accumulate(t.nbytes for t in tensors)
    entries = {
        t.name: {"dtype": t.dtype, "shape": t.shape, "data_offsets": [end - t.nbytes, end]}
        for t, end in zip(tensors, ends, strict=True)
    }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header

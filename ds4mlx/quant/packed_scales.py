"""A lossless packing of FP4 experts' E8M0 scales, to about a sixth of their size.

Along a row, the released scales nearly always take only two neighbouring values. So each block of 24 becomes one
uint32: the lower value in the top byte, and a bit for each scale below it, the first scale in bit 0. A row's last
block is filled up with its last scale.

A block that has other values is an exception. Its top byte is 255, and its low 24 bits are its index in a table of
whole blocks, which all the matrices of a layer's projection share. So every packed expert has the same size.
"""

from __future__ import annotations

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

BLOCK = 24
MAX_EXCEPTIONS = 1 << BLOCK
"""The most blocks that one table can index. A projection of V4.1-Flash has 6.2 million blocks in all."""

_EXCEPTION = 255
_INDEX_MASK = MAX_EXCEPTIONS - 1
_HEADER_WORDS = 2


def blocks_in(scales: int) -> int:
    """How many words a row of this many scales packs to."""
    return -(-scales // BLOCK)


def expected_exceptions(blocks: int) -> int:
    """For sizing a conversion before its scales are read: at most one block in 64 of V4.1-Flash's is an exception."""
    return -(-blocks // 64)


def pack(scales: NDArray[np.uint8], first_index: int = 0) -> tuple[NDArray[np.uint32], NDArray[np.uint8]]:
    """The words [rows, blocks] of scales [rows, groups], and their exceptions [count, 24], from `first_index` on."""
    rows, groups = scales.shape
    blocks = np.pad(scales, [(0, 0), (0, -groups % BLOCK)], mode="edge").reshape(-1, BLOCK)
    by_place = np.ascontiguousarray(blocks.T)  # NumPy reduces long rows several times as fast as short ones
    bases = by_place.min(axis=0)
    bits = np.packbits(blocks != bases[:, None], bitorder="little").reshape(-1, 3)
    words = np.column_stack([bits, bases]).view("<u4")[:, 0]
    is_exception = (by_place.max(axis=0) - bases > 1) | (bases == _EXCEPTION)
    exceptions = blocks[is_exception]
    assert first_index + len(exceptions) <= MAX_EXCEPTIONS
    words[is_exception] = (_EXCEPTION << BLOCK) + first_index + np.arange(len(exceptions))
    return words.reshape(rows, -1), exceptions


def exception_table(exceptions: NDArray[np.uint8]) -> mx.array:
    """The exceptions [count, 24] as the kernels read them: uint32 words of the count, the blocks, and a spare block.

    An index past the count reads the spare block. So a slot that holds another layer's expert, as one may in a
    self-check, cannot make a kernel read out of bounds.
    """
    header = np.full(_HEADER_WORDS, len(exceptions), np.uint32)
    spare = np.zeros(BLOCK // 4, np.uint32)
    return mx.array(np.concatenate([header, exceptions.reshape(-1).view(np.uint32), spare]))


def unpack(words: mx.array, table: mx.array, groups: int) -> mx.array:
    """The uint8 scales [..., groups] of `words` [..., blocks], whose `exception_table` is `table`."""
    parts = words[..., None].view(mx.uint8)
    bases = parts[..., 3:]
    bits = (parts[..., :3, None] >> mx.arange(8, dtype=mx.uint8)) & 1
    exceptions = table[_HEADER_WORDS:].view(mx.uint8).reshape(-1, BLOCK)
    whole = exceptions[mx.minimum(words & _INDEX_MASK, len(exceptions) - 1)]
    return mx.where(bases == _EXCEPTION, whole, bases + bits.flatten(-2)).flatten(-2)[..., :groups]

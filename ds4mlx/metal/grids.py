"""How many threads a piece of work gets."""

from __future__ import annotations

import math

MOST_THREADS = 256
"""In a threadgroup. Metal allows 1024, but fewer to a kernel that uses many registers, and how few varies by chip."""


def threads_for(items: int) -> int:
    """A threadgroup of whole SIMD groups that gives each item a thread, if it can."""
    return min(32 * math.ceil(items / 32), MOST_THREADS)


def spread(items: int, y: int, z: int = 1) -> tuple[tuple[int, int, int], int]:
    """A Launch's `threadgroups` and `threads` for at least one thread an item along x."""
    threads = threads_for(items)
    return (math.ceil(items / threads), y, z), threads

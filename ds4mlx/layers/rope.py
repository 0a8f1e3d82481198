"""RoPE's angles. They are made on the host, where cos and sin are exact at any position and cost no launch."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ds4mlx.config import RopeSpec


def cos_sin(rope: RopeSpec, positions: NDArray[np.int64]) -> NDArray[np.float32]:
    """[positions, dims]: the cos and the sin of each pair's angle."""
    angles = positions.astype(np.float32)[:, None] * _frequencies(rope)  # a float32 product, as in the reference
    return np.exp(1j * angles.astype(np.float64)).astype(np.complex64).view(np.float32)


@cache
def _frequencies(rope: RopeSpec) -> NDArray[np.float32]:
    dims, theta, yarn = rope
    pairs = np.arange(dims // 2)
    frequencies = theta ** (-2 * pairs / dims)
    if yarn:  # slow pairs are stretched by the factor, fast ones are left, and a ramp joins them

        def pair_with(rotations: float) -> float:
            """The pair that completes this many rotations over the original context."""
            context = yarn.original_max_position_embeddings
            return dims * math.log(context / (2 * math.pi * rotations)) / math.log(theta**2)

        low = max(math.floor(pair_with(yarn.beta_fast)), 0)
        high = min(math.ceil(pair_with(yarn.beta_slow)), dims - 1)
        ramp = np.clip((pairs - low) / max(high - low, 0.001), 0, 1)
        frequencies *= 1 - ramp + ramp / yarn.factor
    return frequencies.astype(np.float32)

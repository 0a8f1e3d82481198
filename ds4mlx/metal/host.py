"""Reading the GPU's results on the host."""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray


def to_numpy(array: mx.array) -> NDArray[Any]:
    """A copy on the host of an array that may still be lazy or queued, or else the GPU's failure.

    MLX raises a failure only once. `np.array` alone would swallow it, try again, and return garbage.
    """
    mx.eval(array)
    return np.array(array)

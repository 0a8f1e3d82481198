"""How much each input channel of each expert matters, measured once on a text and kept until the conversion ends."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import mlx.core as mx
import numpy as np

from ds4mlx.quant.host import Floats

_PRIOR = 0.25  # the layer's own profile, beside each expert's: a text sends few tokens, or none, to the rarer experts
_FLOOR = 0.01  # no channel is free to take any error


class Calibration:
    """`measure` gives what `tools.calibrate.importance` does. It is not called if an earlier run left its result."""

    def __init__(self, scratch: Path, measure: Callable[[], Mapping[str, Floats]]) -> None:
        self._path = scratch / "importance.npz"
        self._layer: dict[str, np.ndarray] = {}
        if not self._path.exists():
            measured, partial = measure(), scratch / "importance.partial"
            with partial.open("wb") as file:
                np.savez(file, allow_pickle=False, **measured)
                file.flush()
                os.fsync(file)
            partial.replace(self._path)

    def of(self, key: str, expert: int) -> mx.array:
        """Positive weights [columns] for the errors of one of the expert's matrices."""
        if key not in self._layer:
            if len(self._layer) == 2:  # both of the last layer's
                self._layer.clear()
            with np.load(self._path) as stored:
                profiles = _relative(stored[key])
            self._layer[key] = profiles + _PRIOR * _relative(profiles.mean(axis=0)) + _FLOOR
        return mx.array(self._layer[key][expert])


def _relative(squares: np.ndarray) -> np.ndarray:
    return squares / np.maximum(squares.mean(axis=-1, keepdims=True), np.finfo(np.float32).tiny)

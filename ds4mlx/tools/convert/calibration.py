"""How much each input channel of each expert matters, measured once on a text and kept until the conversion ends."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ds4mlx.checkpoint.disk import ProgressCallback
from ds4mlx.checkpoint.schema import Entry
from ds4mlx.checkpoint.weights import Weights
from ds4mlx.engine.loading import load
from ds4mlx.files import atomic_write
from ds4mlx.metal.errors import to_numpy
from ds4mlx.metal.ops.matvec import activate, linear
from ds4mlx.quant.host import Floats
from ds4mlx.tools.passages import final_states, passages

PASSAGE_TOKENS = 4096
MOST_PASSAGES = 16  # which give each of the release's experts a thousand tokens, on average
_GROUP = 8  # experts in memory at a time

_PRIOR = 0.25  # the layer's own profile, beside each expert's: a text sends few tokens, or none, to the rarer experts
_FLOOR = 0.01  # no channel is free to take any error


class Calibration:
    """The weights of each expert's quantization errors.

    `measure` gives what `importance` does. It is not called if an earlier run left its result.
    """

    def __init__(self, scratch: Path, measure: Callable[[], Mapping[str, Floats]]) -> None:
        self._path = scratch / "importance.npz"
        self._layer: dict[str, np.ndarray] = {}
        if not self._path.exists():
            measured = measure()
            with atomic_write(self._path, scratch=scratch) as file:
                np.savez(file, allow_pickle=False, **measured)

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


def importance(folder: Path, text: str, progress: ProgressCallback | None = None, **options: Any) -> dict[str, Floats]:
    """The summed squares of each expert's inputs, [experts, columns], under "layers.N.ffn.experts.w1" and ".w2".

    w3 reads what w1 does. A token counts by the square of its routing weight, as does the error that it suffers. Of a
    long text, passages are taken at even intervals. `options` are those of `load`.
    """
    # No tuned kernel has a say in the sums, so the same text gives the same model in every run.
    with load(folder, kernels="ops", progress=progress, **options) as engine:
        weights = Weights(engine.checkpoint)
        limit = engine.checkpoint.config.swiglu_limit
        observers = {}
        blocks = engine.apply(lambda executor: executor.runner.model.layers)
        for spec, block in zip(engine.checkpoint.config.layers, blocks, strict=True):
            entry = engine.checkpoint.schema[f"{spec.name}.ffn.experts"]
            observers[entry.name] = _Observer(entry, weights, limit)
            block.ffn.routing_hooks.append(observers[entry.name])
        every = passages(engine.tokenizer, text, min(PASSAGE_TOKENS, engine.plan.context))
        count = min(len(every), MOST_PASSAGES)
        for _ in final_states(engine, [every[i * len(every) // count] for i in range(count)], "Calibrating", progress):
            pass
    return {f"{name}.{key}": sums for name, observer in observers.items() for key, sums in observer.sums.items()}


class _Observer:
    """A routing hook that sums the squares of each expert's inputs in one layer.

    What w2 reads never leaves the experts' own code, so it is computed again here, from the files and a few experts at
    a time. That works alike whether the engine holds its experts or streams them.
    """

    def __init__(self, entry: Entry, weights: Weights, limit: float) -> None:
        self._name = entry.name
        self._weights = weights
        self._limit = limit
        count, inner, hidden = entry.shape
        self.sums = {"w1": np.zeros((count, hidden), np.float32), "w2": np.zeros((count, inner), np.float32)}

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array) -> None:
        choices = to_numpy(chosen)
        shares = np.square(to_numpy(weights))
        used = np.unique(choices).tolist()
        for group in (used[start : start + _GROUP] for start in range(0, len(used), _GROUP)):
            stack = self._weights.experts(self._name, group)
            totals = {}
            for slot, expert in enumerate(group):
                rows, places = np.nonzero(choices == expert)
                inputs = x[mx.array(rows)].astype(mx.float32)
                share = mx.array(shares[rows, places])
                gate, up = (linear(inputs, w[slot], mx.float32) for w in (stack.w1, stack.w3))
                totals["w1", expert] = share @ mx.square(inputs)
                totals["w2", expert] = share @ mx.square(activate(gate, up, self._limit))
            mx.eval(list(totals.values()))
            for (key, expert), total in totals.items():
                self.sums[key][expert] += to_numpy(total)

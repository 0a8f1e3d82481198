"""What each routed expert is given as the model reads a text, and so which columns of its matrices matter most."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ds4mlx.checkpoint.disk import Progress
from ds4mlx.checkpoint.schema import Entry
from ds4mlx.checkpoint.weights import Weights
from ds4mlx.engine.loading import load
from ds4mlx.metal.matvec import activate, linear
from ds4mlx.quant.host import Floats
from ds4mlx.tools.passages import final_states, passages

PASSAGE_TOKENS = 4096
MOST_PASSAGES = 16  # which give each of the release's experts a thousand tokens, on average
_GROUP = 8  # experts in memory at a time


def importance(folder: Path, text: str, progress: Progress | None = None, **options: Any) -> dict[str, Floats]:
    """The summed squares of each expert's inputs, [experts, columns], under "layers.N.ffn.experts.w1" and ".w2".

    w3 reads what w1 does. A token counts by the square of its routing weight, as does the error that it suffers. Of a
    long text, passages are taken at even intervals. `options` are those of `load`.
    """
    # No tuned kernel has a say in the sums, so the same text gives the same model in every run.
    with load(folder, kernels="ops", progress=progress, **options) as engine:
        weights, limit, observers = Weights(engine.checkpoint), engine.config.swiglu_limit, {}
        for spec, block in zip(engine.config.layers, engine.runner.model.layers, strict=True):
            entry = engine.checkpoint.schema[f"{spec.name}.ffn.experts"]
            block.ffn.experts = observers[entry.name] = _Observer(block.ffn.experts, entry, weights, limit)
        every = passages(engine.tokenizer, text, min(PASSAGE_TOKENS, engine.context))
        count = min(len(every), MOST_PASSAGES)
        for _ in final_states(engine, [every[i * len(every) // count] for i in range(count)], "Calibrating", progress):
            pass
    return {f"{name}.{key}": sums for name, observer in observers.items() for key, sums in observer.sums.items()}


class _Observer:
    """Stands in for a layer's routed experts, and passes each call on.

    What w2 reads never leaves the experts' own code, so it is computed again here, from the files and a few experts at
    a time. That works alike whether the engine holds its experts or streams them.
    """

    def __init__(self, experts: Callable[..., mx.array], entry: Entry, weights: Weights, limit: float) -> None:
        self._experts, self._name, self._weights, self._limit = experts, entry.name, weights, limit
        count, inner, hidden = entry.shape
        self.sums = {"w1": np.zeros((count, hidden), np.float32), "w2": np.zeros((count, inner), np.float32)}

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array, shared: mx.array) -> mx.array:
        choices, shares = np.array(chosen), np.square(np.array(weights))
        used = np.unique(choices).tolist()
        for group in (used[start : start + _GROUP] for start in range(0, len(used), _GROUP)):
            stack, totals = self._weights.experts(self._name, group), {}
            for slot, expert in enumerate(group):
                rows, places = np.nonzero(choices == expert)
                inputs, share = x[mx.array(rows)].astype(mx.float32), mx.array(shares[rows, places])
                gate, up = (linear(inputs, w[slot], mx.float32) for w in (stack.w1, stack.w3))
                totals["w1", expert] = share @ mx.square(inputs)
                totals["w2", expert] = share @ mx.square(activate(gate, up, self._limit))
            mx.eval(list(totals.values()))
            for (key, expert), total in totals.items():
                self.sums[key][expert] += np.array(total)
        return self._experts(x, chosen, weights, shared)

"""A layer's routed experts, read from disk through the expert cache. They give the same bits as resident ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol, cast

import mlx.core as mx
import numpy as np

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.experts import Experts
from ds4mlx.metal.ops.experts import weighted_sum
from ds4mlx.offload.cache import ExpertCache


class Lookahead(Protocol):
    """The hook through which a decode step predicts the next layer's experts from this layer's input."""

    def predict(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """Queue the prediction on the GPU, and return its lazy choices and weights."""

    def prefetch(self, chosen: mx.array, weights: mx.array) -> None:
        """Pass the prediction to the cache. It is called once this layer's own reads are done."""


class StreamedExperts(Experts):
    """Routed experts behind an `ExpertCache`, in which they have the keys `expert_keys`.

    The host must see the router's choices, so each layer waits for the GPU once.
    """

    needs_host = True

    def __init__(self, ctx: BuildContext, held: range, cache: ExpertCache, expert_keys: range) -> None:
        super().__init__(ctx.ops, ctx.config.swiglu_limit, held)
        self.cache = cache
        self.expert_keys = expert_keys
        self.lookahead: Lookahead | None = None

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array, shared: mx.array) -> mx.array:
        mx.async_eval(chosen)
        cache = self.cache
        if len(x) > MAX_DECODE_TOKENS or (cache.prefilling and len(self.expert_keys) <= cache.staging_size):
            return self._prefill(x, chosen, weights, shared)
        prediction = self.lookahead.predict(x) if self.lookahead else None
        mx.async_eval(shared)  # for the GPU to get on with while the host looks at the choices
        keys = [self.keys_of(experts) for experts in cast(list[list[int]], chosen.tolist())]
        if len({key for token in keys for key in token if key >= 0}) <= cache.slots.count:
            output = self._decode(x, keys, weights, shared)
        else:  # tokens are independent, so a cache too small for them all can take one at a time
            ones = [slice(token, token + 1) for token in range(len(keys))]
            output = mx.concatenate([self._decode(x[one], keys[one], weights[one], shared[one]) for one in ones])
        if self.lookahead and prediction:
            self.lookahead.prefetch(*prediction)
        return output

    def keys_of(self, experts: Iterable[int]) -> list[int]:
        """Their keys in the cache; -1 for those that another rank holds."""
        return [self.expert_keys[expert - self.held.start] if expert in self.held else -1 for expert in experts]

    def _decode(self, x: mx.array, keys: list[list[int]], weights: mx.array, shared: mx.array) -> mx.array:
        """Use each expert in whichever slot it has."""
        slots = self.cache.slots
        stack = slots.stack
        found = self.cache.fetch({key: None for token in keys for key in token if key >= 0})
        misses = {key: slot for key, slot in found.items() if slot in slots.filling}

        def slot_indices(slot_of: dict[int, int]) -> mx.array:
            return mx.array([[slot_of.get(key, -1) for key in token] for token in keys])

        all_slots = slot_indices(found)
        hidden = None
        if 0 < len(misses) < len(found):  # the hits are computed while the misses arrive
            hits = {key: slot for key, slot in found.items() if key not in misses}
            hidden = self.ops.expert_up(x, slot_indices(hits), stack, self.limit)
            slots.lend(hits.values(), hidden)
        for slot in misses.values():
            slots.wait(slot)
        if hidden is None:
            hidden = self.ops.expert_up(x, all_slots, stack, self.limit)
        else:  # one term of each sum is zero
            hidden = hidden + self.ops.expert_up(x, slot_indices(misses), stack, self.limit)
        output = self.ops.expert_down(hidden, all_slots, weights, shared, stack.w2)
        slots.lend(found.values(), output)
        return output

    def _prefill(self, x: mx.array, chosen: mx.array, weights: mx.array, shared: mx.array) -> mx.array:
        """Stage the layer's experts in order, so that MLX sees the stack that a resident layer would give it."""
        mx.async_eval(shared)
        indices = np.array(chosen) - self.held.start
        size = self.cache.staging_size
        outputs = None
        for first in range(0, len(self.expert_keys), size):  # once, unless the cache is smaller than a layer
            band = self.expert_keys[first : first + size]
            inside = (first <= indices) & (indices < first + len(band))
            stack = self.cache.stage(band, (np.unique(indices[inside]) + self.expert_keys.start).tolist())
            slots = mx.array(np.where(inside, indices - first, -1))
            absent = int((~inside).sum())
            if band == self.expert_keys:
                output = self._apply(x, slots, weights, shared, stack, absent)
                mx.eval(output)
                return output
            part = self.ops.expert_outputs(x, slots, stack, self.limit, absent)
            outputs = part if outputs is None else outputs + part
            mx.eval(outputs)
        assert outputs is not None
        return weighted_sum(outputs, weights, shared)

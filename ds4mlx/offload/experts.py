"""A layer's routed experts, read from disk through the expert cache. They give the same bits as resident ones."""

from __future__ import annotations

from collections.abc import Iterable

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.experts import Experts, Routing
from ds4mlx.metal.errors import to_numpy
from ds4mlx.metal.tiles import by_row
from ds4mlx.offload.cache import ActivePrompt, ExpertCache
from ds4mlx.offload.manager import ExpertCacheManager
from ds4mlx.quant.matrix import ExpertStack

Choices = NDArray[np.integer]
"""The router's choices on the host, [tokens, k]."""


class StreamedExperts(Experts):
    """Routed experts behind an expert cache. Calling them waits for the router, and then for the misses."""

    def __init__(self, caches: ExpertCacheManager, ctx: BuildContext, held: range) -> None:
        super().__init__(ctx.ops, ctx.config.swiglu_limit, held)
        self.caches = caches
        self.name = f"{ctx.weights.prefix}experts"
        self.expert_keys = caches.usage.layers[self.name]
        self._scale_exceptions = ctx.weights.scale_exceptions("experts")

    @property
    def cache(self) -> ExpertCache:
        """The cache that serves this layer now."""
        return self.caches.of[self.name]

    @property
    def stack(self) -> ExpertStack:
        return self.cache.slots.stack.with_exceptions(self._scale_exceptions)

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array, shared: mx.array) -> mx.array:
        choices = to_numpy(chosen)
        return self.run(Routing(x, chosen, weights, shared), choices, self.fetch(choices))

    def keys_of(self, experts: Iterable[int]) -> list[int]:
        """The keys of those of these experts that this rank holds."""
        first = self.expert_keys.start - self.held.start
        held = self.held
        return [first + expert for expert in experts if expert in held]

    def fetch(self, choices: Choices) -> dict[int, int] | None:
        """Start on a decode step's misses. Returns each key's slot, or None if the cache is too small for them all."""
        keys = set(self.keys_of(choices.ravel().tolist()))
        cache = self.cache
        return cache.fetch(self.expert_keys, keys) if len(keys) <= cache.slots.count else None

    def run(self, routing: Routing, choices: Choices, found: dict[int, int] | None) -> mx.array:
        """Wait for what `fetch` has `found`, and queue the experts' output."""
        if found is None:  # tokens are independent, so they can take turns
            return by_row(self, *routing)
        output = self.in_slots(routing, mx.array(self._arrived(choices, found)))
        self.cache.slots.pin(found.values(), output)
        return output

    def in_slots(self, routing: Routing, slots: mx.array) -> mx.array:
        """A decode step's output, given each choice's slot or -1. The caller must pin the slots."""
        return self._apply(routing.x, slots, routing.weights, routing.shared, self.stack)

    def prefill(self, routing: Routing, prompt: ActivePrompt, following: int) -> mx.array:
        """Queue the output for a chunk of a prompt, of which `following` more tokens are to go through this layer."""
        cache = self.cache
        choices = to_numpy(routing.chosen)
        ages = self._ages(choices, following)
        if following:
            prompt.held.update(ages)
        else:
            prompt.held.difference_update(self.expert_keys)
        ordered = sorted(ages, key=lambda key: (key not in cache, -ages[key]))  # hits first, before any is evicted
        total = None
        for first in range(0, max(1, len(ordered)), cache.slots.count):  # once, unless the cache is too small
            group = {key: ages[key] for key in ordered[first : first + cache.slots.count]}
            found = cache.fetch_for_prompt(prompt, self.expert_keys, group)
            slots = self._arrived(choices, found)
            part = self.ops.expert_outputs(routing.x, mx.array(slots), self.stack, self.limit)
            total = part if total is None else total + part  # a choice is in one group, and zero in all others
            cache.slots.pin(found.values(), total)
        assert total is not None
        return self.ops.expert_sum(total, routing.weights, routing.shared)

    def _arrived(self, choices: Choices, found: dict[int, int]) -> NDArray[np.int32]:
        """Wait until the experts that were `found` are whole. Returns each choice's slot, or -1 if it has none."""
        slots = self.cache.slots
        table = np.full(max(self.held.stop, choices.max() + 1), -1, np.int32)
        for key, slot in found.items():
            slots.wait(slot)
            table[self.held[key - self.expert_keys.start]] = slot
        return table[choices]

    def _ages(self, choices: Choices, following: int) -> dict[int, int]:
        ages = {expert: age for expert, age in ages_of(choices, following).items() if expert in self.held}
        return dict(zip(self.keys_of(ages), ages.values(), strict=True))


def ages_of(choices: Choices, following: int) -> dict[int, int]:
    """For each expert that a chunk chose, how many of the prompt's tokens follow the last that chose it."""
    distinct, places = np.unique(choices[::-1], return_index=True)
    ages = places // choices.shape[1] + following
    return dict(zip(distinct.tolist(), ages.tolist(), strict=True))

"""A layer's routed experts, read from disk through the expert cache. They give the same bits as resident ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple, Protocol, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.config import MAX_DECODE_TOKENS, MAX_SHORT_TOKENS
from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.experts import Experts
from ds4mlx.metal.errors import to_numpy
from ds4mlx.offload.disk_queue import Priority
from ds4mlx.offload.staging import ActivePrefill, Staging
from ds4mlx.quant.matrix import ExpertStack

Keys = NDArray[np.int64]
"""The cache's key of each of the router's choices, [tokens, k]; -1 for an expert that another rank holds."""

_STEP_GUESSES = 2  # about as many reads as can start while the GPU works on one layer
_PROMPT_GUESSES = 16  # the same for a short prompt
_KEPT_TOKENS = 32  # the experts of a long prompt's last tokens are copied into the cache, for the reply


class PromptChunk(NamedTuple):
    """One chunk of a prompt at one layer."""

    prefill: ActivePrefill
    layer: int
    number: int
    image_mask: mx.array | None = None  # of its last tokens, for the router that runs early

    @property
    def tokens(self) -> int:
        return self.prefill.tokens[self.layer][self.number]

    @property
    def following(self) -> int:
        """The tokens of the chunks after it."""
        return sum(self.prefill.tokens[self.layer][self.number + 1 :])

    @property
    def staged(self) -> bool:
        """Whether the layer has too many tokens, in all of its chunks, to use experts where they lie."""
        return sum(self.prefill.tokens[self.layer]) > MAX_SHORT_TOKENS


class Lookahead(Protocol):
    """The hook through which the next layer's experts are predicted from this layer's input."""

    def predict(self, x: mx.array) -> Callable[[], None]:
        """Queue the prediction on the GPU. Returns a function that waits for it and starts the reads."""


class _Group(NamedTuple):
    """Experts that are in memory together."""

    stack: ExpertStack
    indices: Keys  # of each choice in the stack; -1 for those that are not in the group
    slots: Collection[int]  # of the cache
    is_all: bool  # whether it is its chunk's only group


class StreamedExperts(Experts):
    """Routed experts behind an `ExpertCache`, in which they have the keys `expert_keys`.

    The host must see the router's choices, so each layer waits for the GPU once.
    """

    def __init__(self, ctx: BuildContext, held: range, staging: Staging, expert_keys: range) -> None:
        super().__init__(ctx.ops, ctx.config.swiglu_limit, held)
        self.cache = staging.cache
        self.staging = staging
        self.expert_keys = expert_keys
        self.lookahead: Lookahead | None = None
        self.chunk: PromptChunk | None = None  # None in a decode step

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array, shared: mx.array) -> mx.array:
        mx.async_eval(chosen)
        read_next_layer = self.lookahead.predict(x) if self.lookahead else lambda: None
        mx.async_eval(shared)  # for the GPU to get on with while the host looks at the choices
        keys = self.keys_of(to_numpy(chosen))

        chunk = self.chunk
        fits_staging = len(self.expert_keys) <= self.staging.size
        if chunk and chunk.staged and (fits_staging or len(x) > MAX_DECODE_TOKENS):
            return self._prefill(x, weights, shared, self._staged(keys, chunk, read_next_layer))
        self.staging.make_room(keys.shape[1])
        if len(x) > MAX_DECODE_TOKENS:
            assert chunk
            output = self._prefill(x, weights, shared, self._in_place(keys, chunk))
        elif len(set(keys.ravel().tolist()) - {-1}) <= self.cache.capacity:
            output = self._decode(x, keys, weights, shared)
        else:  # tokens are independent, so a cache too small for them all can take one at a time
            ones = [slice(token, token + 1) for token in range(len(x))]
            output = mx.concatenate([self._decode(x[one], keys[one], weights[one], shared[one]) for one in ones])
        read_next_layer()
        return output

    def keys_of(self, experts: NDArray[np.integer]) -> Keys:
        """Their keys in the cache; -1 for those that another rank holds."""
        keys = experts.astype(np.int64) + (self.expert_keys.start - self.held.start)
        return np.where((self.held.start <= experts) & (experts < self.held.stop), keys, -1)

    def read_ahead(self, keys: Iterable[int]) -> None:
        """Start on experts that the next call may need, the likeliest first."""
        if self.chunk is None:
            self.cache.guess(self.expert_keys, keys, _STEP_GUESSES, Priority.GUESS)
        elif self.chunk.staged:
            self.staging.read_ahead(self.chunk.prefill, self.expert_keys, keys)
        else:
            self.cache.guess(self.expert_keys, keys, _PROMPT_GUESSES, Priority.AHEAD)

    def _decode(self, x: mx.array, keys: Keys, weights: mx.array, shared: mx.array) -> mx.array:
        """Up to eight tokens, with each expert in whichever slot it has."""
        slots = self.cache.slots
        stack = slots.stack
        rows = cast(list[list[int]], keys.tolist())
        if self.chunk:
            found = self.cache.fetch_for_prompt(self.expert_keys, ages_of(keys, self.chunk.following))
        else:
            found = self.cache.fetch(self.expert_keys, {key for row in rows for key in row if key >= 0})
        misses = {key: slot for key, slot in found.items() if not slots.is_whole(slot)}

        def slot_indices(slot_of: dict[int, int]) -> mx.array:
            return mx.array([[slot_of.get(key, -1) for key in row] for row in rows])

        all_slots = slot_indices(found)
        hidden = None
        if 0 < len(misses) < len(found):  # the hits are computed while the misses arrive
            hits = {key: slot for key, slot in found.items() if key not in misses}
            hidden = self.ops.expert_up(x, slot_indices(hits), stack, self.limit)
            slots.pin(hits.values(), hidden)
        for slot in found.values():
            slots.wait(slot)
        if hidden is None:
            hidden = self.ops.expert_up(x, all_slots, stack, self.limit)
        else:  # one term of each sum is zero
            hidden = hidden + self.ops.expert_up(x, slot_indices(misses), stack, self.limit)
        output = self.ops.expert_down(hidden, all_slots, weights, shared, stack.w2)
        slots.pin(found.values(), output)
        return output

    def _prefill(self, x: mx.array, weights: mx.array, shared: mx.array, groups: Iterator[_Group]) -> mx.array:
        """A chunk, whose experts come in one group unless the cache is too small for them all."""
        outputs = None
        for stack, indices, slots, is_all in groups:
            absent = int((indices < 0).sum())
            if is_all:
                result = self._apply(x, mx.array(indices, mx.int32), weights, shared, stack, absent)
            else:  # each choice is in one group, so all other terms of its sum are zero
                part = self.ops.expert_outputs(x, mx.array(indices, mx.int32), stack, self.limit, absent)
                result = outputs = part if outputs is None else outputs + part
            self.cache.slots.pin(slots, result)
        return result if outputs is None else self.ops.expert_sum(outputs, weights, shared)

    def _in_place(self, keys: Keys, chunk: PromptChunk) -> Iterator[_Group]:
        """A short prompt's experts, each in whichever slot it has."""
        cache = self.cache
        ages = ages_of(keys, chunk.following)
        ordered = sorted(ages, key=lambda key: (key not in cache, -ages[key]))  # hits first, before any is evicted
        for first in range(0, max(1, len(ordered)), cache.capacity):
            group = {key: ages[key] for key in ordered[first : first + cache.capacity]}
            found = cache.fetch_for_prompt(self.expert_keys, group)
            indices = np.array([[found.get(key, -1) for key in row] for row in keys.tolist()])
            for slot in found.values():
                cache.slots.wait(slot)
            yield _Group(cache.slots.stack, indices, found.values(), len(group) == len(ages))

    def _staged(self, keys: Keys, chunk: PromptChunk, read_next_layer: Callable[[], None]) -> Iterator[_Group]:
        """A long prompt's experts, staged in order, so that MLX sees the stack that a resident layer would give it."""
        cache = self.cache
        ages = ages_of(keys, chunk.following)
        for first in range(0, len(self.expert_keys), self.staging.size):
            band = self.expert_keys[first : first + self.staging.size]
            needed = [key for key in ages if key in band]
            area = self.staging.stage(chunk.prefill, band, needed, last=not chunk.following)
            read_next_layer()
            slot_of = {key: area[key - band.start] for key in needed}
            for slot in slot_of.values():
                cache.slots.wait(slot)
            stack = ExpertStack(*(matrix[area.start : area.stop] for matrix in cache.slots.stack))
            indices = np.where((band.start <= keys) & (keys < band.stop), keys - band.start, -1)
            yield _Group(stack, indices, area, band == self.expert_keys)
            cache.keep(self.expert_keys, slot_of, {key: ages[key] for key in needed if ages[key] < _KEPT_TOKENS})
            if not chunk.following:
                self.staging.done(chunk.prefill, band)


def ages_of(keys: Keys, following: int) -> dict[int, int]:
    """For each expert that a chunk chose, in order, how many of the prompt's tokens follow the last that chose it."""
    distinct, places = np.unique(keys[::-1], return_index=True)
    ages = places // keys.shape[1] + following
    return {key: age for key, age in zip(distinct.tolist(), ages.tolist(), strict=True) if key >= 0}

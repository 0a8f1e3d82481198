"""A layer's routed experts, in memory or streamed. The two give the same bits.

Each is called with x [rows, dim], the router's choices and weights [rows, k], and the shared expert's output. It
returns that output plus the weighted outputs of the chosen experts that are among those `held`, float32 [rows, dim].
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import cast

import mlx.core as mx
import numpy as np

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.layers.linear import BuildContext
from ds4mlx.layers.module import Module
from ds4mlx.metal.ops.experts import expert_chunk, expert_outputs, weighted_sum
from ds4mlx.offload.cache import ExpertCache
from ds4mlx.quant.matrix import ExpertStack


class _Experts(Module):
    def __init__(self, ctx: BuildContext) -> None:
        super().__init__()
        self.ops = ctx.ops
        self.limit = ctx.config.swiglu_limit

    def _apply(
        self, x: mx.array, slots: mx.array, weights: mx.array, shared: mx.array, stack: ExpertStack, absent: int = 0
    ) -> mx.array:
        if len(x) > MAX_DECODE_TOKENS:
            return expert_chunk(x, slots, weights, shared, stack, self.limit, absent)
        return self.ops.expert_down(self.ops.expert_up(x, slots, stack, self.limit), slots, weights, shared, stack.w2)


class ResidentExperts(_Experts):
    def __init__(self, ctx: BuildContext, count: int, held: range) -> None:
        super().__init__(ctx)
        self.stack = ctx.weights.experts("experts", held)
        slots = [expert - held.start if expert in held else -1 for expert in range(count)]
        self.slot_of = mx.array(slots) if len(held) < count else None

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array, shared: mx.array) -> mx.array:
        if self.slot_of is None:
            return self._apply(x, chosen, weights, shared, self.stack)
        slots = self.slot_of[chosen]
        return self._apply(
            x, slots, weights, shared, self.stack, int((slots < 0).sum()) if len(x) > MAX_DECODE_TOKENS else 0
        )


class StreamedExperts(_Experts):
    """The host must see the router's choices, so each layer waits for the GPU once."""

    def __init__(self, ctx: BuildContext, pool: ExpertCache, keys: range, held: range) -> None:
        super().__init__(ctx)
        self.pool = pool
        self.own = keys
        self.held = held
        self.lookahead: Callable[[mx.array], Callable[[], None]] | None = None

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array, shared: mx.array) -> mx.array:
        mx.async_eval(chosen)
        if len(x) > MAX_DECODE_TOKENS or (self.pool.prefilling and len(self.own) <= self.pool.staging_size):
            return self._prefill(x, chosen, weights, shared)
        guess = self.lookahead and self.lookahead(x)
        mx.async_eval(shared)  # for the GPU to get on with while the host looks at the choices
        rows = [self.keys_of(row) for row in cast(list[list[int]], chosen.tolist())]
        if len({key for row in rows for key in row if key >= 0}) <= self.pool.slots.count:
            output = self._step(x, rows, weights, shared)
        else:  # rows are independent, so a pool too small for them all can take one at a time
            ones = [slice(row, row + 1) for row in range(len(rows))]
            output = mx.concatenate([self._step(x[one], rows[one], weights[one], shared[one]) for one in ones])
        if guess:
            guess()
        return output

    def keys_of(self, experts: Iterable[int]) -> list[int]:
        """Their keys in the pool; -1 for those that are not held."""
        return [self.own[expert - self.held.start] if expert in self.held else -1 for expert in experts]

    def watch(self, route: Callable[[mx.array], tuple[mx.array, mx.array]], x: mx.array) -> Callable[[], None]:
        """Run this layer's router early, on the input of the layer before. The result passes its guess to the pool."""
        mx.async_eval(*(guessed := route(x)))

        def guess() -> None:
            chosen, weights = (np.array(array).ravel() for array in guessed)
            self.pool.guess(key for key in self.keys_of(chosen[np.argsort(-weights)].tolist()) if key >= 0)

        return guess

    def _step(self, x: mx.array, rows: list[list[int]], weights: mx.array, shared: mx.array) -> mx.array:
        slots = self.pool.slots
        stack = self.pool.slots.stack
        found = self.pool.fetch({key: None for row in rows for key in row if key >= 0})
        late = {key: slot for key, slot in found.items() if slot in slots.filling}

        def places(some: dict[int, int]) -> mx.array:
            return mx.array([[some.get(key, -1) for key in row] for row in rows])

        everyone = places(found)
        early = None
        if 0 < len(late) < len(found):  # the hits are worked on while the misses arrive
            hits = {key: slot for key, slot in found.items() if key not in late}
            slots.lend(hits.values(), early := self.ops.expert_up(x, places(hits), stack, self.limit))
        for slot in late.values():
            slots.wait(slot)
        if early is None:
            hidden = self.ops.expert_up(x, everyone, stack, self.limit)
        else:
            hidden = early + self.ops.expert_up(x, places(late), stack, self.limit)  # one of each pair is zero
        slots.lend(found.values(), output := self.ops.expert_down(hidden, everyone, weights, shared, stack.w2))
        return output

    def _prefill(self, x: mx.array, chosen: mx.array, weights: mx.array, shared: mx.array) -> mx.array:
        mx.async_eval(shared)
        places = np.array(chosen) - self.held.start
        size = self.pool.staging_size
        outputs = None
        for first in range(0, len(self.own), size):  # once, unless the pool is smaller than a layer
            band = self.own[first : first + size]
            inside = (first <= places) & (places < first + len(band))
            stack = self.pool.stage(band, (np.unique(places[inside]) + self.own.start).tolist())
            slots = mx.array(np.where(inside, places - first, -1))
            absent = int((~inside).sum())
            if band == self.own:
                mx.eval(output := self._apply(x, slots, weights, shared, stack, absent))
                return output
            part = expert_outputs(x, slots, stack, self.limit, absent)
            mx.eval(outputs := part if outputs is None else outputs + part)
        assert outputs is not None
        return weighted_sum(outputs, weights, shared)

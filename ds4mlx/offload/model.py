"""The backbone with streamed experts: its decode step and its prompts, which start reads before they are needed.

A step assumes that a layer's experts are all in memory. It queues them by a table of their slots, queues the next layer
up to its router, and only then reads the router's choices. If one was missing, it builds that work again once the
expert has arrived. That changes no bit, as a step writes only past the KV caches' lengths.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, cast

import mlx.core as mx
import numpy as np

from ds4mlx.kv_cache.state import Cache
from ds4mlx.layers.batch import Batch
from ds4mlx.layers.experts import Routing
from ds4mlx.metal.errors import to_numpy
from ds4mlx.models.block import ForwardState
from ds4mlx.models.model import Model
from ds4mlx.offload.cache import ActivePrompt
from ds4mlx.offload.disk_queue import Priority
from ds4mlx.offload.experts import StreamedExperts

_STEP_GUESSES = 2  # about as many reads as can start while the GPU works on one layer
_PROMPT_GUESSES = 16  # the same for a short prompt

PromptExperts = Callable[[int, int, Batch, Routing], mx.array]
"""The routed experts' output for a layer's number, a chunk's number, the chunk's tokens and their routing."""


class _Prediction(NamedTuple):
    """What a layer's router chooses, given an approximation of its input."""

    chosen: mx.array
    weights: mx.array

    def likeliest_first(self) -> list[int]:
        """The experts, by the weight that the tokens give each in all."""
        totals = np.bincount(to_numpy(self.chosen).ravel(), to_numpy(self.weights).ravel())
        return cast(list[int], np.argsort(-totals)[: np.count_nonzero(totals)].tolist())


class _Routed(NamedTuple):
    """A decode step, built as far as a layer's routed experts."""

    state: ForwardState
    routing: Routing
    prediction: _Prediction | None  # for the next layer

    @property
    def results(self) -> tuple[mx.array, ...]:
        """What the host will read."""
        return self.routing.chosen, self.routing.weights, *(self.prediction or ())


class StreamedModel:
    """Runs a `Model` whose routed experts are `StreamedExperts`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._experts = [cast(StreamedExperts, block.ffn.experts) for block in model.layers]
        self._routers = [block.ffn.gate for block in model.layers]
        self._caches = self._experts[0].caches

    def __call__(self, batch: Batch, caches: Sequence[Cache]) -> tuple[mx.array, ForwardState]:
        """A decode step, as `Model.__call__`."""
        model = self._model
        self._caches.before_step(sum(span.end for span in batch.spans))
        for router, experts in zip(self._routers, self._experts, strict=True):
            if router.tid2eid is not None:  # the token ids alone decide these
                experts.cache.prefetch(experts.keys_of(np.unique(router.tid2eid[batch.ids]).tolist()))
        state = model.begin(batch)
        model.prefetch_next(0, state)
        routed = self._route(0, state, caches)
        mx.async_eval(*routed.results)
        last = len(model.layers) - 1
        for layer in range(last):
            routed = self._advance(layer, routed, caches)
        model.merge(last, routed.state, self._experts[last](*routed.routing))
        return model.logits(routed.state), routed.state

    def make_room(self, start: int, end: int) -> None:
        """Give back the borrowed memory that a prefill of these positions needs."""
        self._caches.before_prompt(end - start, end)

    @contextmanager
    def prompt(self, start: int, end: int, kept: Sequence[Sequence[int]]) -> Iterator[PromptExperts]:
        """Around a prefill of these positions, of which `kept[layer][chunk]` go through each layer's experts."""
        self.make_room(start, end)
        usage = self._caches.usage
        prompt = ActivePrompt(end - start)
        usage.begin(prompt)
        try:
            yield partial(self._prefill, prompt, kept)
        finally:
            usage.end(prompt)

    def _advance(self, layer: int, routed: _Routed, caches: Sequence[Cache]) -> _Routed:
        """Queue a layer's experts, and the next layer up to its own."""
        state, routing, prediction = routed
        experts = self._experts[layer]
        self._model.prefetch_next(layer + 1, state)
        ahead = None
        following = self._model.layers[layer + 1]
        if following.all_reduce or following.ffn.routing_hooks:  # other ranks, or hooks, would see the work twice
            mx.async_eval(routing.shared)
        else:
            table = experts.cache.table(experts.expert_keys)
            output = experts.in_slots(routing, mx.take(table.array, routing.chosen))
            ahead = self._continue(layer, state.copy(), output, caches)
            experts.cache.slots.pin(table.slots.values(), output, *ahead.results)
        choices = to_numpy(routing.chosen)
        found = experts.fetch(choices)
        if ahead and table.slots.keys() >= set(choices.ravel().tolist()):
            self._guess(layer + 1, prediction, Priority.GUESS)
            return ahead
        if ahead:  # it lacked only the missing experts' share, so its router has nearly always chosen right
            self._guess(layer + 1, _Prediction(ahead.routing.chosen, ahead.routing.weights), Priority.AHEAD)
        else:
            self._guess(layer + 1, prediction, Priority.GUESS)
        routed = self._continue(layer, state, experts.run(routing, choices, found), caches)
        mx.async_eval(*routed.results)
        return routed

    def _continue(self, layer: int, state: ForwardState, output: mx.array, caches: Sequence[Cache]) -> _Routed:
        self._model.merge(layer, state, output)
        return self._route(layer + 1, state, caches)

    def _route(self, layer: int, state: ForwardState, caches: Sequence[Cache]) -> _Routed:
        routing = self._model.route(layer, state, [cache.layers[layer] for cache in caches], len(state.batch))
        assert routing
        if self._caches.usage.is_quiet or layer + 1 == len(self._routers):
            return _Routed(state, routing, None)
        return _Routed(state, routing, self._predict(layer + 1, routing.x, state.batch))

    def _predict(self, layer: int, x: mx.array, batch: Batch) -> _Prediction:
        """Run a layer's router early, on the input of the experts before it."""
        router = self._routers[layer]
        return _Prediction(*router(x, *router.inputs(batch)))

    def _guess(self, layer: int, prediction: _Prediction | None, priority: Priority) -> None:
        """Start to read the likeliest of the predicted experts that are not in memory."""
        if prediction is None:
            return
        experts = self._experts[layer]
        cache = experts.cache
        if any(key not in cache for key in experts.keys_of(to_numpy(prediction.chosen).ravel().tolist())):
            cache.guess(experts.expert_keys, experts.keys_of(prediction.likeliest_first()), _STEP_GUESSES, priority)

    def _prefill(
        self,
        prompt: ActivePrompt,
        kept: Sequence[Sequence[int]],
        layer: int,
        chunk: int,
        batch: Batch,
        routing: Routing,
    ) -> mx.array:
        """Queue a chunk's experts in one layer, and start to read those that it will probably need in the next."""
        mx.async_eval(routing.chosen)
        prediction = None
        if layer + 1 < len(kept) and (tokens := kept[layer + 1][chunk]):
            prediction = self._predict(layer + 1, routing.x[-tokens:], batch.tail(tokens))
        mx.async_eval(routing.shared, prediction)  # for the GPU to get on with while the misses arrive
        output = self._experts[layer].prefill(routing, prompt, sum(kept[layer][chunk + 1 :]))
        if prediction:
            experts = self._experts[layer + 1]
            keys = experts.keys_of(prediction.likeliest_first())
            # A whole layer is read ahead only if that leaves room for this one, and for other requests' steps.
            is_roomy = prompt.is_long and experts.cache.slots.count >= 2.5 * len(experts.expert_keys)
            if is_roomy:
                prompt.held.update(keys)
            most = len(keys) if is_roomy else _PROMPT_GUESSES
            experts.cache.guess(experts.expert_keys, keys, most, Priority.AHEAD, prompt)
        return output

"""A model's expert caches, the memory that they borrow, and the file in which they remember which experts were used."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.checkpoint.disk import Meter, ProgressCallback
from ds4mlx.checkpoint.stored import StoredExpert
from ds4mlx.files import atomic_write
from ds4mlx.offload.cache import SHORT_PROMPT_TOKENS, ExpertCache, Usage
from ds4mlx.offload.loader import ExpertLoader
from ds4mlx.offload.slots import Slots

VERSION = 1

_PARTS = 8  # spare memory goes back to the KV caches an eighth at a time
_STEPS_BEFORE_BORROWING = 8  # allocating gigabytes does not pay for a reply of a few tokens


class SpareMemory(NamedTuple):
    """Memory that the plan sets aside for long prompts and long contexts, and that experts may use in the meantime."""

    nbytes: int
    state_bytes: int  # what the KV caches and the prefix cache may take before they need some
    per_token: float  # the bytes of a KV cache


class ExpertCacheManager:
    """The owner of a model's expert caches: one for each shape and format of expert, and one in `spare` memory.

    `slots` are divided among the former by their numbers of experts, with at least `least` for each. While the latter
    exists, it serves some layers in place of the largest of them, so a layer's experts always lie in one stack.
    All share `loader`, which the caller closes after them.
    """

    def __init__(
        self,
        layers: Mapping[str, Sequence[StoredExpert]],
        slots: int,
        least: int,
        record: Path,
        loader: ExpertLoader,
        spare: SpareMemory,
    ) -> None:
        self.usage = Usage(layers)
        self.loader = loader
        self.of: dict[str, ExpertCache] = {}  # by the name of the layer that it serves
        kinds: dict[object, list[str]] = defaultdict(list)
        for name, layer in layers.items():
            kinds[tuple(matrix.form for matrix in layer[0])].append(name)
        for names in kinds.values():
            share = slots * sum(len(layers[name]) for name in names) // len(self.usage.experts)
            self.of |= dict.fromkeys(names, self._new_cache(layers[names[0]][0], max(least, share)))
        self._main_layers = max(kinds.values(), key=len)
        self._main = self.of[self._main_layers[0]]
        self._main_expert = layers[self._main_layers[0]][0]
        self._least = least
        self._spare = spare
        self._borrowed: ExpertCache | None = None
        self._parts = 0  # of the spare memory, that it may use
        self._loaded_bytes: int | None = None  # of MLX's memory once the model was loaded; until then, none is borrowed
        self._steps = 0  # since the last long prompt
        self._record = record
        self._recorded: int | None = None  # how many uses the record has seen; while None, it is never written

    @property
    def all(self) -> list[ExpertCache]:
        return list(dict.fromkeys([self._main, *self.of.values()]))

    @property
    def counts(self) -> tuple[int, int, int]:
        """Hits, misses and bytes read, so far."""
        return self.usage.hits, self.usage.misses, self.loader.bytes_read

    def warm(self, progress: ProgressCallback | None, *, remember: bool) -> None:
        """End the load: borrow the spare memory, and read the experts that earlier runs used most."""
        self.drain()
        self._loaded_bytes = mx.get_active_memory()
        self._borrow(_PARTS)
        usage = self.usage
        usage.uses = self._recorded_uses()  # what loading has used says nothing
        self._recorded = usage.hits + usage.misses if remember else None
        hottest = {cache: self._hottest(cache) for cache in self.all}
        if total := sum(usage.experts[key].nbytes for keys in hottest.values() for key in keys):
            meter = Meter("Warming experts", total, progress)
            for cache, keys in hottest.items():
                cache.warm(keys, meter.advance)

    def before_step(self, positions: int) -> None:
        """Fit the borrowed memory to a decode step whose sequences have this many positions in all."""
        if self._loaded_bytes is None or not self._spare.nbytes:
            return
        self._steps += 1
        if any(prompt.is_long for prompt in self.usage.prompts):
            return
        parts = self._parts_left(positions)
        # Growing by one part is not worth it, so a use of memory that hovers around a limit moves nothing.
        grows = parts > self._parts + 1 and self._steps > _STEPS_BEFORE_BORROWING
        if grows or parts < self._parts:
            self._borrow(parts)

    def before_prompt(self, tokens: int, end: int) -> None:
        """Give back the memory that a prefill of `tokens` up to position `end` needs."""
        if tokens > SHORT_PROMPT_TOKENS:
            self._steps = 0
            self._borrow(0)
        elif self._borrowed and (parts := self._parts_left(end)) < self._parts:
            self._borrow(parts)

    def drain(self) -> None:
        """Leave no read under way, and try again any mirror that has failed."""
        for cache in self.all:
            cache.drain()
        self.loader.reconnect()

    def remember(self) -> None:
        """Write the record, if it has news. It only saves time, so a folder that refuses it is no error."""
        usage = self.usage
        if self._recorded in (None, usage.hits + usage.misses):
            return
        uses = {name: usage.uses[keys.start : keys.stop] for name, keys in usage.layers.items()}
        self._recorded = usage.hits + usage.misses
        with suppress(OSError):
            self._record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(self._record) as file:
                file.write(json.dumps({"version": VERSION, "uses": uses}).encode())

    def close(self) -> None:
        self.drain()
        self.remember()
        for cache in self.all:
            cache.slots.close()

    def _new_cache(self, expert: StoredExpert, count: int) -> ExpertCache:
        return ExpertCache(self.usage, Slots((matrix.form for matrix in expert), count, self.loader))

    def _parts_left(self, positions: int) -> int:
        """How many parts of the spare memory the state leaves. A pass may copy its KV caches, or double them."""
        assert self._loaded_bytes is not None
        spare = self._spare
        borrowed = self._borrowed.slots.count * self._main_expert.nbytes if self._borrowed else 0
        state = mx.get_active_memory() - self._loaded_bytes - borrowed + positions * spare.per_token
        return min(max(_PARTS - math.ceil(_PARTS * (state - spare.state_bytes) / spare.nbytes), 0), _PARTS)

    def _borrow(self, parts: int) -> None:
        """Replace the cache in spare memory by one of this many parts. The most recently used experts move along."""
        if borrowed := self._borrowed:
            self.of |= dict.fromkeys(self._main_layers, self._main)
            self._borrowed = None
            try:
                borrowed.move_to(self._main, self.usage.layers.values())
            finally:
                borrowed.slots.close()
        self._parts = parts  # already, so that if the allocation fails, it is not tried again at each step
        count = self._spare.nbytes * parts // _PARTS // self._main_expert.nbytes
        if borrowed or count >= self._least:
            mx.clear_cache()  # MLX would keep the freed stack, or a prefill's scratch
        if count >= self._least:
            names = self._layers_for(count)
            self._borrowed = self._new_cache(self._main_expert, count)
            self.of |= dict.fromkeys(names, self._borrowed)
            self._main.move_to(self._borrowed, [self.usage.layers[name] for name in names])

    def _layers_for(self, count: int) -> list[str]:
        """The layers that a borrowed cache of `count` slots serves: so many that each has about its share of slots."""
        names = self._main_layers
        share = round(len(names) * count / (count + self._main.slots.count))
        to_fill = math.ceil(count / len(self.usage.layers[names[0]]))
        return names[: max(min(share, len(names) - 1), to_fill)]

    def _recorded_uses(self) -> list[int]:
        """How often earlier runs used each expert. A record that is damaged or of another version is ignored."""
        uses = [0] * len(self.usage.experts)
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError):
            document = json.loads(self._record.read_bytes())
            if document["version"] == VERSION:
                for name in self.usage.layers.keys() & document["uses"].keys():
                    for key, count in zip(self.usage.layers[name], document["uses"][name], strict=True):
                        uses[key] = (int(count) + 1) // 2  # halved, so that new habits can win
        return uses

    def _hottest(self, cache: ExpertCache) -> dict[int, int]:
        """The most used experts of a cache's layers, as many as fit, each with its number of uses."""
        uses = self.usage.uses
        used = [
            key for name, keys in self.usage.layers.items() if self.of[name] is cache for key in keys if uses[key] > 0
        ]
        return {key: uses[key] for key in sorted(used, key=uses.__getitem__, reverse=True)[: cache.slots.count]}

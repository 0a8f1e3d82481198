"""Which expert lies in which slot, and which makes way for a miss.

The least recently used expert goes. Time is counted in tokens, so a prompt, though it runs a layer at a time, leaves
the cache much as if its tokens had been decoded one by one. That is what its reply needs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.checkpoint.stored import StoredExpert
from ds4mlx.offload.disk_queue import Priority
from ds4mlx.offload.slots import Slots

Times = NDArray[np.float64]
"""A time for each slot, in tokens: its last use or, as `worth`, its rank for eviction. The earliest goes first."""

SHORT_PROMPT_TOKENS = 512
"""A longer prompt reads nearly every expert, and needs the memory that the expert caches borrow while decoding."""

_FREE = -np.inf  # a slot's time of last use, if it holds nothing
_UNUSED = -1e12  # if it holds a wrong guess, or what only the early part of a long prompt used
_WARMED = -1e6  # if it holds what earlier runs used
_HELD = 1e18  # a slot's worth while a prompt has yet to use it
_SPARED = np.inf  # and while it must not be evicted at all

_QUIET_HITS = 6  # for each layer: after a token's worth of hits with no miss, a guess is nearly always wrong
_WARM_BATCH = 64


@dataclass(eq=False)
class ActivePrompt:
    """A prompt on its way through the layers."""

    tokens: int
    held: set[int] = field(default_factory=set)  # experts that its later chunks, or its next layer, will probably use

    @property
    def is_long(self) -> bool:
        return self.tokens > SHORT_PROMPT_TOKENS

    @property
    def duration(self) -> int:
        """The time that it takes on the caches' clock. Its uses of experts before that time are not counted."""
        return min(self.tokens, SHORT_PROMPT_TOKENS)


class SlotTable(NamedTuple):
    """The slots of those of a layer's experts that are in memory, for the host and for the GPU."""

    slots: dict[int, int]  # by the expert's place in the layer
    array: mx.array  # int32 [experts], with -1 for the others


class Usage:
    """A model's routed experts and the record of their use, which all of its caches share.

    An expert's key is its index in `experts`, and `layers` has each layer's keys, in the model's order.
    """

    def __init__(self, layers: Mapping[str, Sequence[StoredExpert]]) -> None:
        self.experts: list[StoredExpert] = []
        self.layers: dict[str, range] = {}
        for name, layer in layers.items():
            self.layers[name] = range(len(self.experts), len(self.experts) + len(layer))
            self.experts += layer
        self.layer_of = [keys for keys in self.layers.values() for _ in keys]
        self.now = 0.0
        self.prompts: list[ActivePrompt] = []
        self.uses = [0] * len(self.experts)  # like the hits and misses, in decode steps only
        self.hits = 0
        self.misses = 0
        self.hits_since_miss = 0

    @property
    def is_quiet(self) -> bool:
        """Whether misses are so rare that guessing does not pay."""
        return self.hits_since_miss >= _QUIET_HITS * len(self.layers)

    def begin(self, prompt: ActivePrompt) -> None:
        """Let the time of a prompt pass. Its layers then say how long before its end each expert was used."""
        self.now += prompt.duration
        self.prompts.append(prompt)

    def end(self, prompt: ActivePrompt) -> None:
        self.prompts.remove(prompt)


class ExpertCache:
    """An LRU cache of experts in one stack of slots. It serves layers whose experts have that stack's form."""

    def __init__(self, usage: Usage, slots: Slots) -> None:
        self.usage = usage
        self.slots = slots
        self._slot_of: dict[int, int] = {}
        self._tables: dict[range, SlotTable] = {}  # by layer, until one of its slots changes
        self._key_in = np.full(slots.count, -1)
        self._last_used: Times = np.full(slots.count, _FREE)
        self._guesses: set[int] = set()  # the keys that are read on a guess, until their layer's router has chosen
        self._fetched: Collection[int] = ()  # the slots of the latest fetch, which no guess may take

    def __contains__(self, key: int) -> bool:
        """Whether the expert has a slot, which may still be filling."""
        return key in self._slot_of

    def table(self, layer: range) -> SlotTable:
        """Where a layer's experts lie now, as far as they are whole."""
        if table := self._tables.get(layer):
            return table
        cached = {key - layer.start: self._slot_of[key] for key in layer if key in self._slot_of}
        whole = {expert: slot for expert, slot in cached.items() if self.slots.is_whole(slot)}
        table = SlotTable(whole, mx.array([whole.get(expert, -1) for expert in range(len(layer))]))
        if len(whole) == len(cached):
            self._tables[layer] = table
        return table

    def fetch(self, layer: range, keys: Collection[int]) -> dict[int, int]:
        """The slots of a decode step's experts in one layer, which must fit. Those not yet whole need a wait."""
        usage = self.usage
        usage.now += 1 / len(usage.layers)
        found = self._fetch(layer, keys, self._last_used)
        for key, slot in found.items():
            self._last_used[slot] = usage.now
            usage.uses[key] += 1
            if slot not in self.slots.filling:
                usage.hits += 1
                continue
            usage.misses += 1
            if self.slots.is_whole(slot):
                self.slots.wait(slot)
        return found

    def fetch_for_prompt(self, prompt: ActivePrompt, layer: range, ages: Mapping[int, int]) -> dict[int, int]:
        """As `fetch`. `ages` says for each key how many of the prompt's tokens follow the last that chose it."""
        found = self._fetch(layer, ages, self._worth(prompt, layer))
        self._touch({key: age for key, age in ages.items() if age < prompt.duration})
        return found

    def guess(
        self, layer: range, keys: Iterable[int], most: int, priority: Priority, prompt: ActivePrompt | None = None
    ) -> None:
        """Start on up to `most` experts that a layer may choose, the likeliest first. Its fetch drops the rest."""
        missing = [key for key in dict.fromkeys(keys) if key not in self._slot_of]
        if not missing:
            return
        worth = self._worth(prompt, layer) if prompt else self._last_used
        worth = self._ranked(worth, spared=[*self._fetched, *self.slots.pinned])
        guesses = missing[: min(most, int((worth < _HELD).sum()) // 2)]
        self._guesses.update(guesses)
        self._read(guesses, worth, priority)
        self._touch(dict.fromkeys(guesses, 0))

    def prefetch(self, keys: Collection[int]) -> None:
        """Start on experts that this step is sure to fetch, unless they would crowd the cache."""
        if 4 * len(keys) <= self.slots.count:
            self._load(keys, self._last_used, Priority.AHEAD)
            self._touch(dict.fromkeys(keys, 0))

    def warm(self, uses: Mapping[int, int], advance: Callable[[int], None]) -> None:
        """Read these experts, which must fit. The fewer `uses` one had in earlier runs, the sooner it will go."""
        self._last_used[self._key_in >= 0] = _UNUSED
        ages = {key: self.usage.now - _WARMED + 1 / count for key, count in uses.items()}
        self._touch(ages)
        keys = iter(uses)
        while batch := list(islice(keys, _WARM_BATCH)):
            for key, slot in self._load(batch, self._last_used, Priority.MISS).items():
                self.slots.wait(slot)
                advance(self.usage.experts[key].nbytes)
            self._touch({key: ages[key] for key in batch})

    def move_to(self, other: ExpertCache, layers: Iterable[range]) -> None:
        """Give up these layers' experts. They are copied into `other`, where they are more recent than its own."""
        self.drain()
        slots = [self._slot_of[key] for layer in layers for key in layer if key in self._slot_of]
        for slot in sorted(slots, key=lambda slot: -self._last_used[slot]):
            key, last_used = int(self._key_in[slot]), self._last_used[slot]
            self._forget(slot)
            victim = int(other._last_used.argmin())
            if key not in other and other._last_used[victim] < last_used:
                other._forget(victim)
                other.slots.copy(victim, self.slots, slot)
                other._assign(victim, key, last_used)

    def drain(self) -> None:
        """Leave no read under way, and forget what a failure or an interrupt has spoilt."""
        spoilt = set(self.slots.cancel_all())
        self._slot_of = {key: slot for key, slot in self._slot_of.items() if slot not in spoilt}
        self._tables.clear()
        self._key_in[:] = -1
        self._key_in[list(self._slot_of.values())] = list(self._slot_of)
        self._last_used[self._key_in < 0] = _FREE
        self._guesses.clear()
        self.slots.reset()

    def _fetch(self, layer: range, keys: Collection[int], worth: Times) -> dict[int, int]:
        wrong = self._settle_guesses(layer, keys) if self._guesses else {}
        found = self._load(keys, worth, Priority.MISS)
        # Only now do the wrong guesses make way, so that no miss has to wait for the pieces that they have in flight.
        for key, is_whole in wrong.items():
            if key in self._slot_of and is_whole:
                self._last_used[self._slot_of[key]] = _UNUSED
            elif key in self._slot_of:
                self._forget(self._slot_of[key])
        self._fetched = found.values()
        if self.slots.filling.keys().isdisjoint(self._fetched):
            self.usage.hits_since_miss += len(found)
        else:
            self.usage.hits_since_miss = 0
        return found

    def _settle_guesses(self, layer: range, keys: Collection[int]) -> dict[int, bool]:
        """End a layer's guesses, now that it has chosen `keys`. Returns the wrong ones, and whether each is whole."""
        wrong = {}
        for key in [key for key in self._guesses if key in layer]:
            if key in keys:
                self._guesses.remove(key)
                self._last_used[self._slot_of[key]] = _UNUSED  # so that the age of its real use counts
            elif not any(key in prompt.held for prompt in self.usage.prompts):
                self._guesses.remove(key)
                wrong[key] = self.slots.cancel(self._slot_of[key])
        return wrong

    def _load(self, keys: Collection[int], worth: Times, priority: Priority) -> dict[int, int]:
        """Each expert's slot, after starting to read those that have none."""
        found = {key: self._slot_of[key] for key in keys if key in self._slot_of}
        if self.slots.filling and priority == Priority.MISS:
            for slot in found.values():
                self.slots.promote(slot)
        if len(found) < len(keys):
            missing = [key for key in keys if key not in found]
            self._read(missing, self._ranked(worth, spared=found.values()), priority)
            found |= {key: self._slot_of[key] for key in missing}
        return found

    def _touch(self, ages: Mapping[int, float]) -> None:
        for key, age in ages.items():
            if (slot := self._slot_of.get(key)) is not None:
                self._last_used[slot] = max(self._last_used[slot], self.usage.now - age)

    def _worth(self, prompt: ActivePrompt, layer: range) -> Times:
        """What each slot is worth to a prompt that is at `layer`. The layers to come are a whole prompt behind."""
        return np.where(self._key_in >= layer.start, self._last_used + prompt.duration, self._last_used)

    def _ranked(self, worth: Times, spared: Iterable[int]) -> Times:
        """A copy of `worth` in which what prompts hold goes last, and the slots `spared` never go."""
        worth = worth.copy()
        for prompt in self.usage.prompts:
            worth[[self._slot_of[key] for key in prompt.held if key in self._slot_of]] = _HELD
        worth[list(spared)] = _SPARED
        return worth

    def _read(self, keys: list[int], ranked: Times, priority: Priority) -> None:
        """Start to read experts into the slots that rank lowest."""
        for key in keys:
            slot = int(ranked.argmin())
            assert ranked[slot] < _SPARED
            ranked[slot] = _SPARED
            self._forget(slot)
            self.slots.read(slot, self.usage.experts[key], priority)
            self._assign(slot, key, _UNUSED)

    def _assign(self, slot: int, key: int, last_used: float) -> None:
        self._tables.pop(self.usage.layer_of[key], None)
        self._last_used[slot] = last_used
        self._key_in[slot] = key
        self._slot_of[key] = slot

    def _forget(self, slot: int) -> None:
        key = int(self._key_in[slot])
        if key >= 0:
            self._tables.pop(self.usage.layer_of[key], None)
        self._slot_of.pop(key, None)
        self._guesses.discard(key)
        self._key_in[slot] = -1
        self._last_used[slot] = _FREE

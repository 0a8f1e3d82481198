"""Which expert lies in which slot, and which makes way for a miss.

The least recently used expert goes. Time is counted in tokens, so a prompt, though it runs a layer at a time, leaves
the cache much as if its tokens had been decoded one by one. That is what its reply needs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ds4mlx.checkpoint.stored import StoredExpert
from ds4mlx.config import MAX_SHORT_TOKENS
from ds4mlx.offload.disk_queue import Priority
from ds4mlx.offload.loader import ExpertLoader
from ds4mlx.offload.slots import Slots

Times = NDArray[np.float64]
"""A time for each slot, in tokens: its last use or, as `worth`, its rank for eviction. The earliest goes first."""

_FREE = -np.inf  # a slot's time of last use, if it holds nothing
_UNUSED = -1e12  # if it holds a wrong guess
_WARMED = -1e6  # if it holds what earlier runs used
_RESERVED = np.inf  # if it is part of a staging area

_QUIET_HITS = 6  # for each layer: after a token's worth of hits with no miss, a guess is nearly always wrong
_WARM_BATCH = 64


class ExpertCache:
    """An LRU cache of the routed experts of layers that have one shape and format.

    An expert's key is its index in `experts`, and `keys` has each layer's, in the model's order.
    """

    def __init__(self, layers: Mapping[str, Sequence[StoredExpert]], count: int, loader: ExpertLoader) -> None:
        self.experts: list[StoredExpert] = []
        self.keys: dict[str, range] = {}
        for name, layer in layers.items():
            self.keys[name] = range(len(self.experts), len(self.experts) + len(layer))
            self.experts += layer
        self.slots = Slots((matrix.form for matrix in self.experts[0]), count, loader)
        self.capacity = count  # the slots that are not reserved
        self.uses = [0] * len(self.experts)  # like the hits and misses, in decode steps only
        self.hits = 0
        self.misses = 0
        self._slot_of: dict[int, int] = {}
        self._key_in = np.full(count, -1)
        self._last_used: Times = np.full(count, _FREE)
        self._now = 0.0
        self._prompt_tokens = 0
        self._guesses: set[int] = set()  # the keys that are read on a guess, until their layer's router has chosen
        self._hits_since_miss = 0

    def fetch(self, layer: range, keys: Collection[int]) -> dict[int, int]:
        """The slots of a decode step's experts in one layer, at most `capacity`. Those being filled need a wait."""
        self._now += 1 / len(self.keys)
        found = self._fetch(layer, dict.fromkeys(keys, 0), self._last_used)
        for key, slot in found.items():
            self.uses[key] += 1
            if self.slots.is_from_disk(slot):
                self.misses += 1
            else:
                self.hits += 1
        return found

    def begin_prompt(self, tokens: int) -> None:
        """Let the time of a prompt pass. Its layers then say how long before its end each expert was used."""
        self._prompt_tokens = min(tokens, MAX_SHORT_TOKENS)
        self._now += self._prompt_tokens

    def fetch_for_prompt(self, layer: range, ages: Mapping[int, int]) -> dict[int, int]:
        """As `fetch`. `ages` says for each key how many of the prompt's tokens follow the last that chose it."""
        return self._fetch(layer, ages, self._worth(layer))

    def guess(self, layer: range, keys: Iterable[int], most: int, priority: Priority) -> None:
        """Start on up to `most` experts that a layer may choose, the likeliest first. Its fetch drops the rest."""
        if self._hits_since_miss >= _QUIET_HITS * len(self.keys):
            return
        missing = (key for key in dict.fromkeys(keys) if key not in self._slot_of)
        spare = max(0, self.capacity - len(self.slots.pinned))
        guesses = list(islice(missing, min(most, spare // 2)))
        if guesses:
            worth = self._last_used if priority == Priority.GUESS else self._worth(layer)
            self._guesses.update(guesses)
            self._read(guesses, self._victims(len(guesses), worth, self.slots.pinned), priority)

    def prefetch(self, keys: Collection[int]) -> None:
        """Start on experts that this step is sure to fetch, unless they would crowd the cache."""
        if 4 * len(keys) <= self.capacity:
            self._load(dict.fromkeys(keys, 0), self._last_used, Priority.AHEAD)

    def __contains__(self, key: int) -> bool:
        """Whether the expert has a slot, which may still be filling."""
        return key in self._slot_of

    def whole_slot(self, key: int) -> int | None:
        """The slot that holds all of an expert, if any does. It waits for a copy, which is faster than a read."""
        slot = self._slot_of.get(key)
        if slot is None:
            return None
        if not self.slots.is_from_disk(slot):
            self.slots.wait(slot)
        return slot if self.slots.is_whole(slot) else None

    def keep(self, layer: range, sources: Mapping[int, int], ages: Mapping[int, int]) -> None:
        """Note a prompt's use of experts that are staged in the slots `sources`, and copy in those worth a slot."""
        self._touch(ages)
        self._copy_in({key: (sources[key], self._now - age) for key, age in ages.items()}, self._worth(layer))

    def reserve(self, area: range) -> None:
        """Give up a run of slots for staging. Its experts move to other slots, where those hold colder ones."""
        keys = {slot: int(self._key_in[slot]) for slot in area if self._key_in[slot] >= 0}
        whole = {key: (slot, self._last_used[slot]) for slot, key in keys.items() if self.slots.cancel(slot)}
        for slot in keys:
            self._forget(slot)
        self._last_used[area] = _RESERVED
        self.capacity -= len(area)
        self._copy_in(whole, self._last_used)

    def release(self, area: range) -> None:
        """Take back reserved slots, as free ones."""
        self._last_used[area] = _FREE
        self.capacity += len(area)

    def hottest(self) -> list[int]:
        """As many of the experts that have been used as fit, the most used first."""
        used = [key for key, count in enumerate(self.uses) if count > 0]
        return sorted(used, key=self.uses.__getitem__, reverse=True)[: self.capacity]

    def warm(self, keys: Sequence[int], advance: Callable[[int], None]) -> None:
        """Fill the cache with these, of which the first will be the last to go."""
        self._last_used[self._key_in >= 0] = _UNUSED
        ages = {key: self._now - _WARMED + rank for rank, key in enumerate(keys)}
        self._touch(ages)
        for start in range(0, len(keys), _WARM_BATCH):
            batch = {key: ages[key] for key in keys[start : start + _WARM_BATCH]}
            for key, slot in self._load(batch, self._last_used, Priority.MISS).items():
                self.slots.wait(slot)
                advance(self.experts[key].nbytes)

    def drain(self) -> None:
        """Leave no read under way and no slot reserved, and forget what a failure or an interrupt has spoilt."""
        spoilt = set(self.slots.cancel_all())
        self._slot_of = {key: slot for key, slot in self._slot_of.items() if slot not in spoilt}
        self._key_in[:] = -1
        self._key_in[list(self._slot_of.values())] = list(self._slot_of)
        self._last_used[self._key_in < 0] = _FREE
        self.capacity = self.slots.count
        self._guesses.clear()
        self.slots.reset()

    def _fetch(self, layer: range, ages: Mapping[int, float], worth: Times) -> dict[int, int]:
        guesses = {key for key in self._guesses if key in layer}
        self._guesses -= guesses
        wrong = {self._slot_of[key]: key for key in guesses if key not in ages}
        whole = {slot for slot in wrong if self.slots.cancel(slot)}
        for key in guesses & ages.keys():
            self._last_used[self._slot_of[key]] = _UNUSED  # so that the age of its real use counts
        found = self._load(ages, worth, Priority.MISS)
        # Only now do the wrong guesses make way, so that no miss has to wait for the pieces that they have in flight.
        for slot, key in wrong.items():
            if self._slot_of.get(key) == slot:
                self._last_used[slot] = _UNUSED
                if slot not in whole:
                    self._forget(slot)
        missed = any(map(self.slots.is_from_disk, found.values()))
        self._hits_since_miss = 0 if missed else self._hits_since_miss + len(found)
        return found

    def _load(self, ages: Mapping[int, float], worth: Times, priority: Priority) -> dict[int, int]:
        found = {key: self._slot_of[key] for key in ages if key in self._slot_of}
        if priority == Priority.MISS:
            for slot in found.values():
                self.slots.promote(slot)
        if missing := [key for key in ages if key not in found]:
            victims = self._victims(len(missing), worth, found.values())
            self._read(missing, victims, priority)
            self._last_used[victims] = _UNUSED
            found.update(zip(missing, victims, strict=True))
        self._touch(ages)
        return found

    def _touch(self, ages: Mapping[int, float]) -> None:
        for key, age in ages.items():
            if (slot := self._slot_of.get(key)) is not None:
                self._last_used[slot] = max(self._last_used[slot], self._now - age)

    def _worth(self, layer: range) -> Times:
        """What each slot is worth to a prompt that is at `layer`. The layers to come are a whole prompt behind."""
        return self._last_used + self._prompt_tokens * (self._key_in >= layer.start)

    def _victims(self, count: int, worth: Times, spared: Iterable[int] = ()) -> list[int]:
        """The slots that are worth least, in order."""
        worth = worth.copy()
        worth[list(spared)] = _RESERVED
        victims = []
        for _ in range(count):
            slot = int(worth.argmin())
            assert worth[slot] < _RESERVED
            worth[slot] = _RESERVED
            victims.append(slot)
        return victims

    def _read(self, keys: list[int], slots: list[int], priority: Priority) -> None:
        for key, slot in zip(keys, slots, strict=True):
            self._forget(slot)
            self.slots.read(slot, self.experts[key], priority)
            self._assign(slot, key, self._now)

    def _copy_in(self, experts: Mapping[int, tuple[int, float]], worth: Times) -> None:
        """`experts` has each one's reserved slot and time of last use. They replace only what is worth less."""
        missing = sorted((key for key in experts if key not in self._slot_of), key=lambda key: -experts[key][1])
        missing = missing[: self.capacity]
        for key, slot in zip(missing, self._victims(len(missing), worth), strict=True):
            source, last_used = experts[key]
            if worth[slot] >= last_used:
                break
            self._forget(slot)
            self.slots.copy(slot, source)
            self._assign(slot, key, last_used)

    def _assign(self, slot: int, key: int, last_used: float) -> None:
        self._last_used[slot] = last_used
        self._key_in[slot] = key
        self._slot_of[key] = slot

    def _forget(self, slot: int) -> None:
        key = int(self._key_in[slot])
        self._slot_of.pop(key, None)
        self._guesses.discard(key)
        self._key_in[slot] = -1
        self._last_used[slot] = _FREE

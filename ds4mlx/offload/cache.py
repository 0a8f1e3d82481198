"""Which expert lies in which slot.

A step takes its experts wherever they lie, and a miss replaces the one that has gone unused for longest. Prefill uses
a bay: a run of slots that holds a layer's experts in order, so that MLX sees the very stack, and picks the very kernel,
that it would for a resident layer. Only the bays are overwritten, so a long prompt leaves the rest of the pool warm.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from ds4mlx.checkpoint.stored import StoredExpert
from ds4mlx.offload.slots import THREADS, Slots
from ds4mlx.quant.matrix import ExpertStack

_GUESSES = 2  # for each layer: about as many reads as can hide behind the GPU's work on it
_TRUST_MEMORY = 0.02
_NEARLY_ALL = 0.92


class ExpertCache:
    """For layers whose experts have one form. An expert's key is its place in `experts`; `keys` has each layer's."""

    def __init__(self, layers: Mapping[str, Sequence[StoredExpert]], count: int, page_cache: bool = True) -> None:
        self.experts: list[StoredExpert] = []
        self.keys: dict[str, range] = {}
        for name, layer in layers.items():
            self.keys[name] = range(len(self.experts), len(self.experts) + len(layer))
            self.experts += layer
        self.slots = Slots((matrix.form for matrix in self.experts[0]), count, page_cache)
        self.uses = [0] * len(self.experts)  # like the next two, in steps only
        self.hits = self.misses = 0
        self.trust = 0.0  # the share of recent guesses that came true
        self.prefilling = False
        self.staging_size = min(count, max(map(len, layers.values())))
        self._staging_areas = min(2, count // self.staging_size)
        self._slot_of: OrderedDict[int, int] = OrderedDict()  # by key, the least recently used first
        self._key_in: dict[int, int] = {}  # by slot; while prefilling, a bay's slot is here and not in `_slot_of`
        self._free = list(range(count))  # taken from the end, so the bays fill last
        self._guessed: Sequence[int] = ()
        self._staged: tuple[range, set[int]] = range(0), set()  # the latest layer in a bay, and what it has needed
        self._coverage = 1.0

    def fetch(self, keys: Collection[int]) -> dict[int, int]:
        """The slots of some experts, no more of them than there are slots. Those in `slots.filling` need a wait."""
        if self.prefilling:
            self.rest()
        for key in self._guessed:
            self.trust += _TRUST_MEMORY * ((key in keys) - self.trust)
        self._guessed = ()
        self._load(keys)
        found = {key: self._slot_of[key] for key in keys}
        for key, slot in found.items():
            self.uses[key] += 1
            if slot in self.slots.filling:
                self.misses += 1
            else:
                self.hits += 1
        return found

    def guess(self, keys: Iterable[int]) -> None:
        """The next `fetch` may want these, the likeliest first. A wrong guess costs a whole read, so guesses are always
        scored, but acted on only while most come true.
        """
        self._guessed = [key for key in dict.fromkeys(keys) if key not in self._slot_of][:_GUESSES]
        if self.trust > 0.5:
            self.prefetch(self._guessed)

    def prefetch(self, keys: Collection[int]) -> None:
        """Start on experts that will soon be fetched, unless they would crowd the pool."""
        if not self.prefilling and 4 * len(keys) <= self.slots.count:
            self._load(keys)

    def hottest(self) -> list[int]:
        """As many of the experts that have been used as fit, the most used first."""
        used = [key for key, count in enumerate(self.uses) if count > 0]
        return sorted(used, key=self.uses.__getitem__, reverse=True)[: self.slots.count]

    def warm(self, keys: Sequence[int], advance: Callable[[int], None]) -> None:
        """Fill the pool with these, the last to be replaced first."""
        self._load(keys)
        for key in keys:
            self.slots.wait(self._slot_of[key])
            advance(self.experts[key].nbytes)
        for key in reversed(keys):
            self._slot_of.move_to_end(key)

    def stage(self, band: range, needed: Collection[int]) -> ExpertStack:
        """A stack of the experts `band`, at most `staging_size` of one layer's, in which those `needed` are whole.

        The work that reads it must be evaluated before the next call.
        """
        if band != self._staged[0]:
            earlier, used = self._staged
            self._coverage = len(used) / len(earlier) if earlier else self._coverage
            self._staged = (band, set())
        self._staged[1].update(needed)
        first = self._fill_staging(band, needed)
        for key in needed:
            self.slots.wait(first + key - band.start)
        return ExpertStack(*(matrix[first : first + len(band)] for matrix in self.slots.stack))

    def expect(self, layer: range, choices: int) -> None:
        """Prefill will soon make this many choices among a layer's experts. If it should need nearly all, read them."""
        self._begin_prefill()
        if self._staging_areas == 2 and choices >= 8 * len(layer) and self._coverage >= _NEARLY_ALL:
            self._fill_staging(layer, layer)

    def rest(self) -> None:
        """Leave no read under way, and forget every slot that a failure or an interrupt has spoilt."""
        slots = self.slots
        spoilt = set(slots.settle(list(slots.filling)))
        self._slot_of = OrderedDict((key, slot) for key, slot in self._slot_of.items() if slot not in spoilt)
        self._key_in = {slot: key for key, slot in self._slot_of.items()}
        self._free = [slot for slot in range(slots.count) if slot not in self._key_in]
        self.prefilling = False
        self._staged = (range(0), set())
        self._coverage = 1.0
        slots.filling.clear()
        slots.recall()

    def _load(self, keys: Collection[int]) -> None:
        missing = []
        for key in keys:  # first, so that none of them makes way for another
            if key in self._slot_of:
                self._slot_of.move_to_end(key)
            else:
                missing.append(key)
        for key in missing:
            slot = self._free.pop() if self._free else self._slot_of.popitem(last=False)[1]
            self.slots.read(slot, self.experts[key], urgent=3 * len(missing) <= THREADS)
            self._slot_of[key] = slot
            self._key_in[slot] = key

    def _begin_prefill(self) -> None:
        if not self.prefilling:
            self.rest()
            self.prefilling = True

    def _fill_staging(self, band: range, keys: Iterable[int]) -> int:
        """Returns the bay's first slot. Layers take the bays in turn, so one is filled while the other is in use."""
        self._begin_prefill()
        first = band.start // len(band) % self._staging_areas * self.staging_size
        for key in keys:
            slot = first + key - band.start
            if self._key_in.get(slot) == key:
                continue
            if self._slot_of.get(former := self._key_in.pop(slot, -1)) == slot:
                del self._slot_of[former]
            if (
                source := self._slot_of.get(key, -1)
            ) >= self._staging_areas * self.staging_size:  # a bay's may be overwritten
                self.slots.copy(slot, source)
            else:
                self.slots.read(slot, self.experts[key])
            self._key_in[slot] = key
        return first

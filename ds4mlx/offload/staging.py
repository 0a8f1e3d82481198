"""Staging for long prompts: a run of slots that holds one layer's experts in order.

MLX multiplies matrices, and not vectors, only if a stack has several rows for each of its experts. So a long prompt
cannot use experts where they lie in a cache of thousands. It borrows up to two runs of the cache's slots, and one is
filled while the other is in use.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from ds4mlx.offload.cache import ExpertCache
from ds4mlx.offload.disk_queue import Priority


@dataclass(eq=False)
class ActivePrefill:
    """What the expert caches know of one run of a `LayerwisePrefill`: how much work it has, and whether it has ended.

    Prefills take turns, so this also says whose a staging area is. Its areas are held for it until it has `finished`.
    """

    tokens: Sequence[Sequence[int]]  # [layer][chunk]: how many of the chunk's tokens go through the layer's experts
    finished: bool = False


@dataclass(eq=False)
class _Area:
    """A run of reserved slots, whose first is for the first key of `band`."""

    slots: range
    band: range = range(0)
    filled: set[int] = field(default_factory=set)  # keys whose fills have started
    users: set[ActivePrefill] = field(default_factory=set)  # those that are not done with the band

    @property
    def in_use(self) -> bool:
        return any(not user.finished for user in self.users)

    def slot(self, key: int) -> int:
        return self.slots[key - self.band.start]


class Staging:
    """The staging areas of one cache. Decode steps and short prompts leave them alone, and so lose a prefill no read.

    An area holds a band of `size` keys, which is a whole layer unless the cache is smaller than that.
    """

    def __init__(self, cache: ExpertCache) -> None:
        count = cache.slots.count
        self.cache = cache
        self.size = min(count, max(map(len, cache.keys.values())))
        self._most_areas = 2 if count >= 2.5 * self.size else 1  # two only if that leaves room for decode steps
        self._areas: list[_Area] = []
        self._prefills: set[ActivePrefill] = set()

    def stage(self, prefill: ActivePrefill, band: range, keys: Collection[int], last: bool) -> range:
        """Start to fill the slots of `keys`, and return all of the band's. `last` says that no more will be needed."""
        area = self._area_for(prefill, band) or self._assign(self._areas[0], prefill, band)
        slots = self.cache.slots
        if last and area.users == {prefill}:
            area.filled -= {key for key in area.filled.difference(keys) if not slots.cancel(area.slot(key))}
        for key in area.filled.intersection(keys):
            slots.promote(area.slot(key))
        self._fill(area, keys, Priority.MISS)
        return area.slots[: len(band)]

    def read_ahead(self, prefill: ActivePrefill, layer: range, keys: Iterable[int]) -> None:
        """Start on experts that a layer will probably need, the likeliest first, if an area is free for them."""
        if len(layer) <= self.size and (area := self._area_for(prefill, layer)):
            self._fill(area, keys, Priority.AHEAD)

    def done(self, prefill: ActivePrefill, band: range) -> None:
        """The prefill has queued all of its work on a band."""
        for area in self._areas:
            if area.band == band:
                area.users.discard(prefill)

    def make_room(self, least: int) -> None:
        """Give the areas back to the cache if no prefill is left, or if it would have fewer than `least` slots."""
        if self._areas and (self.cache.capacity < least or all(prefill.finished for prefill in self._prefills)):
            areas = self._areas
            self.reset()
            for area in areas:
                self._empty(area)
                self.cache.release(area.slots)

    def reset(self) -> None:
        """Forget the areas, for a cache that takes all of its slots back."""
        self._areas = []
        self._prefills = set()

    def _area_for(self, prefill: ActivePrefill, band: range) -> _Area | None:
        """The area that has the band, or else one that nobody is using."""
        self._prefills = {prefill, *(other for other in self._prefills if not other.finished)}
        for area in self._areas:
            if area.band == band:
                area.users.add(prefill)
                return area
        for area in self._areas:
            if not area.in_use:
                return self._assign(area, prefill, band)
        if len(self._areas) == self._most_areas:
            return None
        first = self.cache.slots.count - (len(self._areas) + 1) * self.size  # the cache fills its last slots last
        area = _Area(range(first, first + self.size))
        self.cache.reserve(area.slots)
        self._areas.append(area)
        return self._assign(area, prefill, band)

    def _assign(self, area: _Area, prefill: ActivePrefill, band: range) -> _Area:
        self._empty(area)
        area.band = band
        area.users = {prefill}
        return area

    def _empty(self, area: _Area) -> None:
        for key in area.filled:
            self.cache.slots.cancel(area.slot(key))
        area.filled = set()

    def _fill(self, area: _Area, keys: Iterable[int], priority: Priority) -> None:
        cache = self.cache
        for key in keys:
            if key not in area.filled:
                if (source := cache.whole_slot(key)) is None:
                    cache.slots.read(area.slot(key), cache.experts[key], priority)
                else:
                    cache.slots.copy(area.slot(key), source)
                area.filled.add(key)

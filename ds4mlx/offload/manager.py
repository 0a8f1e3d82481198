"""A model's expert caches, and the file in which they remember which experts were in demand."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ds4mlx.checkpoint.disk import Meter, ProgressCallback
from ds4mlx.checkpoint.stored import StoredExpert
from ds4mlx.files import atomic_write
from ds4mlx.layers.context import BuildContext
from ds4mlx.offload.cache import ExpertCache
from ds4mlx.offload.experts import StreamedExperts
from ds4mlx.offload.loader import ExpertLoader
from ds4mlx.offload.staging import Staging

VERSION = 1


class ExpertCacheManager:
    """The owner of a model's expert caches, one for each shape and format of expert.

    `slots` are divided among them by their numbers of experts, with at least `least` for each. They share `loader`,
    which the caller closes after them.
    """

    def __init__(
        self, layers: Mapping[str, Sequence[StoredExpert]], slots: int, least: int, record: Path, loader: ExpertLoader
    ) -> None:
        kinds: dict[object, dict[str, Sequence[StoredExpert]]] = defaultdict(dict)
        for name, layer in layers.items():
            kinds[tuple(matrix.form for matrix in layer[0])][name] = layer
        total = sum(map(len, layers.values()))
        self.all = [
            ExpertCache(kind, max(least, slots * sum(map(len, kind.values())) // total), loader)
            for kind in kinds.values()
        ]
        self.of = {name: cache for cache in self.all for name in cache.keys}
        self.loader = loader
        self._staging = {cache: Staging(cache) for cache in self.all}
        self._record = record
        self._recorded: int | None = None  # how many uses the record has seen; while None, it is never written

    @property
    def counts(self) -> tuple[int, int, int]:
        """Hits, misses and bytes read, so far."""
        return sum(cache.hits for cache in self.all), sum(cache.misses for cache in self.all), self.loader.bytes_read

    def streamed_experts(self, ctx: BuildContext, held: range) -> StreamedExperts:
        """The routed experts of the MoE layer that `ctx` builds. This is the hook of that name in `BuildContext`."""
        name = f"{ctx.weights.prefix}experts"
        cache = self.of[name]
        return StreamedExperts(ctx, held, self._staging[cache], cache.keys[name])

    def warm(self, progress: ProgressCallback | None, *, remember: bool) -> None:
        """Read the experts that earlier runs used most. A record that is damaged or of another version is ignored."""
        self.drain()
        for each in self.all:
            each.uses = [0] * len(each.uses)  # what loading has used says nothing
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError):
            document = json.loads(self._record.read_bytes())
            for name, uses in document["uses"].items() if document["version"] == VERSION else ():
                if cache := self.of.get(name):
                    for key, count in zip(cache.keys[name], uses, strict=True):
                        cache.uses[key] = (int(count) + 1) // 2  # halved, so that new habits can win
        self._recorded = sum(self.counts[:2]) if remember else None
        hottest = [cache.hottest() for cache in self.all]
        if total := sum(len(keys) * cache.experts[0].nbytes for cache, keys in zip(self.all, hottest, strict=True)):
            meter = Meter("Warming experts", total, progress)
            for cache, keys in zip(self.all, hottest, strict=True):
                cache.warm(keys, meter.advance)

    def drain(self) -> None:
        """Leave no read under way and no staging area, and try again any mirror that has failed."""
        for cache, staging in self._staging.items():
            staging.reset()
            cache.drain()
        self.loader.reconnect()

    def remember(self) -> None:
        """Write the record, if it has news. It only saves time, so a folder that refuses it is no error."""
        if self._recorded in (None, needed := sum(self.counts[:2])):
            return
        uses = {name: cache.uses[keys.start : keys.stop] for cache in self.all for name, keys in cache.keys.items()}
        self._recorded = needed
        with suppress(OSError):
            self._record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(self._record) as file:
                file.write(json.dumps({"version": VERSION, "uses": uses}).encode())

    def close(self) -> None:
        self.drain()
        self.remember()
        for cache in self.all:
            cache.slots.close()

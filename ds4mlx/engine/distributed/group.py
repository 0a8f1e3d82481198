"""What ranks say to each other: sums of arrays, and small values on which they must agree."""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.engine.distributed.watchdog import Watchdog, lost
from ds4mlx.errors import Error, InputError, RankError

T = TypeVar("T")

_FRAME = 252  # bytes of a message that travel with its length; enough for all that is said during a reply


class Ranks:
    """An `mx.distributed` group. Every rank must call the same methods in the same order."""

    def __init__(self, group: mx.distributed.Group) -> None:
        if not isinstance(group, mx.distributed.Group):
            raise InputError(f"group must be what mx.distributed.init() returns, not {group!r}.")
        self.group = group
        self.rank = group.rank()
        self.size = group.size()
        self.failure: str | None = None  # once set, the ranks are out of step for good
        self._watchdog = Watchdog(self.rank)
        weakref.finalize(self, self._watchdog.close)

    def broadcast(self, x: mx.array) -> mx.array:
        """Rank 0's x, evaluated. The others pass zeros of the same shape."""
        if x.size:
            x = mx.distributed.all_sum(mx.contiguous(x).view(mx.uint8), group=self.group).view(x.dtype)
        mx.eval(x)
        return x

    def sum(self, x: mx.array) -> mx.array:
        """The lazy sum of every rank's x [rows, dim], in one collective."""
        if self.size == 2 and len(x) > MAX_DECODE_TOKENS:  # two terms have one sum in either order
            return mx.distributed.all_sum(x, group=self.group)
        # all_sum adds each part of an array in another order, which would tie a row's bits to its place in the array.
        return reduce(mx.add, mx.split(mx.distributed.all_gather(x, group=self.group), self.size))

    def broadcast_object(self, value: T) -> T:
        """Rank 0's value, as JSON gives it back."""
        first: T = self.gather(None if self.rank else value)[0]
        return first

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. This waits as long as it takes, and a lost rank is a RankError."""
        message = json.dumps(value).encode()
        frames = self._gather(len(message).to_bytes(4) + message[:_FRAME], 4 + _FRAME)
        lengths = [int.from_bytes(frame[:4]) for frame in frames]
        messages = [frame[4:] for frame in frames]
        if max(lengths) > _FRAME:
            messages = self._gather(message, max(lengths))
        return [json.loads(message[:length]) for message, length in zip(messages, lengths, strict=True)]

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Around what each rank does alone. If it fails on any, it fails on all, and they stay in step."""
        try:
            yield
        except (Error, OSError) as error:
            self.gather(str(error))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise RankError(f"Rank {rank} failed: {failure}")

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Around work with collectives in it. Ranks cannot find each other again after a failure there."""
        self._check()
        try:
            with self._watchdog.watching():
                yield
        except BaseException as error:
            cause = str(error).rstrip(".") or type(error).__name__
            self.failure = self.failure or f"Rank {self.rank} cannot go on: {cause}. Start all ranks again."
            with suppress(RuntimeError):  # if it is stuck, better here, where the watchdog sees it, than at exit
                self._drain()
            if isinstance(error, Exception):
                raise RankError(self.failure) from error
            raise

    def _gather(self, data: bytes, size: int) -> list[bytes]:
        self._check()
        try:
            self._drain()
            mine = mx.array(np.frombuffer(data.ljust(size), np.uint8)[None])
            mx.eval(everyone := mx.distributed.all_gather(mine, group=self.group))
        except RuntimeError as error:
            self.failure = lost(self.rank)
            raise RankError(self.failure) from error
        return [row.tobytes() for row in np.array(everyone)]

    def _drain(self) -> None:
        """Wait for the collectives that are queued. They run on the CPU's stream, whatever the default device."""
        with self._watchdog.watching():
            mx.synchronize(mx.default_stream(mx.Device(mx.cpu)))

    def _check(self) -> None:
        if self.failure:
            raise RankError(self.failure)

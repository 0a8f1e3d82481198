"""One command under `mlx.launch`: rank 0 runs it, and the other ranks load what it loads and follow its generations."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import mlx.core as mx

from ds4mlx.checkpoint.disk import ProgressCallback
from ds4mlx.engine import machine
from ds4mlx.engine.distributed.executor import DistributedExecutor, Follower
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.engine.engine import Engine
from ds4mlx.engine.loading import load
from ds4mlx.errors import RankError


class DistributedRun:
    """The ranks of one `mlx.launch`, as a command sees them."""

    def __init__(self) -> None:
        machine.configure_mlx()
        try:
            self._ranks = Ranks(mx.distributed.init(strict=True))
        except (RuntimeError, ValueError) as error:
            raise RankError(f"The ranks cannot reach each other: {error} Check the hostfile and the links.") from error
        self.rank = self._ranks.rank
        self._engine: Engine | None = None

    def load(self, source: str | None, progress: ProgressCallback | None = None, **options: Any) -> Engine:
        """`ds4mlx.load`, on rank 0 and with it on all the others."""
        self._dismiss()
        plain = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in options.items()}
        self._ranks.broadcast_object({"source": source, **plain})
        self._engine = load(source, group=self._ranks.group, progress=progress, **options)
        self._engine.thread.stepping = True  # the other ranks only follow, so replies can be batched
        return self._engine

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Around rank 0's command. However that ends, the others are let go."""
        with closing(self._ranks):
            try:
                yield
            finally:
                if not (self._engine and self._engine.ranks and self._engine.ranks.failure):
                    with suppress(RankError):  # a load that failed has ended them, and must keep its own message
                        self._dismiss()
                        self._ranks.broadcast_object(None)

    def follow(self) -> None:
        """On the other ranks: load what rank 0 loads, and repeat its calls to the model until it lets go."""
        with closing(self._ranks):
            while options := self._ranks.broadcast_object(None):
                with load(**options, group=self._ranks.group) as engine, machine.awake():
                    assert engine.ranks
                    follower = Follower(engine.thread.scheduler.executor, engine.ranks, engine.new_sequence, True)
                    engine.thread.call(follower.follow)

    def _dismiss(self) -> None:
        if engine := self._engine:
            self._engine = None
            engine.close()
            if isinstance(executor := engine.thread.scheduler.executor, DistributedExecutor):
                executor.send("return", None)

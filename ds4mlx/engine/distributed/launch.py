"""One command under `mlx.launch`: rank 0 runs it, and the other ranks follow it as one long call."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import mlx.core as mx

from ds4mlx import hub
from ds4mlx.checkpoint.disk import ProgressCallback
from ds4mlx.engine import machine
from ds4mlx.engine.distributed.executor import Follower
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.engine.engine import Engine
from ds4mlx.engine.loading import ModelLoader
from ds4mlx.errors import RankError
from ds4mlx.files import PathLike
from ds4mlx.options import LoadOptions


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

    def load(
        self,
        source: PathLike | None = None,
        *,
        revision: str | None = None,
        download_dir: PathLike | None = None,
        progress: ProgressCallback | None = None,
        **options: Any,
    ) -> Engine:
        """`ds4mlx.load`, on rank 0 and with it on all the others."""
        self._release_followers()
        call = [[source or "demo", revision, download_dir], LoadOptions.of(options).given()]
        self._engine = self._load(self._ranks.broadcast_object(json.loads(json.dumps(call, default=str))), progress)
        return self._engine

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Around rank 0's command. However that ends, the others are let go."""
        try:
            yield
        finally:
            with suppress(RankError):  # a load that failed has ended them, and must keep its own message
                self._release_followers()
                self._ranks.broadcast_object(None)

    def follow(self) -> None:
        """On the other ranks: load what rank 0 loads, and repeat its calls to the model until it lets go."""
        while call := self._ranks.broadcast_object(None):
            with self._load(call, None) as engine, machine.awake():
                engine.apply(lambda executor: Follower(executor, self._ranks, executor.new_sequence).follow())

    def _load(self, call: list[Any], progress: ProgressCallback | None) -> Engine:
        ref, options = call
        return ModelLoader(LoadOptions.of(options), progress, self._ranks).load(hub.ModelRef(*ref))

    def _release_followers(self) -> None:
        if engine := self._engine:
            self._engine = None
            engine.close()
            if self._ranks.size > 1:
                self._ranks.broadcast_object([["return", None]])

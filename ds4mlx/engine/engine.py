"""An engine holds a model's weights. Sessions hold what has been said."""

from __future__ import annotations

import operator
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Self, Unpack

import mlx.core as mx

from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.dspark.policy import Policy
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.engine.distributed.session import DistributedSession
from ds4mlx.engine.events import Event, Reply, Stats
from ds4mlx.engine.memory.plan import Plan
from ds4mlx.engine.runner import ModelRunner
from ds4mlx.engine.session import Options, Session
from ds4mlx.engine.state.prefix_cache import PrefixCache
from ds4mlx.engine.state.session_file import SessionFiles
from ds4mlx.errors import InputError
from ds4mlx.files import PathLike, as_path
from ds4mlx.offload.manager import ExpertCacheManager
from ds4mlx.text.prompt import PromptLike
from ds4mlx.text.tokenizer import Tokenizer

DEMO_NAME = "ds4mlx-demo"


class Engine:
    """Made by `load`. It may be used from any thread, one at a time."""

    def __init__(
        self,
        name: str,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        runner: ModelRunner,
        plan: Plan,
        held: ExitStack,
        pools: ExpertCacheManager | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self.name = name
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.tokenizer = tokenizer
        self.plan = plan
        self.context = plan.context
        self.pools = pools
        self.ranks = ranks
        self.policy = Policy()
        self.prefix_cache = PrefixCache(plan.items["prefixes"])
        self._runner: ModelRunner | None = runner
        self._held = held
        self._session = DistributedSession if ranks else Session

    @property
    def is_demo(self) -> bool:
        return self.name == DEMO_NAME

    @property
    def can_draft(self) -> bool:
        return self.plan.drafter in ("resident", "streamed")

    @property
    def runner(self) -> ModelRunner:
        self.check_open()
        assert self._runner
        return self._runner

    @property
    def closed(self) -> bool:
        return self._runner is None

    @cached_property
    def files(self) -> SessionFiles:
        runner = self.runner
        model = runner.model
        return SessionFiles(
            self.checkpoint, model.embed.dtype, model.ops, self.tokenizer, runner.new_cache(self.context)
        )

    def check_open(self) -> None:
        if self.closed:
            raise InputError("This engine is closed. Call ds4mlx.load again.")

    @contextmanager
    def reading(self, stats: Stats) -> Iterator[None]:
        """Around work that may stream experts. It is counted in `stats`, and however it ends, no read outlives it."""
        before = self.pools.counts if self.pools else ()
        try:
            yield
        finally:
            if self.pools and not self.closed:
                self.pools.rest()
                self.pools.remember()
                counts = map(operator.sub, self.pools.counts, before)
                stats.expert_hits, stats.expert_misses, stats.bytes_read = counts

    def session(self, *, shared: bool = True) -> Session:
        """A new, empty sequence. Unless `shared`, it neither draws on the prefix cache nor adds to it."""
        return self._session(self, shared)

    def restore(self, path: PathLike, *, shared: bool = True) -> Session:
        """The session that `Session.save` wrote. If that was with another model, its next call prefills it again."""
        self.check_open()
        return self._session.from_state(self, *self.files.read(as_path(path)), shared)

    def close(self) -> None:
        """Free the weights and stop the readers. Sessions keep their tokens, but can run no more."""
        if runner := self._runner:
            if self.ranks:
                self.ranks.close()
            self._runner = None
            vars(runner).clear()  # sessions that outlive us still refer to it
            self.prefix_cache.clear()
            self._held.close()
            mx.clear_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def generate(engine: Engine, prompt: PromptLike, **options: Unpack[Options]) -> Reply:
    """The reply to `prompt`: one user message, OpenAI-style messages, or token ids. See `Session.stream_generate`."""
    return engine.session().generate(prompt, **options)


def stream_generate(engine: Engine, prompt: PromptLike, **options: Unpack[Options]) -> Generator[Event, None, None]:
    """The same reply as it comes: Progress, then Reasoning, Text and ToolCall, and last of all Done."""
    return engine.session().stream_generate(prompt, **options)

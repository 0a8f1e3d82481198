"""The parts of an engine that its sessions share."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from functools import cached_property

import mlx.core as mx

from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.dspark.policy import Policy
from ds4mlx.engine.distributed.executor import DistributedExecutor
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.engine.memory.plan import Plan
from ds4mlx.engine.runner import ModelRunner
from ds4mlx.engine.scheduling.executor import Executor
from ds4mlx.engine.scheduling.scheduler import Limits, Scheduler
from ds4mlx.engine.scheduling.thread import EngineThread
from ds4mlx.engine.state.prefix_cache import PrefixCache
from ds4mlx.engine.state.sequence import Sequence
from ds4mlx.engine.state.session_file import SessionFiles
from ds4mlx.errors import InputError
from ds4mlx.offload.loader import ExpertLoader
from ds4mlx.offload.manager import ExpertCacheManager
from ds4mlx.text.tokenizer import Tokenizer

_CLOSED = "This engine is closed. Call ds4mlx.load again."


class EngineCore:
    """A loaded model, its prefix cache, and the thread that runs its scheduler. `held` is released when it closes."""

    def __init__(
        self,
        name: str,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        runner: ModelRunner,
        plan: Plan,
        held: ExitStack,
        expert_caches: ExpertCacheManager | None,
        ranks: Ranks | None,
        max_sequences: int,
    ) -> None:
        self.name = name
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.tokenizer = tokenizer
        self.plan = plan
        self.context = plan.context
        self.max_sequences = max_sequences
        self.expert_caches = expert_caches
        self.ranks = ranks
        self.policy = Policy()
        self.prefix_cache = PrefixCache(plan.items["prefixes"], runner.image_encoder)
        self._runner: ModelRunner | None = runner
        self._held = held
        if ranks and not ranks.rank:
            executor: Executor = DistributedExecutor(runner, self.prefix_cache, expert_caches, ranks)
        else:
            executor = Executor(runner, self.prefix_cache, expert_caches)
        limits = Limits(max_sequences, plan.items["cache"] + plan.items["prefixes"], plan.footprint.state)
        self.thread = EngineThread(Scheduler(executor, limits))
        self.thread.stepping = not ranks
        weakref.finalize(self, _release, self.thread, expert_caches.loader if expert_caches else None).atexit = False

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

    @property
    def failure(self) -> BaseException | None:
        """What has stopped the scheduler, if anything has."""
        return self.thread.scheduler.failure

    @property
    def occupancy(self) -> tuple[int, int, float]:
        """The requests that are running, those that are waiting, and the share of the caches' budget in use."""
        scheduler = self.thread.scheduler
        return len(scheduler.running), len(scheduler.waiting), scheduler.cache_bytes / scheduler.limits.cache_bytes

    @property
    def concurrency(self) -> int:
        """How many replies one program may have running at once."""
        return self.max_sequences if self.thread.stepping else 1

    @cached_property
    def files(self) -> SessionFiles:
        model = self.runner.model
        return SessionFiles(self.checkpoint, model.embed.dtype, model.ops, self.tokenizer, self.new_sequence().cache)

    def new_sequence(self) -> Sequence:
        return self.thread.call(lambda: Sequence(self.runner, self.runner.new_cache(self.context)))

    def check_open(self) -> None:
        if self.closed:
            raise InputError(_CLOSED)

    def close(self) -> None:
        """Free the weights and stop the threads. Open streams end. Sessions keep their tokens, but can run no more."""
        if not (runner := self._runner):
            return
        if self.ranks:
            self.ranks.end_generation()
        self._runner = None
        self.thread.submit(lambda: self.thread.scheduler.stop(InputError(_CLOSED)))
        self.thread.submit(self.prefix_cache.clear)
        self.thread.submit(vars(runner).clear)  # sessions that outlive us still refer to it
        self.thread.stop()
        self._held.close()
        mx.clear_cache()


def _release(thread: EngineThread, loader: ExpertLoader | None) -> None:
    """End the threads of an engine that was dropped and not closed, which frees its weights."""
    if loader:
        thread.submit(loader.close)  # not here, as the garbage collector may be on one of the loader's own threads
    thread.release()

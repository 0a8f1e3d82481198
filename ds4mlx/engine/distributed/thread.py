"""The engine thread of a program that runs on every rank and makes the same calls on each, as with `load(group=)`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, cast

import mlx.core as mx
import numpy as np

from ds4mlx.engine.distributed.executor import DistributedExecutor, Follower
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.engine.request import Output, PromptScores, Request, Signal, Token
from ds4mlx.engine.scheduler import Scheduler
from ds4mlx.engine.thread import EngineThread
from ds4mlx.errors import InputError, RankError
from ds4mlx.outputs import Progress

_PREFILL_STATS = ("prompt_tokens", "cached_tokens", "prefill_seconds", "peak_memory")


class DistributedEngineThread(EngineThread):
    """An engine thread whose requests run one at a time. If any rank refuses a call, all do.

    Rank 0 schedules the request. Each other rank follows it while the call is open, and its caller gets the outputs
    that rank 0's caller has read.
    """

    def __init__(self, scheduler: Scheduler, ranks: Ranks) -> None:
        self._ranks = ranks
        self._open: Request | None = None
        super().__init__(scheduler)

    @contextmanager
    def validating(self) -> Iterator[None]:
        with super().validating():
            try:
                yield
            except InputError as error:
                self.call(self._begin_call, str(error))
                raise

    def add(self, request: Request) -> None:
        """Wait until every rank has accepted the call."""
        self.call(self._add, request)

    def _begin_call(self, refusal: str | None) -> list[str | None]:
        """End the open call, and return each rank's reason for refusing the new one."""
        if request := self._open:
            request.outputs.abort(
                InputError("Another call has ended this reply: with a group, replies run one at a time.")
            )
            self._finish(request)
        return self._ranks.gather(refusal)

    def _add(self, request: Request) -> None:
        for rank, refusal in enumerate(self._begin_call(None)):
            if refusal is not None:
                raise InputError(f"Rank {rank} refused the call: {refusal}")
        self._open = request
        if self._ranks.rank:
            self.post(partial(self._follow, request))
        else:
            super()._add(request)

    def _mark_read(self, request: Request, output: Output) -> None:
        super()._mark_read(request, output)
        if request is self._open and not self._ranks.rank and output is not Signal.END:
            stats = asdict(request.stats)
            self._send({"output": _to_json(output), "stats": {name: stats[name] for name in _PREFILL_STATS}})

    def _finish(self, request: Request) -> None:
        super()._finish(request)
        if request is self._open:
            self._open = None
            if not self._ranks.rank:
                error = request.error
                self._send({"failure": error and str(error), "is_input_error": isinstance(error, InputError)})

    def _end_requests(self) -> None:
        super()._end_requests()
        if self._open:
            self._finish(self._open)

    def _send(self, message: dict[str, Any]) -> None:
        if not self._ranks.failure:
            cast(DistributedExecutor, self.scheduler.executor).send("return", message)

    def _follow(self, request: Request) -> None:
        """Repeat rank 0's work until its call ends, even if this rank's caller loses interest first."""
        follower = Follower(self.scheduler.executor, self._ranks, lambda: request.sequence)
        try:
            while "output" in (message := follower.follow()):
                for name, value in message["stats"].items():
                    setattr(request.stats, name, value)
                request.outputs.put(_from_json(message["output"], follower))
        except RankError as error:
            request.outputs.abort(error)
            raise
        if message["is_input_error"]:  # a batch goes on after one, so it must be the same on every rank
            request.outputs.put(InputError(message["failure"]))
        elif message["failure"]:
            request.outputs.put(RankError(f"Rank 0 failed: {message['failure']}"))
        else:
            request.outputs.put(Signal.END)


def _to_json(output: Output) -> list[Any]:
    match output:
        case Progress(done, total):
            return ["progress", done, total]
        case Token():
            return ["token", *output[:-1], None if output.scores is None else output.scores.tolist()]
        case PromptScores(scores):
            return ["scores", scores.tolist()]
    return ["result"]  # of a forward pass, which every rank has computed


def _from_json(fields: list[Any], follower: Follower) -> Output:
    match fields:
        case ["progress", done, total]:
            return Progress(done, total)
        case ["token", token, accepted, step_tokens, seconds, scores]:
            return Token(token, accepted, step_tokens, seconds, scores and np.array(scores, np.float32))
        case ["scores", scores]:
            return PromptScores(np.array(scores, np.float32))
    return cast(mx.array, follower.result)

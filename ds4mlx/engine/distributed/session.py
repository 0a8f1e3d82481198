"""A session that the programs of all ranks drive together, as with `load(group=...)`."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, cast

import mlx.core as mx
import numpy as np

from ds4mlx.engine.distributed.executor import DistributedExecutor, Follower, align
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.engine.events import Progress
from ds4mlx.engine.scheduling.append import AppendRequest
from ds4mlx.engine.scheduling.request import DecodeRequest, Output, PromptScores, Request, Token
from ds4mlx.engine.session import Session
from ds4mlx.engine.state.sequence import NotFinite
from ds4mlx.errors import Error, InputError, RankError


class DistributedSession(Session):
    """A session whose generations take their prompt, tokens and end from rank 0. If any rank refuses a call, all do.

    The engine works only while its caller waits, so a program may run collectives of its own between two events.
    """

    _stream: weakref.ref[Generator[Output, None, bool]] | None = None

    @property
    def _ranks(self) -> Ranks:
        assert self.engine.ranks
        return self.engine.ranks

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not self.engine.closed:
                self._ranks.end_generation()
                self.engine.thread.call(self._ranks.gather, str(error))
            raise

    def _outputs(self, request: Request) -> Generator[Output, None, None]:
        if request.aborted:
            raise request.aborted
        ranks = self._ranks
        ranks.end_generation()
        if isinstance(request, AppendRequest):
            yield self.engine.thread.call(self._append_together, request)
            return
        for rank, refusal in enumerate(self.engine.thread.call(ranks.gather, None)):
            if refusal is not None:
                raise InputError(f"Rank {rank} refused the call: {refusal}")
        assert isinstance(request, DecodeRequest)
        outputs = self._follow(request) if ranks.rank else self._lead(request)
        ranks.start_generation(outputs)
        self._stream = weakref.ref(outputs)
        if not (yield from outputs):
            raise InputError("Another call has ended this reply: with a group, replies run one at a time.")

    def _take(self) -> None:
        if outputs := self._stream and self._stream():
            outputs.close()
        super()._take()

    def _lead(self, request: DecodeRequest) -> Generator[Output, None, bool]:
        """Rank 0's side: step the scheduler until there is an output, and send it to the other ranks' callers."""
        thread = self.engine.thread
        scheduler = thread.scheduler
        executor = cast(DistributedExecutor, scheduler.executor)
        failure = None

        def pull() -> Output | None:
            while not request.has_output:
                scheduler.step()
            output = request.read()
            if output is not None:
                executor.send("return", {"output": _to_json(output), "stats": asdict(request.stats)})
            return output

        def end() -> None:
            if not self._ranks.failure:
                scheduler.finish(request)
                executor.send("return", {"failure": failure})

        try:
            thread.call(scheduler.add, request)
            while (output := thread.call(pull)) is not None:
                yield output
        except Error as error:
            failure = str(error)
            raise
        finally:
            thread.call(end)
        return True

    def _follow(self, request: DecodeRequest) -> Generator[Output, None, bool]:
        """Another rank's side. If its caller loses interest first, it still follows rank 0 to the end."""
        thread = self.engine.thread
        follower = Follower(thread.scheduler.executor, self._ranks, lambda: self._sequence, self._shared)
        message: dict[str, Any] = {}
        try:
            while "failure" not in (message := thread.call(follower.follow)):
                vars(request.stats).update(message["stats"])
                yield _from_json(message["output"])
        except GeneratorExit:
            while "failure" not in thread.call(follower.follow):
                pass
            raise
        if message["failure"]:
            raise RankError(f"Rank 0 failed: {message['failure']}")
        return True

    def _append_together(self, request: AppendRequest) -> mx.array:
        sequence = self._sequence
        executor = self.engine.thread.scheduler.executor
        start = len(sequence.tokens)
        executor.prefix_cache.withdraw(sequence)
        request.start(executor)
        try:
            if len(set(self._ranks.gather(hash((start, *sequence.tokens))))) > 1:
                raise RankError("The ranks' sessions hold different token ids. Make the same calls on every rank.")
            with self._ranks.together():
                align(self._ranks, sequence, request.first)
                for _ in request.prefill or ():
                    pass
            return cast(mx.array, request.read())
        except NotFinite:
            sequence.discard_state()
            raise
        finally:
            request.finish(executor)
            executor.idle()


def _to_json(output: Output) -> dict[str, Any]:
    if isinstance(output, Progress):
        return {"progress": [output.done, output.total]}
    assert isinstance(output, Token | PromptScores)
    scores = None if output.scores is None else output.scores.tolist()
    return {"token": output.id, "scores": scores} if isinstance(output, Token) else {"scores": scores}


def _from_json(fields: dict[str, Any]) -> Output:
    if "progress" in fields:
        return Progress(*fields["progress"])
    if "token" not in fields:
        return PromptScores(np.array(fields["scores"], np.float32))
    return Token(fields["token"], False, 0, 0.0, fields["scores"] and np.array(fields["scores"], np.float32))

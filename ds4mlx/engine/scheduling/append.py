"""The request behind `Session.logits` and its like, which run given tokens and sample none."""

from __future__ import annotations

from collections.abc import Callable, Generator

import mlx.core as mx

from ds4mlx.engine.events import Stats
from ds4mlx.engine.scheduling.executor import Executor
from ds4mlx.engine.scheduling.request import Output, Request
from ds4mlx.engine.state.sequence import Sequence

Forward = Callable[[Sequence, int], Generator[object, None, mx.array]]
"""Runs a sequence's tokens from a position on, yields between layers, and returns an evaluated array."""


class AppendRequest(Request):
    """Tokens to add to a sequence without generating any. Its one output is what `forward` returns.

    `forward` also runs the `overlap` tokens before the new ones.
    """

    def __init__(self, sequence: Sequence, ids: list[int], forward: Forward, overlap: int = 0) -> None:
        super().__init__(sequence, Stats())
        self.first = max(len(sequence.tokens) - overlap, 0)  # the position from which it needs the model's output
        self._ids = ids
        self._forward = forward
        self._start = len(sequence.tokens)
        self._kept = False

    def read(self) -> Output | None:
        output = super().read()
        self._kept = True
        return output

    @property
    def length(self) -> int:
        return self._start + len(self._ids)

    def new_tokens(self, executor: Executor) -> int:
        return self.length - self.sequence.cache.length

    def start(self, executor: Executor) -> None:
        self.sequence.tokens[self._start :] = self._ids
        self.prefill = self._prefill()

    def finish(self, executor: Executor) -> None:
        if not self._kept:
            mx.eval(self.sequence.cache.arrays)
            self.sequence.rewind(self._start)

    def _prefill(self) -> Generator[None, None, None]:
        result = yield from self._forward(self.sequence, self._start)  # type: ignore[misc]
        self.done = True
        self._outputs.put(result)

"""What the host hands to the GPU and what it waits for, in order.

A GPU stream runs its work in order, and the host knows only that the work up to what it has waited for is done.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_flatten


class Timeline:
    """Numbers each call of `mx.eval` and `mx.async_eval` that is given an array for the first time."""

    def __init__(self) -> None:
        self.submissions = 0
        self.finished = 0  # the last submission that the host knows to be done
        self.stalls = 0  # waits with nothing queued behind them, after which the GPU idles until the host has more
        self._numbers: dict[int, tuple[int, mx.array]] = {}  # the array is held so that its id stays its own

    def is_finished(self, array: mx.array) -> bool:
        return id(array) in self._numbers and self._numbers[id(array)][0] <= self.finished

    @contextmanager
    def recording(self) -> Iterator[None]:
        evaluate, queue = mx.eval, mx.async_eval

        def async_eval(*trees: Any) -> None:
            self._submit(trees)
            queue(*trees)

        def eval(*trees: Any) -> None:
            if (number := self._submit(trees)) > self.finished:
                self.stalls += number == self.submissions
                self.finished = number
            evaluate(*trees)

        with mock.patch.multiple(mx, eval=eval, async_eval=async_eval):
            yield

    def _submit(self, trees: Any) -> int:
        """Returns the latest of the arrays' submissions."""
        arrays = [leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array)]
        if new := [array for array in arrays if id(array) not in self._numbers]:
            self.submissions += 1
            self._numbers |= {id(array): (self.submissions, array) for array in new}
        return max((self._numbers[id(array)][0] for array in arrays), default=0)

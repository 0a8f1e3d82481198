"""A stack of experts in MLX's memory, and the threads that fill it behind MLX's back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

import mlx.core as mx

from ds4mlx.checkpoint.shard import coalesce
from ds4mlx.checkpoint.stored import StoredExpert, allocate, bytes_of
from ds4mlx.quant.matrix import ExpertStack, Form

THREADS = 16
_TOGETHER = [(0, 1, 2)]
_APART = [(0,), (1,), (2,)]


class Slots:
    """It keeps two rules: no slot is written while queued work may read it, nor by two fills at once.

    The threads are its own, so that Engram's rows never queue behind a layer of experts.
    """

    def __init__(self, forms: Iterable[Form], count: int, page_cache: bool) -> None:
        self.count = count
        self._page_cache = page_cache
        self.stack = ExpertStack(*(allocate(form, count) for form in forms))
        self.filling: dict[int, list[Future[None]]] = {}  # until someone has waited for the slot
        self.bytes_read = 0
        self._views = [bytes_of(matrix.arrays) for matrix in self.stack]
        self._reader: mx.array | None = None
        self._lent: Collection[int] = ()
        self._jobs: SimpleQueue[tuple[Future[None], Callable[[], None]] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=_work, args=(self._jobs,), name="ds4mlx-experts", daemon=True)
            for _ in range(THREADS)
        ]
        for thread in self._threads:
            thread.start()

    def read(self, slot: int, expert: StoredExpert, urgent: bool = False) -> None:
        """Start to fill a slot from disk. If `urgent`, each projection gets a thread."""
        self._start(slot, [partial(self._read, slot, expert, some) for some in (_APART if urgent else _TOGETHER)])
        self.bytes_read += expert.nbytes

    def copy(self, slot: int, source: int) -> None:
        """Start to fill a slot from another, which must not change until this one has been waited for."""
        self._start(slot, [partial(self._copy, slot, source)])

    def wait(self, slot: int) -> None:
        """Returns once the slot is whole. A slot whose fill has failed raises that error until it is settled."""
        for future in self.filling.get(slot, ()):
            future.result()
        self.filling.pop(slot, None)

    def settle(self, slots: Iterable[int]) -> list[int]:
        """Drop the fills that have not begun, and wait for the others. Returns the slots that are left spoilt."""
        fills = {slot: self.filling[slot] for slot in slots if slot in self.filling}
        for futures in fills.values():
            for future in futures:
                future.cancel()
        return [slot for slot, futures in fills.items() if sum(f.cancelled() or bool(f.exception()) for f in futures)]

    def lend(self, slots: Collection[int], reader: mx.array) -> None:
        """Queue `reader`, the last of the work that reads these slots."""
        self.recall()  # in a step the work before it is done by now, so this does not wait
        self._reader = reader
        self._lent = slots
        mx.async_eval(reader)

    def recall(self) -> None:
        """Wait until no slot is being read."""
        if self._reader is not None:
            mx.eval(self._reader)
        self._reader = None
        self._lent = ()

    def close(self) -> None:
        self.settle(list(self.filling))
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        vars(self).clear()

    def _start(self, slot: int, jobs: list[Callable[[], None]]) -> None:
        if slot in self._lent:
            self.recall()
        if slot in self.filling:
            self.settle([slot])
        # On record before they are queued, so that Ctrl-C cannot leave a write that nobody knows of.
        self.filling[slot] = futures = [Future[None]() for _ in jobs]
        for job in zip(futures, jobs, strict=True):
            self._jobs.put(job)

    def _read(self, slot: int, expert: StoredExpert, projections: tuple[int, ...]) -> None:
        reads = (read for p in projections for read in expert[p].reads([view[slot] for view in self._views[p]]))
        for read in coalesce(reads):
            read.run(self._page_cache)

    def _copy(self, slot: int, source: int) -> None:
        for views in self._views:
            for view in views:
                view[slot] = view[source]


def _work(jobs: SimpleQueue[tuple[Future[None], Callable[[], None]] | None]) -> None:
    for future, job in iter(jobs.get, None):
        if future.set_running_or_notify_cancel():
            try:
                job()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)

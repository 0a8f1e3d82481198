"""All the checks of a model, in order. Only one engine is open at a time, so they fit the model's own budget."""

import gc
from collections.abc import Callable, Iterator

from ds4mlx.engine import machine
from ds4mlx.engine.engine import Engine
from ds4mlx.tools.doctor import agreement
from ds4mlx.tools.doctor.check import Check, guarded
from ds4mlx.tools.doctor.disk import check_disk
from ds4mlx.tools.doctor.estimate import soak_length
from ds4mlx.tools.doctor.retrieval import check_retrieval
from ds4mlx.tools.doctor.soak import soak
from ds4mlx.tools.doctor.speed import check_speed

_CHUNKED = "chunked = stepwise"
_KERNELS = "kernels = plain ops"


def check_model(open_engine: Callable[..., Engine], soak_minutes: float = 0) -> Iterator[Check]:
    """`open_engine` loads the model with the user's options, and takes arguments of `load` that override them."""
    checkup = _Checkup(open_engine, soak_minutes)
    with machine.awake():
        yield from guarded("load", checkup.as_loaded())
        gc.collect()
        yield from guarded(_KERNELS, checkup.on_plain_ops())


class _Checkup:
    """The two loads of a model, and the logits that the first leaves for the second to compare."""

    def __init__(self, open_engine: Callable[..., Engine], soak_minutes: float) -> None:
        self._open_engine = open_engine
        self._soak_minutes = soak_minutes
        self._ids: list[int] = []
        self._on_kernels: agreement.Logits | None = None

    def as_loaded(self) -> Iterator[Check]:
        with self._open_engine() as engine:
            yield from guarded("disk", check_disk(engine.checkpoint))
            yield from guarded("drafted = plain", agreement.check_drafting(engine))
            yield from guarded(_CHUNKED, self._chunked(engine))
            yield from guarded("retrieval", check_retrieval(engine))
            yield from guarded("decode", check_speed(engine))
            if minutes := self._soak_minutes:
                yield from guarded("soak", soak(engine, minutes, soak_length(engine.plan, minutes)))
            yield from agreement.check_self_checks(engine)

    def on_plain_ops(self) -> Iterator[Check]:
        if self._on_kernels is None:
            yield Check(_KERNELS, "skipped", "no logits came from kernels")
            return
        # Plain ops need more scratch, for which the short context makes room.
        with self._open_engine(kernels="ops", context=len(self._ids)) as engine:
            reference = agreement.stepwise_logits(engine, self._ids)
        yield agreement.compare(_KERNELS, self._on_kernels, reference)

    def _chunked(self, engine: Engine) -> Iterator[Check]:
        self._ids = agreement.comparison_ids(engine)
        stepwise = agreement.stepwise_logits(engine, self._ids)
        if agreement.uses_kernels(engine):
            self._on_kernels = stepwise
        yield agreement.compare(_CHUNKED, agreement.chunked_logits(engine, self._ids), stepwise)

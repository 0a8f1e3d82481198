"""The one dispatch point: kernel or twin, and the self-check that decides between them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, Literal

import mlx.core as mx

from ds4mlx.config import STEP_ROWS
from ds4mlx.errors import KernelError
from ds4mlx.metal import (
    attention,
    engram,
    experts,
    hyper,
    indexer,
    launch,
    markov,
    matvec,
    packing,
    pooling,
    router,
    selection,
)
from ds4mlx.metal.op import Arguments, Op, P, R
from ds4mlx.metal.tiles import by_row

Kernels = Literal["auto", "metal", "ops"]


class Ops:
    """The operations that layers call, each with its twin's signature.

    "ops" runs twins and "metal" kernels. "auto" runs kernels where there is a GPU: the first call of each compiled
    variant also runs the twin on the same arguments, and a kernel that fails to build or to match is dropped for good.
    Unless `exact`, work that falls to MLX is done for all of a step's rows at once, which may change their bits.
    """

    def __init__(self, kernels: Kernels = "auto", exact: bool = True) -> None:
        self.exact = exact
        self.kernels = "ops" if kernels == "auto" and not launch.available() else kernels
        self.dropped: dict[str, str] = {}  # operation name to reason
        self.all: list[Op[..., Any]] = []

        self.linear = self._bind(matvec.LINEAR)
        self.linear_pair = self._bind(matvec.LINEAR_PAIR)
        self.swiglu = self._bind(matvec.SWIGLU)
        self.expert_up = self._bind(experts.EXPERT_UP)
        self.expert_down = self._bind(experts.EXPERT_DOWN)
        self.route = self._bind(router.ROUTE)
        self.hc_input = self._bind(hyper.HC_INPUT)
        self.hc_write = self._bind(hyper.HC_WRITE)
        self.hc_read = self._bind(hyper.HC_READ)
        self.pack_rows = self._bind(packing.PACK_ROWS)
        self.pool = self._bind(pooling.POOL)
        self.index_scores = self._bind(indexer.INDEX_SCORES)
        self.block_scores = self._bind(indexer.BLOCK_SCORES)
        self.top_k = self._bind(selection.TOP_K)
        self.attend = self._bind(attention.ATTEND)
        self.engram_gate = self._bind(engram.ENGRAM_GATE)
        self.markov_chain = self._bind(markov.MARKOV_CHAIN)

    def _bind(self, op: Op[P, R]) -> Callable[P, R]:
        self.all.append(op)
        native: Callable[..., R] = op.native or op.twin
        twin = steady_twin(op) if self.exact else native
        if self.kernels == "ops" or op.launch is None:
            return twin
        run: Callable[..., R] = op.launch
        launcher, most_rows, checked = launch.Launcher(), op.most_rows, self.kernels == "auto"

        def dispatch(*args: Any) -> R:
            nonlocal most_rows
            if len(args[0]) > most_rows:
                return twin(*args)
            try:
                result = run(launcher, *args)
            except launch.Declined as declined:
                return native(*args) if declined.native else twin(*args)
            except (RuntimeError, ValueError) as error:
                if not checked:
                    raise KernelError(f"The {op.name} kernel cannot run: {error} Use kernels 'auto'.") from error
                fault: str | None = _first_line(error)
            else:
                if not (checked and launcher.untried):
                    return result
                fault = fault_of(op, result, args)
                launcher.untried = False
                if fault is None:
                    return result
            most_rows = 0
            self._drop(op, fault)
            return twin(*args)

        return dispatch  # type: ignore[return-value]

    def _drop(self, op: Op[..., Any], fault: str | None) -> None:
        self.dropped[op.name] = str(fault)
        logging.getLogger("ds4mlx").warning(
            "The %s kernel failed its self-check (%s), so plain MLX does its work: replies are right, but slower. "
            "Please report this, with the output of `ds4mlx doctor`.",
            op.name,
            fault,
        )


def steady_twin(op: Op[..., R]) -> Callable[..., R]:
    """The twin, such that in a step a row's bits do not depend on the other rows.

    On the CPU, twins see to that themselves. A GPU also picks its reductions by shape, so there each row runs alone.
    """
    if mx.default_device() == mx.cpu or not op.row_args:
        return op.twin

    def twin(*args: Any) -> R:
        if len(args[0]) > STEP_ROWS:
            return op.twin(*args)
        return by_row(lambda *row: op.twin(*row, *args[op.row_args :]), *args[: op.row_args])

    return twin


def fault_of(op: Op[..., R], result: R, args: Arguments) -> str | None:
    """What is wrong with a kernel's lazy `result`, if anything."""
    expected = op.twin(*args)
    mx.eval(expected)  # first, so that a failure upstream is not blamed on this kernel
    try:
        mx.eval(result)  # Metal compiles here
    except (RuntimeError, ValueError) as error:
        return _first_line(error)
    return None if op.agrees(result, expected, args) else "its result differs from its twin's"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]

"""The one dispatch point: kernel or reference, and the self-check that decides between them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, Literal

import mlx.core as mx

from ds4mlx.errors import KernelError
from ds4mlx.metal import launch
from ds4mlx.metal.op import Arguments, Op, P, R
from ds4mlx.metal.ops import (
    attention,
    engram,
    experts,
    hyper,
    indexer,
    markov,
    matvec,
    packing,
    pooling,
    router,
    selection,
)
from ds4mlx.metal.selfcheck import FAILURES, batch_invariant_reference, fault_of, reason
from ds4mlx.metal.tuning.tuner import Tuner

Kernels = Literal["auto", "metal", "ops"]


class Ops:
    """The operations that layers call, each with its reference's signature.

    "ops" runs references and "metal" kernels. "auto" runs kernels where there is a GPU: the first call of each compiled
    variant also runs the reference on the same arguments, and a kernel that fails to build or to match is dropped.
    Unless `exact`, work that falls to MLX is done for all of a step's rows at once, which may change their bits.

    "auto" also tunes each job that has several layouts, at its first call. In a run over several machines, `broadcast`
    turns each such decision, a string or None, into the first machine's; all must make the same calls.
    """

    def __init__(
        self, kernels: Kernels = "auto", exact: bool = True, broadcast: Callable[[Any], Any] | None = None
    ) -> None:
        self.exact = exact
        self._tuner = Tuner(exact)
        self._broadcast = broadcast
        self.choices: dict[str, str] = {}  # job to layout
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

    @property
    def in_use(self) -> list[str]:
        """The kernels that run, each with its version, as stored state records them."""
        if self.kernels == "ops":
            return []
        return [f"{op.name} {op.version}" for op in self.all if op.launch and op.name not in self.dropped]

    def _bind(self, op: Op[P, R]) -> Callable[P, R]:
        self.all.append(op)
        native: Callable[..., R] = op.native or op.reference
        reference = batch_invariant_reference(op) if self.exact else native
        if self.kernels == "ops" or op.launch is None:
            return reference
        run: Callable[..., R] = op.launch
        most_rows = op.most_rows
        checked = self.kernels == "auto"
        launcher = launch.Launcher(self.choices, asks=checked)
        instead = {None: reference, launch.NATIVE: native, launch.BY_ROW: batch_invariant_reference(op)}

        def dispatch(*args: Any) -> R:
            nonlocal most_rows
            if len(args[0]) > most_rows:
                return reference(*args)
            try:
                result = run(launcher, *args)
            except launch.Declined as declined:
                return instead[declined.choice](*args)
            except launch.Undecided as undecided:
                options = undecided.options
                self.choices[options.job] = self._agreed(self._tuner.choose(op, options, args), op, args)
                return dispatch(*args)
            except FAILURES as error:
                if not checked:
                    raise KernelError(f"The {op.name} kernel cannot run: {error} Use kernels 'auto'.") from error
                fault: str | None = reason(error)
            else:
                if not (checked and launcher.untried):
                    return result
                try:
                    fault = fault_of(op, result, args)
                except KeyboardInterrupt:
                    launcher.forget()  # or the variant would pass for checked
                    raise
            launcher.untried = False
            if not (fault := self._agreed(fault, op, args) or fault):
                return result
            most_rows = 0
            self._drop(op, fault)
            return reference(*args)

        return dispatch  # type: ignore[return-value]

    def _agreed(self, decision: Any, op: Op[..., Any], args: Arguments) -> Any:
        # Machines meet these in different variants: each holds its own experts, and only the first one's drafts count.
        if self._broadcast is None or op.routed or op is markov.MARKOV_CHAIN:
            return decision
        mx.eval(args[: op.row_args])  # so that all have run the same collectives, whether they tuned or not
        return self._broadcast(decision)

    def _drop(self, op: Op[..., Any], fault: str) -> None:
        self.dropped[op.name] = fault
        logging.getLogger("ds4mlx").warning(
            "The %s kernel failed its self-check (%s), so plain MLX does its work: replies are right, but slower. "
            "Please report this, with the output of `ds4mlx doctor`.",
            op.name,
            fault,
        )

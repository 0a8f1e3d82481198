"""The one dispatch point: kernel or reference, and the self-check that decides between them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import mlx.core as mx

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.errors import KernelError
from ds4mlx.metal import launch
from ds4mlx.metal.op import Arguments, Op, P, R
from ds4mlx.metal.ops import (
    attention,
    engram,
    experts,
    grouped,
    hyper,
    indexer,
    markov,
    matvec,
    packing,
    pooling,
    router,
    selection,
)
from ds4mlx.metal.ops.matmul import CheckedMatmul
from ds4mlx.metal.selfcheck import FAILURES, Call, batch_invariant_reference, fault_of, reason
from ds4mlx.quant.matrix import ExpertStack

Kernels = Literal["auto", "metal", "ops"]


class Ops:
    """The operations that layers call, each with its reference's signature.

    "ops" runs references and "metal" kernels. "auto" runs kernels where there is a GPU: the first call of each compiled
    variant also runs the reference on the same arguments, and a kernel that fails to build or to match is dropped.
    Unless `exact`, work that falls to MLX is done for all of a step's rows at once, which may change their bits.

    In a run over several machines, `gather` gives every rank's value, so that all drop the same kernels; all must make
    the same calls.
    """

    def __init__(
        self, kernels: Kernels = "auto", exact: bool = True, gather: Callable[[Any], list[Any]] | None = None
    ) -> None:
        self.exact = exact
        self.kernels = "ops" if kernels == "auto" and not launch.available() else kernels
        self.choices: dict[str, str] = {}  # job to layout, which the warm-up fills by tuning
        self.dropped: dict[str, str] = {}  # operation name to reason
        self.all: list[Op[..., Any]] = []
        self._gather = gather
        self._checks_matmuls = kernels != "metal" and launch.available()
        self.collected: dict[Hashable, Call] | None = None  # while `collecting`

        self.linear = self._bind(matvec.LINEAR)
        self.linear_pair = self._bind(matvec.LINEAR_PAIR)
        self.activate = self._bind(matvec.ACTIVATE)
        self.swiglu = self._bind(matvec.SWIGLU, activate=self.activate)
        self.expert_up = self._bind(experts.EXPERT_UP)
        self.expert_down = self._bind(experts.EXPERT_DOWN)
        self.expert_sum = self._bind(grouped.EXPERT_SUM)
        self._expert_outputs: Callable[..., mx.array] = self._bind(grouped.EXPERT_OUTPUTS, activate=self.activate)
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

    def expert_outputs(
        self, x: mx.array, slots: mx.array, stack: ExpertStack, limit: float, absent: int = 0
    ) -> mx.array:
        """Each chosen expert's output for a prefill chunk, [rows, k, dim]. `absent` counts the slots that are -1."""
        return self._expert_outputs(x, slots, stack, limit, absent=absent)

    @property
    def in_use(self) -> list[str]:
        """The kernels that run, each with its version, as stored state records them."""
        if self.kernels == "ops":
            return []
        return [f"{op.name} {op.version}" for op in self.all if op.launch and op.name not in self.dropped]

    @contextmanager
    def collecting(self) -> Iterator[dict[Hashable, Call]]:
        """Collects one call of each signature. Meanwhile references do the work, so no kernel is built or tuned."""
        self.collected = {}
        try:
            yield self.collected
        finally:
            self.collected = None

    def _bind(self, op: Op[P, R], **parts: Callable[..., Any]) -> Callable[P, R]:
        """`parts` are the operations that `op.native` is to call in prefill, as are a call's own keywords."""
        self.all.append(op)
        native: Callable[..., R] = op.native or op.reference
        reference = batch_invariant_reference(op) if self.exact else native
        if op.prefill_rows:
            plain = self._matmul(op, partial(native, **parts), op.reference) if op.native else reference
            step = prefill = self._kernel(op, plain)
        elif op.native:
            step = self._kernel(op, reference)
            prefill = self._matmul(op, partial(native, **parts), step)
        else:
            step = self._kernel(op, reference)
            prefill = step if op.most_rows > MAX_DECODE_TOKENS else reference

        def dispatch(*args: Any, **hints: Any) -> R:
            if self.collected is None:
                return (prefill if len(args[0]) > MAX_DECODE_TOKENS else step)(*args, **hints)
            if op.prefill_rows or len(args[0]) <= MAX_DECODE_TOKENS:  # a step's call stands for a chunk's too
                self.collected.setdefault(Call(op, args).signature, Call(op, args))
            return native(*args, **parts, **hints) if len(args[0]) > MAX_DECODE_TOKENS else native(*args, **hints)

        return dispatch

    def _kernel(self, op: Op[..., R], reference: Callable[..., R]) -> Callable[..., R]:
        """The kernel, checked as its variants are met, or `reference` once it has been dropped."""
        if self.kernels == "ops" or op.launch is None:
            return reference
        run = op.launch
        name = op.name
        launcher = launch.Launcher(self.choices, checks=self.kernels == "auto")

        def kernel(*args: Any, **hints: Any) -> R:
            if name in self.dropped:
                return reference(*args, **hints)
            launcher.unchecked.clear()  # what an interrupted call has left
            try:
                result = run(launcher, *args)
            except launch.Declined:
                return reference(*args, **hints)
            except FAILURES as error:
                fault: str | None = reason(error)
                if self.kernels == "metal":
                    raise KernelError(f"The {name} kernel cannot run: {error} Use kernels 'auto'.") from error
            else:
                if not launcher.unchecked:
                    return result
                fault = fault_of(op, result, args)
            if self.judge(op, fault, args):
                return reference(*args, **hints)
            launcher.accept()
            return result

        return kernel

    def _matmul(self, op: Op[..., R], fast: Callable[..., R], safe: Callable[..., R]) -> Callable[..., R]:
        if not self._checks_matmuls:
            return fast
        notice = (
            f"MLX's matmul for {op.name} in prefill failed its check (%s), so prompts go through it "
            f"{MAX_DECODE_TOKENS} tokens at a time: replies are right, but long prompts are several times slower."
        )
        return CheckedMatmul(op, fast, safe, partial(self._judge, op, f"{op.name} in prefill", notice))

    def judge(self, op: Op[..., Any], fault: str | None, args: Arguments) -> str | None:
        """Drop the kernel if any rank has found a fault in it on these arguments, and return that fault."""
        notice = f"The {op.name} kernel failed its self-check (%s), so plain MLX does its work, more slowly."
        return self._judge(op, op.name, notice, fault, args)

    def _judge(self, op: Op[..., Any], name: str, notice: str, fault: str | None, args: Arguments) -> str | None:
        """The fault that any rank has found, if one has. Then `name` is dropped, and the user is told."""
        fault = next(filter(None, self._of_ranks(fault, op, args)), None)
        if fault:
            self.dropped[name] = fault
            logging.getLogger("ds4mlx").warning(
                f"{notice} Please report this, with the output of `ds4mlx doctor`.", fault
            )
        return fault

    def _of_ranks(self, decision: Any, op: Op[..., Any], args: Arguments) -> list[Any]:
        """Every rank's decision, or only this one's where ranks may differ.

        Each rank holds its own experts, and only the first one's drafts count.
        """
        if self._gather is None or op.routed or op is markov.MARKOV_CHAIN:
            return [decision]
        mx.eval(args[: op.row_args])  # so that all have run the same collectives
        return self._gather(decision)

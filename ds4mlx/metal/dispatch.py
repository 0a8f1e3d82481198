"""The one dispatch point: kernel or reference, decode or prefill, and the self-check that drops a faulty kernel."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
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
from ds4mlx.metal.ops.matmul import PrefillMatmul
from ds4mlx.metal.selfcheck import FAILURES, Call, batch_invariant_reference, fault_of, prefill_reference, reason

Kernels = Literal["auto", "metal", "ops"]


class Ops:
    """The operations that layers call, each with its reference's signature.

    "ops" runs references and "metal" kernels. "auto" runs kernels where there is a GPU: the first call of each compiled
    variant also runs the reference on the same arguments, and a kernel that fails to build or to match is dropped.
    Unless `exact`, work that falls to MLX is done for all of a step's rows at once, which may change their bits.

    Calls belong to a decode step unless they are made inside `prefill()`. Within each of the two phases, a row's bits
    do not depend on the other rows.

    In a run over several machines, `gather` gives every rank's value, so that all use and drop the same kernels; all
    must make the same calls.
    """

    def __init__(
        self, kernels: Kernels = "auto", exact: bool = True, gather: Callable[[Any], list[Any]] | None = None
    ) -> None:
        self.exact = exact
        self.kernels = "ops" if kernels == "auto" and not launch.available() else kernels
        self.choices: dict[str, str] = {}  # job to layout, which the warm-up fills by tuning
        self.dropped: dict[str, str] = {}  # operation name to reason
        self.all: dict[Op[..., Any], Callable[..., Any]] = {}  # each operation, with the function that runs it
        self.collected: dict[Hashable, Call] | None = None  # while `collecting`
        self.prefilling = False
        self._gather = gather
        self._tensor_units = all(gather(launch.has_tensor_units())) if gather else launch.has_tensor_units()

        self.activate = self._kernel(matvec.ACTIVATE)
        linear = self._kernel(matvec.LINEAR)
        checks = kernels != "metal" and launch.available()
        matmul = PrefillMatmul(linear, self.activate, self._judge_matmul if checks else None)
        self.linear = self._by_phase(linear, matmul.linear)
        self.linear_pair = self._by_phase(self._kernel(matvec.LINEAR_PAIR), matmul.linear_pair)
        self.swiglu = self._by_phase(self._kernel(matvec.SWIGLU), matmul.swiglu)

        self.expert_up = self._kernel(experts.EXPERT_UP)
        self.expert_down = self._kernel(experts.EXPERT_DOWN)
        expert_outputs = self._kernel(grouped.EXPERT_OUTPUTS, grouped.expert_outputs_by_mlx)
        self.expert_outputs = self._on_tensor_units(grouped.TENSOR_EXPERT_OUTPUTS, expert_outputs)
        self.expert_sum = self._kernel(grouped.EXPERT_SUM)

        scores = self._kernel(indexer.INDEX_SCORES)
        self.index_scores = self._by_phase(scores, self._on_tensor_units(indexer.TENSOR_INDEX_SCORES, scores))
        prefill_attend = self._on_tensor_units(attention.TENSOR_ATTEND, self._kernel(attention.PREFILL_ATTEND))
        self.attend = self._by_phase(self._kernel(attention.ATTEND), prefill_attend)

        self.route = self._kernel(router.ROUTE)
        self.hc_input = self._kernel(hyper.HC_INPUT)
        self.hc_write = self._kernel(hyper.HC_WRITE)
        self.hc_read = self._kernel(hyper.HC_READ)
        self.pack_rows = self._kernel(packing.PACK_ROWS)
        self.pool = self._kernel(pooling.POOL)
        self.block_scores = self._kernel(indexer.BLOCK_SCORES)
        self.top_k = self._kernel(selection.TOP_K)
        self.engram_gate = self._kernel(engram.ENGRAM_GATE)
        self.markov_chain = self._kernel(markov.MARKOV_CHAIN)

    @property
    def in_use(self) -> list[str]:
        """The kernels that run, each with its version."""
        if self.kernels == "ops":
            return []
        return [f"{op.name} {op.version}" for op in self.all if op.name not in self.dropped]

    @property
    def fingerprint(self) -> str:
        """All that decides prefill's bits, besides the weights, the dtype and the number of ranks."""
        failed = [f"no {name}" for name in sorted(self.dropped)]
        return "; ".join([*launch.environment().values(), *self.in_use, *failed])

    @contextmanager
    def prefill(self) -> Iterator[None]:
        """Marks the calls inside as prefill's, however few their rows. Do not yield to other work inside it."""
        outer = self.prefilling
        self.prefilling = True
        try:
            yield
        finally:
            self.prefilling = outer

    def is_prefill(self, x: mx.array) -> bool:
        """Whether a call on the rows of x takes prefill's path: inside `prefill()`, or if no step has so many rows."""
        return self.prefilling or len(x) > MAX_DECODE_TOKENS

    @contextmanager
    def collecting(self) -> Iterator[dict[Hashable, Call]]:
        """Collects one call of each signature. Meanwhile references do the work, so no kernel is built or tuned."""
        self.collected = {}
        try:
            yield self.collected
        finally:
            self.collected = None

    def judge(self, op: Op[..., Any], fault: str | None, args: Arguments) -> str | None:
        """Drop the kernel if any rank has found a fault in it on these arguments, and return that fault."""
        notice = f"The {op.name} kernel failed its self-check (%s), so its work is done another way, more slowly."
        return self._judge(op, op.name, notice, fault, args)

    def _by_phase(self, decode: Callable[P, R], prefill: Callable[P, R]) -> Callable[P, R]:
        def dispatch(*args: Any) -> R:
            function: Callable[..., R] = prefill if self.is_prefill(args[0]) else decode
            return function(*args)

        return dispatch  # type: ignore[return-value]

    def _on_tensor_units(self, op: Op[P, R], fallback: Callable[P, R]) -> Callable[P, R]:
        return self._kernel(op, fallback) if self._tensor_units else fallback

    def _reference(self, op: Op[P, R]) -> Callable[P, R]:
        decode = batch_invariant_reference(op) if self.exact else op.native or op.reference
        return self._by_phase(decode, prefill_reference(op))

    def _kernel(self, op: Op[P, R], fallback: Callable[P, R] | None = None) -> Callable[P, R]:
        """The kernel, checked as its variants are met. Where it cannot run, `fallback` does, or else the reference."""
        plain: Callable[..., R] = op.native or op.reference
        otherwise: Callable[..., R] = fallback or self._reference(op)
        run: Callable[..., R] = op.launch
        name = op.name
        launcher = launch.Launcher(self.choices, checks=self.kernels == "auto")

        def kernel(*args: Any) -> R:
            if self.collected is not None:
                self.collected.setdefault(Call(op, args).signature, Call(op, args))
                return plain(*args)
            if name in self.dropped:
                return otherwise(*args)
            launcher.unchecked.clear()  # what an interrupted call has left
            try:
                result = run(launcher, *args)
            except launch.Declined:
                return otherwise(*args)
            except FAILURES as error:
                fault: str | None = reason(error)
                if self.kernels == "metal":
                    raise KernelError(f"The {name} kernel cannot run: {error} Use kernels 'auto'.") from error
            else:
                if not launcher.unchecked:
                    return result
                fault = fault_of(op, result, args)
            if self.judge(op, fault, args):
                return otherwise(*args)
            launcher.accept()
            return result

        self.all[op] = otherwise if self.kernels == "ops" else kernel
        return self.all[op]

    def _judge_matmul(self, fault: str | None, args: Arguments) -> str | None:
        notice = (
            "MLX's matmul failed its check (%s), so prompts are multiplied by the weights "
            f"{MAX_DECODE_TOKENS} tokens at a time: replies are right, but long prompts are several times slower."
        )
        return self._judge(matvec.LINEAR, "linear in prefill", notice, fault, args)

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

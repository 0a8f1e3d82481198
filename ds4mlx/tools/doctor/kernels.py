"""The checks that need no model: the demo's answer, and each kernel's results and speed at a release's sizes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from ds4mlx import hub
from ds4mlx.checkpoint.releases import V4_FLASH, V41_FLASH
from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.engine.engine import Engine
from ds4mlx.engine.loading import load
from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.launch import Declined, Launcher
from ds4mlx.metal.op import Arguments, Op
from ds4mlx.metal.selfcheck import FAILURES, batch_invariant_reference, fault_of, independent, reason
from ds4mlx.metal.tuning.timing import race
from ds4mlx.metal.tuning.tuner import benchmark, options_of
from ds4mlx.streams import generate
from ds4mlx.tools.doctor.checks import Check, check_self_checks, ops_of, without_paths

_RELEASES = {"v4.1": V41_FLASH, "v4": V4_FLASH}


@dataclass
class Finding:
    """The results for one kernel. Times are in seconds for one token, summed over the shapes that a step uses."""

    kernel: str
    fault: str | None = None
    independent: bool = True  # batch-invariant
    seconds: float = 0.0
    reference_seconds: float = 0.0
    tuned_seconds: float = 0.0  # for kernels that have layouts to choose among

    @property
    def failed(self) -> bool:
        return bool(self.fault) or not self.independent


def check_demo() -> Iterator[Check]:
    """The bundled model must answer a question that it knows by heart, on plain ops and through the kernels."""
    with load(kernels="ops") as engine:
        yield _ask_demo(engine, "without kernels")
    with load() as engine:
        if ops_of(engine).kernels != "ops":
            yield _ask_demo(engine, "through the kernels")
            yield from check_self_checks(engine)


def _ask_demo(engine: Engine, how: str) -> Check:
    reply = generate(engine, "What is ds4mlx?", temperature=0, think=False, max_tokens=48, draft=True)
    if "DeepSeek" in reply.text:
        return Check("demo", "ok", f"answers {how}")
    return Check("demo", "failed", f"does not answer {how}")


def can_run_kernels() -> bool:
    """Whether a trial kernel runs. It is tried, so that a simulator may stand in for Metal."""
    try:
        kernel: Any = mx.fast.metal_kernel("probe", ["x"], ["y"], "y[0] = x[0];")
        one = (1, 1, 1)
        mx.eval(
            kernel(inputs=[mx.ones(8)], output_shapes=[(1,)], output_dtypes=[mx.float32], grid=one, threadgroup=one)
        )
    except FAILURES:
        return mx.metal.is_available()  # then each kernel's own failure will say more
    return True


def examine(sizes: str) -> Iterator[Finding]:
    """A finding for each kernel, at the sizes of "v4.1", "v4" or the "demo"."""
    config = _RELEASES.get(sizes) or hub.catalog(hub.ModelRef("demo")).config
    for op in Ops("ops").all:
        finding = Finding(op.name)
        try:
            for args in op.examples(config, MAX_DECODE_TOKENS, mx.bfloat16) if op.examples else ():
                _examine(op, args, finding)
        except FAILURES as error:
            finding.fault = without_paths(reason(error))
        mx.clear_cache()
        if finding.seconds or finding.fault:
            yield finding


def _examine(op: Op[..., Any], args: Arguments, finding: Finding) -> None:
    run = partial(op.launch, Launcher())
    row = op.select(args, slice(1))
    try:
        whole = run(*args)
    except Declined:  # the reference does this size in a real run too
        return
    finding.fault = finding.fault or fault_of(op, whole, args)
    if op.row_args:
        finding.independent &= independent(op, run, args, whole, (1, 6))
    seconds = race({"kernel": run, "reference": batch_invariant_reference(op)}, [row])
    finding.seconds += seconds["kernel"]
    finding.reference_seconds += seconds["reference"]
    if options := options_of(op, row):
        finding.tuned_seconds += min(benchmark(op, options, row).values(), default=0.0)

"""What a bug report needs: the machine, and how each kernel behaves on it. No weights are needed."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import mlx.core as mx

from ds4mlx.checkpoint.releases import V4_FLASH, V41_FLASH
from ds4mlx.config import MAX_DECODE_TOKENS, Config
from ds4mlx.engine import machine
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.launch import Declined, Launcher, Undecided
from ds4mlx.metal.op import Arguments, Op
from ds4mlx.metal.selfcheck import FAILURES, batch_invariant_reference, fault_of, independent, reason
from ds4mlx.metal.tuning.benchmark import benchmark, winner
from ds4mlx.metal.tuning.timing import race
from ds4mlx.units import format_bytes

RELEASES = {"v4.1": V41_FLASH, "v4": V4_FLASH}


@dataclass
class Finding:
    """About one kernel. Times are in seconds, for one row, and summed over the shapes at which a step uses it."""

    kernel: str
    fault: str | None = None
    independent: bool = True
    seconds: float = 0.0
    twin_seconds: float = 0.0
    tuned_seconds: float = 0.0  # these two are for kernels that have layouts to choose among
    inexact_seconds: float = 0.0


def describe() -> dict[str, str]:
    machine.configure_mlx()
    budget = Budget.here()
    return {
        **{name: version(name) for name in ("ds4mlx", "mlx")},
        "python": platform.python_version(),
        "system": platform.platform(),
        "chip": budget.chip or f"{platform.machine()}, no Metal",
        "memory": f"{format_bytes(budget.physical)}, of which a model may take {format_bytes(budget.bytes)}",
    }


def can_run_kernels() -> bool:
    """Found by trying one, so that a simulator may stand in for Metal."""
    try:
        kernel: Any = mx.fast.metal_kernel("probe", ["x"], ["y"], "y[0] = x[0];")
        one = (1, 1, 1)
        mx.eval(
            kernel(inputs=[mx.ones(8)], output_shapes=[(1,)], output_dtypes=[mx.float32], grid=one, threadgroup=one)
        )
    except FAILURES:
        return mx.metal.is_available()  # then each kernel's own failure will say more
    return True


def examine(config: Config) -> Iterator[Finding]:
    for op in Ops("ops").all:
        finding = Finding(op.name)
        try:
            for args in op.examples(config, MAX_DECODE_TOKENS, mx.bfloat16) if op.examples else ():
                _examine(op, args, finding)
        except FAILURES as error:
            finding.fault = reason(error)
        mx.clear_cache()
        if finding.seconds or finding.fault:
            yield finding


def _examine(op: Op[..., Any], args: Arguments, finding: Finding) -> None:
    assert op.launch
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
    finding.twin_seconds += seconds["reference"]
    try:
        op.launch(Launcher(asks=True), *row)
    except Undecided as undecided:
        timings = benchmark(op, undecided.options, row)
        tuned, inexact = (sum(timings[winner(timings, exact)].seconds[:1]) for exact in (True, False))
        finding.tuned_seconds += tuned
        finding.inexact_seconds += inexact

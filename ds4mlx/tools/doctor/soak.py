"""Long prompts, one after another, to show what only time does: leaks, slowdowns and driver failures."""

import gc
import time
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.engine.engine import Engine
from ds4mlx.engine.memory.plan import Plan
from ds4mlx.tools.doctor.check import Check
from ds4mlx.tools.doctor.prompts import retrieval_question
from ds4mlx.tools.doctor.retrieval import ANSWER_TOKENS, ask, judge
from ds4mlx.tools.doctor.speed import SLOWDOWN_LIMIT, decode_speed
from ds4mlx.units import format_bytes

LEAST_ROUNDS = 3

_LEAK_SHARE = 0.01  # of the plan


class Round(NamedTuple):
    """The figures of one prompt and the decoding after it."""

    prefill: float  # tokens a second
    decode: float
    memory: int  # bytes in use once its session is gone
    peak_memory: int


def soak(engine: Engine, minutes: float, length: int) -> Iterator[Check]:
    """A check for each prompt of `length` tokens, until the time is up, and then the verdicts."""
    deadline = time.monotonic() + 60 * minutes
    length = min(length, engine.context - ANSWER_TOKENS)
    rounds: list[Round] = []
    while len(rounds) < LEAST_ROUNDS or time.monotonic() < deadline:
        mx.reset_peak_memory()
        question = retrieval_question(engine.tokenizer, length, seed=len(rounds))
        reply = ask(engine, question)
        decode = decode_speed(engine.session(shared=False))
        gc.collect()
        latest = Round(reply.stats.prefill_tokens_per_second, decode, mx.get_active_memory(), mx.get_peak_memory())
        rounds.append(latest)
        status, verdict = judge(engine, question, reply)
        detail = (
            f"{length:,} tokens at {latest.prefill:,.1f} a second, then {decode:,.1f}; "
            f"{format_bytes(latest.memory)}, peak {format_bytes(latest.peak_memory)}"
        )
        if status == "failed":
            yield Check(f"soak {len(rounds)}", "failed", f"{detail}; {verdict}", latest._asdict())
        else:
            yield Check(f"soak {len(rounds)}", "ok", detail, latest._asdict())
    yield memory_verdict(rounds, engine.plan)
    yield speed_verdict(rounds)


def memory_verdict(rounds: list[Round], plan: Plan) -> Check:
    growth = max(0, rounds[-1].memory - rounds[0].memory)
    peak = max(each.peak_memory for each in rounds)
    sound = growth <= _LEAK_SHARE * plan.total and peak <= plan.budget.bytes
    detail = (
        f"grew by {format_bytes(growth)} in {len(rounds)} rounds; "
        f"peak {format_bytes(peak)} of a budget of {format_bytes(plan.budget.bytes)}"
    )
    return Check("soak memory", "ok" if sound else "failed", detail, {"growth": growth, "peak_memory": peak})


def speed_verdict(rounds: list[Round]) -> Check:
    """The last third of the rounds against the first."""
    first = rounds[: len(rounds) // 3]
    last = rounds[-len(first) :]
    prefill = median(each.prefill for each in last) / median(each.prefill for each in first)
    decode = median(each.decode for each in last) / median(each.decode for each in first)
    return Check(
        "soak speed",
        "ok" if min(prefill, decode) * SLOWDOWN_LIMIT >= 1 else "warning",
        f"prefill ended at {prefill:.0%} of its first speed, and decoding at {decode:.0%}",
        {"prefill_share": prefill, "decode_share": decode},
    )

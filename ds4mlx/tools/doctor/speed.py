"""The checks of a model's speed, and the soak, which shows what takes time: leaks, slowdowns and driver failures."""

import gc
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.engine.engine import Engine
from ds4mlx.engine.memory.plan import Plan
from ds4mlx.engine.memory.roofline import Ceiling
from ds4mlx.engine.session import Session
from ds4mlx.outputs import Reply
from ds4mlx.streams import ReplyStream, as_completed
from ds4mlx.tools.disks import can_time_disks, time_disks
from ds4mlx.tools.doctor.checks import ANSWER_TOKENS, OPEN_QUESTION, Check, Question, ask, judge, retrieval_question
from ds4mlx.units import format_bytes

DECODED_TOKENS = 32
IDLE_SECONDS = 15  # macOS unwires the memory of a GPU that has been idle for about six
LEAST_ROUNDS = 3

_SLOW_DISK = 1.5e9  # bytes a second: under any Mac's own SSD, and over USB 3.2's 10 Gbit/s
_SLOW_SHARE = 0.5  # of the ceiling, or of an earlier speed
_FAILING_SHARE = 0.2  # of the ceiling. Paged weights are reported to be 20 to 40 times slower than wired ones.
_LEAST_JUDGED_BYTES = 10**9  # for each token. In a smaller model, launches set the speed and memory does not.
_LEAK_SHARE = 0.01  # of the plan
_SOAK_LENGTHS = [1 << bits for bits in range(18, 8, -1)]
_SHORT_LENGTHS = range(64, 512)
_SOAK_CONCURRENCY = 4


class Decoding(NamedTuple):
    """The speed of one plain reply."""

    tokens_per_second: float
    hit_rate: float | None


def check_speed(engine: Engine) -> Iterator[Check]:
    """Time the disk, and then decoding: at first, after a prefill and after idling, which can all page weights out."""
    plan = engine.plan
    ssd = None
    if can_time_disks(engine.checkpoint):
        ssd = time_disks(engine.checkpoint).many_misses
        yield disk_verdict(ssd)
    else:
        yield Check("disk", "skipped", "the model is too small to time a disk with")

    session = _warm_session(engine)
    first = time_decoding(session)
    yield decoding_verdict("decode", first, first, plan, ssd)
    prefill = _time_prefill(engine)
    after_prefill = time_decoding(session)
    yield Check("prefill", "ok", f"{prefill:,.1f} tokens a second", {"tokens_per_second": prefill})
    yield decoding_verdict("decode after prefill", after_prefill, first, plan, ssd)
    if plan.budget.gpu:
        time.sleep(IDLE_SECONDS)
        yield decoding_verdict("decode after idling", time_decoding(session), first, plan, ssd)
    else:
        yield Check("decode after idling", "skipped", "only a GPU loses its memory when idle")


def disk_verdict(speed: float) -> Check:
    detail = f"experts are read at {format_bytes(speed)}/s"
    figures = {"bytes_per_second": speed}
    if speed < _SLOW_DISK:
        return Check("disk", "warning", f"{detail}; use the internal SSD or a Thunderbolt one", figures)
    return Check("disk", "ok", detail, figures)


def decoding_verdict(name: str, decoding: Decoding, first: Decoding, plan: Plan, ssd: float | None) -> Check:
    """Judge a speed against the first one, and against the ceiling for the hit rate and the disk that it had."""
    speed = decoding.tokens_per_second
    detail = f"{speed:,.1f} tokens a second without drafts"
    figures = {"tokens_per_second": speed}
    is_slow = speed < _SLOW_SHARE * first.tokens_per_second
    if decoding is not first:
        detail += f", {speed / first.tokens_per_second:.0%} of the first"

    ceiling = Ceiling.of(plan, ssd, decoding.hit_rate)
    if plan.budget.gpu and not plan.compute.plain_ops and ceiling.bytes_per_token >= _LEAST_JUDGED_BYTES:
        share = speed / ceiling.tokens_per_second
        detail += f", {share:.0%} of the projected ceiling"
        figures["ceiling_share"] = share
        if share < _FAILING_SHARE:
            remedy = "macOS may be paging the weights: close other programs, or lower --memory"
            return Check(name, "failed", f"{detail}; {remedy}", figures)
        is_slow = is_slow or share < _SLOW_SHARE
    return Check(name, "warning" if is_slow else "ok", detail, figures)


def _warm_session(engine: Engine) -> Session:
    """A session that holds the prompt of `time_decoding`."""
    session = engine.session(shared=False)
    session.generate(OPEN_QUESTION, think=False, temperature=0, max_tokens=1)
    return session


def time_decoding(session: Session) -> Decoding:
    """The time is by the clock, so that a stall before the first token counts. The reply is always the same."""
    started = time.perf_counter()
    reply = session.generate(
        OPEN_QUESTION, think=False, temperature=0, draft=False, max_tokens=DECODED_TOKENS, ignore_eos=True
    )
    return Decoding(len(reply.token_ids) / (time.perf_counter() - started), reply.stats.hit_rate)


def _time_prefill(engine: Engine) -> float:
    """The tokens a second of a prompt of one chunk."""
    length = min(engine.plan.prefill_chunk, engine.plan.context - 1)
    ids = retrieval_question(engine, length).ids[:length]
    started = time.perf_counter()
    engine.session(shared=False).prefill(ids)
    return length / (time.perf_counter() - started)


class Round(NamedTuple):
    """The figures of one long prompt, and of the decoding after it."""

    prefill: float  # tokens a second
    decode: float
    memory: int  # bytes in use once its requests have ended
    peak_memory: int


def soak(engine: Engine, minutes: float) -> Iterator[Check]:
    """Run long prompts beside short ones until the time is up. Yields a check for each round, and then the verdicts."""
    deadline = time.monotonic() + 60 * minutes
    # The short requests take about half of the time, and long prompts are slower than the one chunk that is timed.
    affordable = _time_prefill(engine) * 60 * minutes / (4 * LEAST_ROUNDS)
    length = next((length for length in _SOAK_LENGTHS if length <= affordable), _SOAK_LENGTHS[-1])
    length = min(length, engine.plan.context - ANSWER_TOKENS)
    rounds: list[Round] = []
    while len(rounds) < LEAST_ROUNDS or time.monotonic() < deadline:
        mx.reset_peak_memory()
        answered = _ask_concurrently(engine, length, seed=len(rounds))
        decode = time_decoding(_warm_session(engine)).tokens_per_second
        gc.collect()
        _, long_reply = answered[0]
        latest = Round(long_reply.stats.prefill_tokens_per_second, decode, mx.get_active_memory(), mx.get_peak_memory())
        rounds.append(latest)
        detail = (
            f"{length:,} tokens at {latest.prefill:,.1f} a second beside {len(answered) - 1} short requests, "
            f"then {decode:,.1f}; {format_bytes(latest.memory)}, peak {format_bytes(latest.peak_memory)}"
        )
        verdicts = [judge(reply, question.answer) for question, reply in answered]
        if wrong := [words for status, words in verdicts if status == "failed"]:
            yield Check(f"soak {len(rounds)}", "failed", f"{detail}; {len(wrong)} wrong: {wrong[0]}", latest._asdict())
        else:
            yield Check(f"soak {len(rounds)}", "ok", detail, latest._asdict())
    yield memory_verdict(rounds, engine.plan)
    yield speed_verdict(rounds)


def _ask_concurrently(engine: Engine, length: int, seed: int) -> list[tuple[Question, Reply]]:
    """Ask one question of `length` tokens, and keep asking short ones until it has its answer. It is listed first."""
    draw = random.Random(seed)
    questions = [retrieval_question(engine, length, seed)]
    replies: dict[int, Reply] = {}

    def calls() -> Iterator[Callable[[], ReplyStream]]:
        while 0 not in replies:
            yield partial(ask, engine, questions[-1])
            short_length = min(length, draw.choice(_SHORT_LENGTHS))
            questions.append(retrieval_question(engine, short_length, draw.getrandbits(32)))

    for index, outcome in as_completed(calls(), min(_SOAK_CONCURRENCY, engine.status.max_sequences)):
        if not isinstance(outcome, Reply):
            raise outcome
        replies[index] = outcome
    return [(questions[index], replies[index]) for index in sorted(replies)]


def memory_verdict(rounds: list[Round], plan: Plan) -> Check:
    growth = max(0, rounds[-1].memory - rounds[0].memory)
    peak = max(each.peak_memory for each in rounds)
    is_sound = growth <= _LEAK_SHARE * plan.total and peak <= plan.budget.bytes
    detail = (
        f"grew by {format_bytes(growth)} in {len(rounds)} rounds; "
        f"peak {format_bytes(peak)} of a budget of {format_bytes(plan.budget.bytes)}"
    )
    return Check("soak memory", "ok" if is_sound else "failed", detail, {"growth": growth, "peak_memory": peak})


def speed_verdict(rounds: list[Round]) -> Check:
    """Compare the last third of the rounds with the first."""
    first = rounds[: len(rounds) // 3]
    last = rounds[-len(first) :]
    prefill = median(each.prefill for each in last) / median(each.prefill for each in first)
    decode = median(each.decode for each in last) / median(each.decode for each in first)
    return Check(
        "soak speed",
        "ok" if min(prefill, decode) >= _SLOW_SHARE else "warning",
        f"prefill ended at {prefill:.0%} of its first speed, and decoding at {decode:.0%}",
        {"prefill_share": prefill, "decode_share": decode},
    )

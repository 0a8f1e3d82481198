"""Whether decoding keeps its speed after a prefill and after idling. Both can cost a Mac's weights their residency."""

import time
from collections.abc import Iterator

from ds4mlx.engine.engine import Engine
from ds4mlx.engine.session import Session
from ds4mlx.tools.doctor.check import Check, Status
from ds4mlx.tools.doctor.prompts import OPEN_QUESTION, retrieval_question

DECODED_TOKENS = 32
IDLE_SECONDS = 15  # macOS unwires the memory of a GPU that has been idle for about six

SLOWDOWN_LIMIT = 2


def check_speed(engine: Engine) -> Iterator[Check]:
    session = engine.session(shared=False)
    session.generate(OPEN_QUESTION, think=False, max_tokens=1)  # so that each timed reply finds its prompt cached
    usual = decode_speed(session)
    yield Check("decode", "ok", f"{usual:,.1f} tokens a second, without drafts", {"tokens_per_second": usual})

    length = min(engine.plan.prefill_chunk, engine.context - 1)
    ids = retrieval_question(engine.tokenizer, length).ids[:length]
    started = time.perf_counter()
    engine.session(shared=False).prefill(ids)
    prefill = length / (time.perf_counter() - started)
    after_prefill = decode_speed(session)
    yield Check("prefill", "ok", f"{prefill:,.1f} tokens a second over {length:,}", {"tokens_per_second": prefill})
    yield _against("decode after prefill", after_prefill, usual)

    if engine.plan.budget.gpu:
        time.sleep(IDLE_SECONDS)
        yield _against("decode after idling", decode_speed(session), usual)
    else:
        yield Check("decode after idling", "skipped", "only a GPU loses its memory when idle")


def decode_speed(session: Session) -> float:
    """Tokens a second by the clock, so that a stall before the first token counts. The reply is always the same."""
    started = time.perf_counter()
    reply = session.generate(OPEN_QUESTION, think=False, temperature=0, draft=False, max_tokens=DECODED_TOKENS)
    return len(reply.token_ids) / (time.perf_counter() - started)


def _against(name: str, speed: float, usual: float) -> Check:
    status: Status = "ok" if speed * SLOWDOWN_LIMIT >= usual else "warning"
    detail = f"{speed:,.1f} tokens a second, {speed / usual:.0%} of the first"
    return Check(name, status, detail, {"tokens_per_second": speed})

"""Whether a model finds a number at the start of a prompt, on each side of each length at which attention changes."""

from collections.abc import Iterator

from ds4mlx.config import Config
from ds4mlx.engine.engine import Engine
from ds4mlx.outputs import Reply
from ds4mlx.tools.doctor.check import Check, Status
from ds4mlx.tools.doctor.prompts import Question, attention_limits, retrieval_question

ANSWER_TOKENS = 12

_UNDER = 16  # tokens, so that the answer stays under the limit too
_OVER = 32  # so that the whole question lies past it


def question_lengths(config: Config) -> list[tuple[int, str]]:
    """Each prompt's length in tokens, and where that lies."""
    lengths = []
    for limit, name in attention_limits(config).items():
        lengths += [(limit - _UNDER, f"under the {name}"), (limit + _OVER, f"over the {name}")]
    return lengths


def check_retrieval(engine: Engine) -> Iterator[Check]:
    for length, where in question_lengths(engine.config):
        if length + ANSWER_TOKENS > engine.context:
            yield Check("retrieval", "skipped", f"{length:,} tokens, {where}: the context is {engine.context:,}")
            continue
        question = retrieval_question(engine.tokenizer, length)
        if len(question.ids) > length:
            yield Check("retrieval", "skipped", f"{where}: no question is that short")
            continue
        status, verdict = judge(engine, question, ask(engine, question))
        yield Check("retrieval", status, f"{length:,} tokens, {where}: {verdict}", {"tokens": length})


def ask(engine: Engine, question: Question) -> Reply:
    return engine.session(shared=False).generate(question.ids, temperature=0, max_tokens=ANSWER_TOKENS)


def judge(engine: Engine, question: Question, reply: Reply) -> tuple[Status, str]:
    if question.answer in reply.text:
        return "ok", "right"
    if engine.is_demo:
        return "skipped", "it ran, but the demo cannot answer"
    return "failed", f"{reply.text!r} for {question.answer}"

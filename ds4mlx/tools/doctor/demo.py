"""Whether the bundled model answers a question that it knows by heart, on plain ops and through the kernels."""

from collections.abc import Iterator

from ds4mlx.engine.engine import Engine, generate
from ds4mlx.engine.loading import load
from ds4mlx.tools.doctor.agreement import check_self_checks, uses_kernels
from ds4mlx.tools.doctor.check import Check, guarded


def check_demo() -> Iterator[Check]:
    yield from guarded("demo", _on_plain_ops())
    yield from guarded("demo", _on_kernels())


def _on_plain_ops() -> Iterator[Check]:
    with load(kernels="ops") as engine:
        yield _answer(engine, "without kernels")


def _on_kernels() -> Iterator[Check]:
    with load() as engine:
        if uses_kernels(engine):
            yield _answer(engine, "through the kernels")
            yield from check_self_checks(engine)


def _answer(engine: Engine, how: str) -> Check:
    reply = generate(engine, "What is ds4mlx?", temperature=0, think=False, max_tokens=48, draft=True)
    if "DeepSeek" in reply.text:
        return Check("demo", "ok", f"answers {how}")
    return Check("demo", "failed", f"does not answer {how}")

"""What the checks share: their result, their prompts, and the facts at the head of a report."""

import platform
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Literal, NamedTuple

from ds4mlx.engine import machine
from ds4mlx.engine.engine import Engine
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.errors import Error
from ds4mlx.hub import DEMO_NAME
from ds4mlx.metal.dispatch import Ops
from ds4mlx.options import GenerationOptions
from ds4mlx.outputs import Reply
from ds4mlx.streams import ReplyStream
from ds4mlx.units import format_bytes

Verdict = Literal["ok", "warning", "failed", "skipped"]

OPEN_QUESTION = "Explain at length how a lighthouse works."
ANSWER_TOKENS = 12

_CREW = ("cook", "mate", "pilot", "captain", "carpenter", "surgeon", "boatswain", "purser")
_WORK = ("mended", "cleaned", "counted", "painted", "moved", "checked", "dried", "stowed")
_THINGS = ("nets", "lamps", "barrels", "ropes", "charts", "oars", "sails", "blankets")
_WEATHER = ("rain", "fog", "a calm", "a gale", "sleet", "sunshine")
_LEAST_TOKENS_A_SENTENCE = 8
_PATH = re.compile(r"(?<![\w.:/])(?:/[^\s/'\"]+)+/")


@dataclass(frozen=True)
class Check:
    """One line of the report."""

    name: str
    status: Verdict
    detail: str
    figures: dict[str, float] = field(default_factory=dict)  # the numbers in `detail`, for programs


def guarded(name: str, checks: Iterable[Check]) -> Iterator[Check]:
    """Yield lazy `checks`, and a failed one in place of an error, so that the checks after them still run."""
    try:
        yield from checks
    except Error as error:
        yield Check(name, "failed", str(error))


def ops_of(engine: Engine) -> Ops:
    return engine.apply(lambda executor: executor.runner.model.ops)


def check_self_checks(engine: Engine) -> Iterator[Check]:
    """Whether any kernel has been dropped from this engine so far."""
    ops = ops_of(engine)
    if ops.dropped:
        yield Check("self-checks", "failed", "; ".join(f"{name}: {fault}" for name, fault in ops.dropped.items()))
    elif ops.kernels == "auto":
        yield Check("self-checks", "ok", "no kernel was dropped")


class Question(NamedTuple):
    """A prompt, and the text that a right reply holds."""

    ids: list[int]
    answer: str


def retrieval_question(engine: Engine, length: int, seed: int = 0) -> Question:
    """A prompt of `length` tokens, or the shortest possible: a code, a ship's log, and a question about the code."""
    draw = random.Random(f"{length} {seed}")
    code = str(draw.randrange(1000, 10_000))

    def encode(log: str) -> list[int]:
        text = f"The code is {code}.{log}\n\nWhat is the code? Give only the number."
        return engine.inputs.encode(text, GenerationOptions(think=False)).ids

    def sentence() -> str:
        crew, work, things, weather = map(draw.choice, (_CREW, _WORK, _THINGS, _WEATHER))
        return f" In {weather} the {crew} {work} the {things}."

    bare = encode("")
    if length <= len(bare):
        return Question(bare, code)
    ids = encode("".join(sentence() for _ in range(1 + length // _LEAST_TOKENS_A_SENTENCE)))
    ending = next(place for place in count() if ids[-1 - place] != bare[-1 - place])
    return Question(ids[: length - ending] + ids[-ending:], code)


def ask(engine: Engine, question: Question) -> ReplyStream:
    return engine.submit(question.ids, {"temperature": 0, "max_tokens": ANSWER_TOKENS}, shared=False)


def judge(reply: Reply, answer: str) -> tuple[Verdict, str]:
    """Whether a reply holds the right answer, and that in words."""
    if answer in reply.text:
        return "ok", "right"
    if reply.model == DEMO_NAME:
        return "skipped", "it ran, but the demo cannot answer"
    return "failed", f"{reply.text!r} for {answer}"


def describe_machine() -> dict[str, str]:
    """The versions, the chip and the memory."""
    machine.configure_mlx()
    budget = Budget.here()
    macos = platform.mac_ver()[0]  # `platform.platform` would fork
    return {
        "ds4mlx": version("ds4mlx"),
        "mlx": version("mlx"),
        "python": platform.python_version(),
        "system": f"macOS {macos}" if macos else f"{platform.system()} {platform.release()}",
        "chip": budget.chip or f"{platform.machine()}, no Metal",
        "memory": f"{format_bytes(budget.physical)}, of which a model may take {format_bytes(budget.bytes)}",
    }


def without_paths(text: str, folder: Path | None = None) -> str:
    """`text` with only the last name left of each path. The model's `folder` and the home folder may hold spaces."""
    known = [folder.resolve(), folder.absolute()] if folder else []
    if folder and len(folder.parts) > 1:
        known.append(folder)
    for path in known:
        text = text.replace(str(path), "MODEL")
    if Path.home().name:
        text = text.replace(str(Path.home()), "/home")
    return _PATH.sub(".../", text)

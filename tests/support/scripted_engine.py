"""A stand-in for the engine that answers from a script, for whatever tries the server without a model."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ds4mlx.config import Config
from ds4mlx.engine.events import Progress, Stats
from ds4mlx.engine.session import Decoded
from ds4mlx.errors import InputError
from ds4mlx.grammar.constraint import Constraint, ReplyGrammar
from ds4mlx.sampling import SamplingParams
from ds4mlx.text.events import TokenLogprob
from ds4mlx.text.tokenizer import Tokenizer

END = "<｜end▁of▁sentence｜>"
DSML = "｜DSML｜"


def open_tokenizer(folder: Path, **changes: Any) -> Tokenizer:
    return Tokenizer(folder, Config.from_dict(json.loads((folder / "config.json").read_text()) | changes))


def parameter(name: str, value: str, string: str = "true") -> str:
    return f'<{DSML} parameter name="{name}" string="{string}">{value}</{DSML} parameter>\n'


def invoke(name: str, *parameters: str) -> str:
    return f'<{DSML} invoke name="{name}">\n{"".join(parameters)}</{DSML} invoke>\n'


def calls(*invokes: str) -> str:
    return f"\n\n<{DSML} calls>\n{''.join(invokes)}</{DSML} calls>"


def allows(grammar: ReplyGrammar, reply: str) -> bool:
    """Whether a real model could have written a scripted reply, which itself passes through no sampler."""
    constraint = Constraint(grammar)
    for token in grammar.tokenizer.native.encode(reply):
        mask = constraint.allowed()
        if (mask is not None and not mask[0, token]) or constraint.accept([token]) != [token]:
            return False
    return True


class ScriptedEngine:
    """An engine that answers with `script`: a text, ids, or a function from the prompt's text to either."""

    name = "scripted"
    max_sequences = 1
    failure = None
    occupancy = (0, 0, 0.0)

    def __init__(self, tokenizer: Tokenizer, context: int = 4096) -> None:
        self.tokenizer = tokenizer
        self.context = context
        self.script: str | list[int] | Callable[[str], str | list[int]] = f"Hm.</think>Hello.{END}"
        self.prefilling = False  # while set, prefill goes on
        self.step_seconds = 0.0
        self.started = threading.Event()
        self.closed = threading.Event()
        self.calls: list[dict[str, Any]] = []
        self.held: list[int] = []  # the last prompt and its reply, which are all of its prefix cache
        self.queue: list[ScriptedSession] = []  # the first is running

    def session(self) -> "ScriptedSession":
        return ScriptedSession(self)


class ScriptedSession:
    """A session of a ScriptedEngine. Replies run one at a time, in order of arrival."""

    def __init__(self, engine: ScriptedEngine) -> None:
        self.engine = engine
        self.cancelled = threading.Event()

    def _cancel(self) -> None:
        self.cancelled.set()

    def decode(self, ids: list[int], params: SamplingParams, stats: Stats, **options: Any) -> Iterator[Decoded]:
        queue = self.engine.queue
        queue.append(self)
        try:
            while queue[0] is not self:
                if self.cancelled.wait(0.005):
                    raise InputError("Cancelled.")
            yield from self._reply(ids, params, stats, options)
        finally:
            queue.remove(self)

    def _reply(
        self, ids: list[int], params: SamplingParams, stats: Stats, options: dict[str, Any]
    ) -> Iterator[Decoded]:
        engine = self.engine
        prompt = engine.tokenizer.decode(ids)
        engine.calls.append({"prompt": prompt, "sampler": params, **options})
        stats.prompt_tokens = len(ids)
        stats.cached_tokens = len(engine.held) if ids[: len(engine.held)] == engine.held else 0
        engine.held = list(ids)
        engine.started.set()
        try:
            yield Progress(0, len(ids))
            while engine.prefilling:
                self.cancelled.wait(0.005)
                yield Progress(0, len(ids))
            reply = engine.script(prompt) if callable(engine.script) else engine.script
            tokens = engine.tokenizer.native.encode(reply) if isinstance(reply, str) else reply
            for token in tokens[: options["max_tokens"]]:
                if engine.step_seconds:
                    time.sleep(engine.step_seconds)
                engine.held.append(token)
                if params.logprobs is not None:
                    yield TokenLogprob(token, 0.0, engine.tokenizer.token_bytes(token))  # a script is certain
                yield token
        finally:
            engine.closed.set()

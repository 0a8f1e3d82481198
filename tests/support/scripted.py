"""The real engine over an executor that follows a script, for tests of everything around the model."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import deepseek_recipe
import mlx.core as mx
import numpy as np

from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.config import Config
from ds4mlx.engine.engine import Engine
from ds4mlx.engine.executor import Executor
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.memory.plan import Plan
from ds4mlx.engine.scheduler import Limits, Scheduler
from ds4mlx.engine.store.disk_prefix_cache import DiskPrefixCache
from ds4mlx.engine.store.prefix_cache import PrefixCache
from ds4mlx.engine.store.session_file import SessionFiles
from ds4mlx.engine.thread import EngineThread
from ds4mlx.grammar import reply_grammar
from ds4mlx.grammar.constraint import Constraint, ReplyGrammar
from ds4mlx.kv_cache.buffers import RingBuffer
from ds4mlx.kv_cache.sequence_state import Landmarks
from ds4mlx.kv_cache.state import Cache, LayerCache
from ds4mlx.metal.dispatch import Ops
from ds4mlx.options import GenerationOptions
from ds4mlx.text.prompt import InputProcessor, Prompt
from ds4mlx.text.tokenizer import Tokenizer

END = "<｜end▁of▁sentence｜>"
DSML = "｜DSML｜"


def open_tokenizer(folder: Path, **changes: Any) -> Tokenizer:
    return Tokenizer(folder, Config.from_dict(json.loads((folder / "config.json").read_text()) | changes))


@cache
def _whole_tokenizer(path: Path) -> deepseek_recipe.Tokenizer:
    return deepseek_recipe.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))


def sampled(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of `text` as a model would write it, control tokens included."""
    return _whole_tokenizer(tokenizer.path).encode(text)


def encode_prompt(tokenizer: Tokenizer, prompt: Any, limit: int | None = None, **options: Any) -> Prompt:
    return InputProcessor(tokenizer, 1 << 20).encode(prompt, GenerationOptions.of(options), limit)


def parameter(name: str, value: str, string: str = "true") -> str:
    return f'<{DSML} parameter name="{name}" string="{string}">{value}</{DSML} parameter>\n'


def invoke(name: str, *parameters: str) -> str:
    return f'<{DSML} invoke name="{name}">\n{"".join(parameters)}</{DSML} invoke>\n'


def calls(*invokes: str) -> str:
    return f"\n\n<{DSML} calls>\n{''.join(invokes)}</{DSML} calls>"


def allows(grammar: ReplyGrammar, reply: str) -> bool:
    """Whether a real model could have written a scripted reply, which itself passes through no sampler."""
    constraint = Constraint(grammar)
    for token in sampled(grammar.tokenizer, reply):
        mask = constraint.allowed()
        if (mask is not None and not mask[0, token]) or constraint.accept([token]) != [token]:
            return False
    return True


class FakeClock:
    """A clock that moves only when the scripted executor works, or when a test sets `now`."""

    def __init__(self) -> None:
        self.now = 0.0

    def __call__(self) -> float:
        return self.now


@dataclass
class ScriptedRunner:
    """A runner with no weights, whose cache is one tiny ring buffer."""

    chunk: int
    drafter: None = None

    def new_cache(self, context: int) -> Cache:
        return Cache([LayerCache(RingBuffer.empty(1, 1, mx.uint8))], context)


class ScriptedExecutor(Executor):
    """An executor whose prefills compute nothing, and whose steps give each sequence the next token of its script."""

    layers = 4

    def __init__(self, vocab: int, context: int, prefix_cache: PrefixCache, chunk: int, clock: FakeClock) -> None:
        super().__init__(ScriptedRunner(chunk), context, prefix_cache, None)
        self.vocab = vocab
        self.clock = clock
        self.scripts = WeakKeyDictionary()
        self.log: list[tuple[str, Any]] = []  # ("prefill", the chunk's range) and ("step", its sequences)
        self.fail: Callable[[str, Any], None] = lambda kind, detail: None  # called with each entry, and may raise
        self.samples = False  # whether tokens pass through the real sampler, and so its grammar
        self.hold_prefill = False  # while set, no prefill ends
        self.step_seconds = 0.0  # of real time

    def forward(self, sequence, forward):
        assert forward.output in (None, "scores", "replay")
        cache, end = sequence.cache, forward.start
        sequence.seek(end, end, forward.prefilled_only)
        sequence.landmarks = Landmarks(forward.turn_start, end, forward.branch_points)
        yield cache.length
        while self.hold_prefill:
            time.sleep(0.005)
            yield (cache.length + end) // 2
        while cache.length < end:
            cuts = [length for length in sequence.landmarks.lengths if length > cache.length]
            chunk = range(cache.length, min(cache.length + self.runner.chunk, *cuts))
            for _ in range(self.layers):
                self._work("prefill", chunk)
                yield cache.length
            cache.length = cache.min_prompt_length = cache.min_length = chunk.stop
            sequence.take_snapshot()
        if forward.output == "replay":
            sequence.keep_decoded(len(sequence.tokens) - 1)
        if forward.output == "scores":
            scores = np.zeros((len(sequence.tokens) - 1, 1 + forward.alternatives, 2), np.float32)
            scores[:, :, 0] = np.array(sequence.tokens[1:])[:, None]
            return mx.array(scores)
        return None

    def step(self, batch):
        self._work("step", [sequence for sequence, _ in batch])
        time.sleep(self.step_seconds)
        logits = np.full((len(batch), self.vocab), -100, np.float32)
        for row, (sequence, _) in enumerate(batch):
            sequence.cache.begin_step(1)
            logits[row, next(self.scripts[sequence])] = 0
        return mx.array(logits)

    def sample(self, sampler, logits, drafts):
        if self.samples:
            return super().sample(sampler, logits, drafts)
        sampler.constraint = None
        return mx.argmax(logits, axis=1)

    def _work(self, kind: str, detail: Any) -> None:
        self.clock.now += 0.01
        self.log.append((kind, detail))
        self.fail(kind, detail)


class ScriptedEngine(Engine):
    """An engine with the tokenizer of the model in `folder`, which answers with `script`.

    That is a text, ids, or a function from the prompt's text to either or to an iterator of ids. A reply that runs out
    of script ends as "length". `calls` has the prompt's text, the Prompt, the options and the grammar of each request.
    The scheduler's clock is a `FakeClock`, and a sequence's cache counts as one byte for each token.
    """

    def __init__(
        self,
        folder: Path,
        context: int = 4096,
        max_sequences: int = 8,
        chunk: int = 4096,
        cache_bytes: int = 1 << 40,
        cache_dir: Path | None = None,
        cache_size: int = 1 << 30,
        name: str = "scripted",
    ) -> None:
        held = ExitStack()
        checkpoint = held.enter_context(Checkpoint(folder))
        tokenizer = Tokenizer(folder, checkpoint.config)
        plan = Plan(Footprint.of(checkpoint), Budget.here(), context, chunk, "none")
        files = SessionFiles(checkpoint, "bfloat16", Ops("ops"), tokenizer, ScriptedRunner(chunk).new_cache(1), 1)
        prefix_cache = PrefixCache(1 << 30, cache_dir and DiskPrefixCache(cache_dir, cache_size, files))
        self.clock = FakeClock()
        self.executor = ScriptedExecutor(tokenizer.size, context, prefix_cache, chunk, self.clock)
        limits = Limits(max_sequences, cache_bytes, lambda tokens, snapshots: tokens)
        thread = EngineThread(Scheduler(self.executor, limits, self.clock))
        super().__init__(name, checkpoint, plan, InputProcessor(tokenizer, context), thread, files, held)
        self.reset()

    def reset(self) -> None:
        """Forget the script, the calls and the cached prefixes, for the next test."""
        self.script: str | list[int] | Callable[[str], str | Iterable[int]] = f"Hm.</think>Hello.{END}"
        self.calls: list[dict[str, Any]] = []
        self.started = threading.Event()  # a request has been submitted
        self.executor.hold_prefill = self.executor.samples = False
        self.executor.step_seconds = 0.0
        self.apply(lambda executor: executor.prefix_cache.clear())

    def submit(self, prompt, options, *, sequence=None, **how):
        self._thread.check_open()
        options = GenerationOptions.of(options)
        if not isinstance(prompt, Prompt):
            prompt = self.inputs.encode(prompt, options, self.plan.context)
        text = self.tokenizer.decode(prompt.ids)
        call = {"prompt": text, "request": prompt, "options": options, **how}
        call["grammar"] = reply_grammar(self.tokenizer, prompt, options)
        script = self.script(text) if callable(self.script) else self.script
        if isinstance(script, str):
            script = sampled(self.tokenizer, script)
        if isinstance(script, list):
            options = replace(options, max_tokens=min(options.max_tokens or len(script), len(script)))
        sequence = sequence or self.executor.new_sequence()
        self._thread.post(partial(self.executor.scripts.update, {sequence: iter(script)}))
        stream = super().submit(prompt, options, sequence=sequence, **how)
        self.calls.append(call)
        self.started.set()
        return stream

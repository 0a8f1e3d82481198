"""Prefill, decode and drafted decode by context length, on a model or on random weights."""

from __future__ import annotations

import math
import time
from collections import abc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path

import mlx.core as mx
import numpy as np

from ds4mlx.checkpoint.releases import V41_FIELDS
from ds4mlx.checkpoint.schema import schema
from ds4mlx.checkpoint.synthetic import RandomWeights
from ds4mlx.config import MAX_DECODE_TOKENS, Config
from ds4mlx.dspark.policy import Policy
from ds4mlx.engine import machine
from ds4mlx.engine.engine import Engine
from ds4mlx.engine.memory import roofline
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.engine.memory.chips import CHIPS
from ds4mlx.engine.runner import ModelRunner
from ds4mlx.engine.scheduling.executor import Executor
from ds4mlx.engine.scheduling.request import DecodeRequest
from ds4mlx.engine.scheduling.scheduler import Limits, Scheduler
from ds4mlx.engine.scheduling.thread import EngineThread
from ds4mlx.engine.state.prefix_cache import PrefixCache
from ds4mlx.engine.state.sequence import Sequence
from ds4mlx.errors import InputError, ResourceError
from ds4mlx.layers.context import BuildContext
from ds4mlx.metal.dispatch import Kernels, Ops
from ds4mlx.outputs import Stats
from ds4mlx.sampling import Sampler, SamplingParams
from ds4mlx.units import format_bytes

FEW_LAYERS = Config.from_dict(
    V41_FIELDS
    | {"num_hidden_layers": 4, "compress_ratios": [0, 2, 1, 1, 0], "n_routed_experts": 24}
    | {"kv_source_layer_ids": [1, 2], "index_source_layer_ids": [1, 2, 3], "candidate_source_layer_id": 2}
    | {"engram_layer_ids": [1], "engram_num_embeddings": [384006168]}
    | {"dspark_target_layer_ids": [1, 2, 3], "dspark_n_routed_experts": 8}
)
"""The released widths, with one layer of each kind."""

_BYTES_A_WEIGHT = {"BF16": 2, "F32": 4, "I64": 8, "FP8": 33 / 32, "FP4": 17 / 32}
SHORT_TURNS = 16, 64, 200
"""The new tokens of most turns in a chat or an agent's run."""

_GREEDY = SamplingParams(temperature=0)


@dataclass(frozen=True)
class Subject:
    """A model to time. `generate(prompts, max_tokens, draft)` answers the prompts together, and gives their stats.

    Each prompt reuses the prefix that it shares with the one in its place in the call before.
    """

    name: str
    ids: abc.Sequence[int]
    context: int
    bytes_per_token: int
    can_draft: bool
    generate: Callable[[list[list[int]], int, bool], list[Stats]]
    ranks: int = 1
    max_sequences: int = MAX_DECODE_TOKENS


@dataclass(frozen=True)
class ParallelResult:
    """The speed of several plain replies at once, in tokens a second: of all together, and of each."""

    sequences: int
    total: float
    each: float


@dataclass(frozen=True)
class TurnResult:
    """How long `tokens` new tokens after a cached context wait for their first token, and that as tokens a second."""

    tokens: int
    seconds: float
    prefill: float


@dataclass(frozen=True)
class Result:
    """The speeds at one context, in tokens a second. Prefill is of the tokens added since the last."""

    context: int
    prefill: float
    decode: float
    ceiling_share: float
    hit_rate: float | None
    peak_memory: int
    drafted: float | None = None
    drafts_kept: float | None = None
    drafted_step_cost: float | None = None  # in plain steps, the drafter included


def of_engine(engine: Engine, text: str | None = None) -> Subject:
    """The prompt is `text`, or else this package's own source, and is repeated as often as needed."""
    if text is None:
        text = "".join(path.read_text("utf-8") for path in sorted(Path(str(files("ds4mlx"))).rglob("*.py")))
    ids = [engine.tokenizer.bos_id, *engine.tokenizer.encode(text)]
    sequences = [engine.new_sequence() for _ in range(engine.max_sequences)]
    generate = partial(_generate, engine.thread, engine.policy, sequences)
    nbytes = roofline.Ceiling.of(engine.plan).bytes_per_token
    ranks = engine.plan.footprint.ranks
    return Subject(engine.name, ids, engine.context, nbytes, engine.can_draft, generate, ranks, engine.max_sequences)


@contextmanager
def of_random_weights(
    config: Config, dtype: str = "bfloat16", kernels: Kernels = "auto", exact: bool = True
) -> Iterator[Subject]:
    machine.configure_mlx()
    sizes = {
        e.name: math.prod(e.shape) * _BYTES_A_WEIGHT[e.released] for e in schema(config).values() if e.kind != "rows"
    }
    if (needed := 1.5 * sum(sizes.values())) > (budget := Budget.here().bytes):
        raise ResourceError(
            f"The random weights need {format_bytes(needed)}, and this machine gives {format_bytes(budget)}."
        )
    share = config.layers[0].experts_per_token / config.layers[0].experts
    read = (
        n * (share if name.endswith(".experts") else 1)
        for name, n in sizes.items()
        if not name.startswith(("mtp.", "embed"))
    )
    classes = np.arange(config.vocab_size) % config.engram.compressed_vocab_size if config.engram else None
    with machine.wired():
        runner = ModelRunner(
            BuildContext(config, RandomWeights(config), Ops(kernels, exact), getattr(mx, dtype)), classes
        )
        context = config.max_position_embeddings
        sequences = [Sequence(runner, runner.new_cache(context)) for _ in range(MAX_DECODE_TOKENS)]
        scheduler = Scheduler(Executor(runner, PrefixCache(0), None), Limits(len(sequences), 1, lambda *_: 0))
        ids = np.random.default_rng(0).integers(config.vocab_size, size=1 << 16).tolist()
        name = f"random weights, {len(config.layers)} layers"
        thread = EngineThread(scheduler)
        try:
            yield Subject(name, ids, context, int(sum(read)), True, partial(_generate, thread, Policy(), sequences))
        finally:
            thread.stop()


def _generate(
    thread: EngineThread,
    policy: Policy,
    sequences: list[Sequence],
    prompts: list[list[int]],
    max_tokens: int,
    draft: bool,
) -> list[Stats]:
    """Greedy replies of just `max_tokens`: an end token does not cut a measurement short."""
    requests = []
    for sequence, ids in zip(sequences, prompts, strict=False):
        sampler = Sampler(_GREEDY, sequence.runner.config.vocab_size, ids)
        limit = len(ids) + max_tokens
        requests.append(DecodeRequest(sequence, ids, sampler, Stats(), limit=limit, eos=-1, draft=draft, policy=policy))

    def each(action: abc.Callable[[DecodeRequest], None]) -> None:
        for request in requests:
            action(request)

    try:
        thread.call(each, thread.scheduler.add)  # in one job, so that all start together
        reading = requests
        while reading:
            reading = [request for request in reading if request.read() is not None]
            thread.wake()
    finally:
        thread.call(each, thread.scheduler.finish)
    return [request.stats for request in requests]


def measure(subject: Subject, contexts: abc.Sequence[int], tokens: int, bandwidth: float) -> Iterator[Result]:
    """Each context's result, shortest first, with replies of `tokens` tokens."""
    if tokens < 1 or min(contexts) < 2 or max(contexts) + tokens > subject.context:
        raise InputError(
            f"Contexts must be from 2 up, replies from 1 up, and together at most {subject.context:,} tokens."
        )
    ways = [False, True] if subject.can_draft else [False]
    gpu = mx.default_device() == mx.gpu
    for index, context in enumerate(sorted(set(contexts))):
        prompt = list(islice(cycle(subject.ids), context))
        if gpu and not index:  # kernels are built, checked and tuned when first met, which is not to be timed
            subject.generate([prompt[::-1][:4096]], 1, False)
        mx.reset_peak_memory()
        prefill = (first := subject.generate([prompt], 1, False)[0]).prefill_tokens_per_second
        for draft in ways * gpu:  # the whole reply, unless that would put its experts in the pool
            subject.generate([prompt], tokens if first.hit_rate is None else min(tokens, MAX_DECODE_TOKENS), draft)
        plain, *drafting = (subject.generate([prompt], tokens, draft)[0] for draft in ways)
        speed = plain.tokens_per_second
        share = speed * subject.bytes_per_token / bandwidth
        result = Result(context, prefill, speed, share, plain.hit_rate, mx.get_peak_memory())
        for stats in drafting:
            kept = stats.accepted / max(stats.drafted, 1)
            cost = stats.decode_seconds / stats.steps * speed
            result = replace(result, drafted=stats.tokens_per_second, drafts_kept=kept, drafted_step_cost=cost)
        yield result


def measure_turns(subject: Subject, lengths: abc.Sequence[int], context: int) -> Iterator[TurnResult]:
    """Short turns, one after another, that follow `context` tokens, for as long as the model has room."""
    ids = cycle(subject.ids)
    prompt = list(islice(ids, context))
    subject.generate([prompt], 1, False)
    for length in lengths:
        # On a GPU the second time counts, as MLX may build a kernel for a new size.
        runs = 2 if mx.default_device() == mx.gpu else 1
        if len(prompt) + runs * length >= subject.context:
            return
        for _ in range(runs):
            prompt = [*prompt, *islice(ids, length)]
            started = time.perf_counter()
            subject.generate([prompt], 1, False)
            seconds = time.perf_counter() - started
        yield TurnResult(length, seconds, length / seconds)


def measure_parallel(
    subject: Subject, counts: abc.Sequence[int], context: int, tokens: int
) -> Iterator[ParallelResult]:
    """For each count, that many replies at once to different prompts, which are prefilled before the clock starts."""
    if not 1 <= min(counts) <= max(counts) <= subject.max_sequences:
        raise InputError(f"--parallel takes numbers from 1 to {subject.max_sequences}, which is --max-sequences.")
    prompts = [list(islice(cycle(subject.ids), i * context, (i + 1) * context)) for i in range(max(counts))]
    subject.generate(prompts, 1, False)
    for count in sorted(set(counts)):
        started = time.perf_counter()
        subject.generate(prompts[:count], tokens, False)
        each = tokens / (time.perf_counter() - started)
        yield ParallelResult(count, count * each, each)


def bandwidth() -> tuple[float, str]:
    """Of this machine's memory, in bytes a second, and how it is known."""
    if chip := CHIPS.get(Budget.here().chip):
        return chip.bandwidth, "projected"
    mx.eval(array := mx.ones(1 << 27))
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        mx.eval(array.sum())
        seconds.append(time.perf_counter() - started)
    return array.nbytes / min(seconds), "measured"

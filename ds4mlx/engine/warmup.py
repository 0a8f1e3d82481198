"""The warm-up: every kernel variant that a model can meet is built, tuned and checked before its first reply."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import mlx.core as mx

from ds4mlx.checkpoint.disk import Meter, ProgressCallback
from ds4mlx.config import MAX_DECODE_TOKENS, Config
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.engine.forward import Forward, run_forward
from ds4mlx.engine.runner import ModelRunner, Segment
from ds4mlx.engine.sequence import Sequence
from ds4mlx.kv_cache.state import Cache
from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.launch import Declined, Launcher
from ds4mlx.metal.selfcheck import Call, independent
from ds4mlx.metal.tuning.trials import order_sensitive_inputs
from ds4mlx.metal.tuning.tuner import Tuner
from ds4mlx.offload.manager import ExpertCacheManager
from ds4mlx.options import GenerationOptions
from ds4mlx.sampling import Sampler

STAGE = "Preparing kernels"

_TOKEN = 0  # always the same, so that few streamed experts are read
_EVERY_FILTER = GenerationOptions(seed=0, top_k=2, top_p=0.9, min_p=0.1, repetition_penalty=1.1)


def warm_up(
    runner: ModelRunner,
    ops: Ops,
    experts: ExpertCacheManager | None = None,
    ranks: Ranks | None = None,
    progress: ProgressCallback | None = None,
    nbytes: int = 1000,
    run: Callable[[Callable[[], Any]], Any] = operator.call,
) -> None:
    """Collect the model's distinct calls, repeat each at every row count, and then run the model itself.

    Kernels are built and tuned only while the calls are repeated, which needs no collective. With a barrier on the host
    after each task, no rank's GPU waits for another rank that is tuning; macOS would kill it after five seconds.
    Progress is reported as a share of `nbytes`. `run` does each task, on the thread whose traces are to be kept.
    """
    meter = Meter(STAGE, nbytes, progress)

    def together(task: Callable[[], Any]) -> Any:
        if ranks:
            ranks.gather(None)
        with ranks.collective() if ranks else nullcontext():
            return task()

    calls = run(partial(together, partial(collect_calls, runner, ops))) if ops.kernels == "auto" else []
    if experts:
        run(experts.drain)  # no slot may change between a kernel and its reference
    tuner = Tuner(ops.choices)
    tasks: list[Callable[[], None]] = [partial(_prepare, ops, tuner, call) for call in calls]
    tasks += _model_runs(runner)
    if experts:
        tasks.append(experts.drain)  # only the thread that has queued work can wait for it
    for done, task in enumerate(tasks):
        run(partial(together, task))
        meter.advance(nbytes * (done + 1) // len(tasks) - nbytes * done // len(tasks))
    mx.clear_cache()


def collect_calls(runner: ModelRunner, ops: Ops) -> list[Call]:
    """One call of each signature that the model makes, in any context and with any sampling."""
    with ops.collecting() as calls:
        for length in reversed(_context_lengths(runner.config)):  # the first call is kept, and full windows test more
            _step(runner, length, MAX_DECODE_TOKENS)
            _prefill(runner, length)
        _draft(runner)
    return list(calls.values())


def _context_lengths(config: Config) -> list[int]:
    """A length in each range where layers take other branches: within the top-k, past it, and past the candidates.

    Each closes a group in every compressor.
    """
    period = math.lcm(MAX_DECODE_TOKENS, *(layer.ratio for layer in config.layers if layer.ratio))
    limits = [config.index_topk]
    if config.candidates:
        limits.append(config.candidates.block_size * config.candidates.topk_blocks)
    lengths = {1, *(layer.ratio * (limit + 1) for layer in config.layers if layer.indexes for limit in limits)}
    return sorted({period * math.ceil(length / period) for length in lengths})


def _prepare(ops: Ops, tuner: Tuner, call: Call) -> None:
    """Tune a call's kernel and check it at each row count. The most rows come first, as a job is timed on those."""
    op = call.op
    for rows in reversed(call.row_counts):
        args = call.heavy_tailed(rows)
        if op.name not in ops.dropped:
            tuner.tune(op, args)
        mx.eval(ops.all[op](*args))
    must_be_invariant = ops.exact or op.prefill_rows or op.both_phases
    if must_be_invariant and op.row_args and op.name not in ops.dropped:
        _check_row_counts(ops, call)


def _check_row_counts(ops: Ops, call: Call) -> None:
    """Drop a kernel unless a row has the same bits at every row count, each of which is compiled separately."""
    op = call.op
    *fewer, most = call.row_counts
    run = partial(op.launch, Launcher(ops.choices))
    args = call.heavy_tailed(most)
    if op.is_matmul:
        args = order_sensitive_inputs(op, args, most)
    with suppress(Declined):
        invariant = independent(op, run, args, run(*args), fewer)
        ops.judge(op, None if invariant else "a row's result depends on the number of rows", args)


def _model_runs(runner: ModelRunner) -> Iterator[Callable[[], None]]:
    """These trace the compiled functions, and make MLX build its own fused and indexing kernels."""
    lengths = _context_lengths(runner.config)
    shortest = lengths[0]
    longest = lengths[-1]
    for rows in range(1, MAX_DECODE_TOKENS + 1):
        yield partial(_step, runner, longest, rows)
    for sequences in range(2, MAX_DECODE_TOKENS + 1):  # only a batch closes a group with each of its rows
        yield partial(_step, runner, shortest, 1, sequences)
    yield partial(_draft, runner)
    yield partial(_prefill, runner, longest)


def _step(runner: ModelRunner, end: int, rows: int, sequences: int = 1) -> None:
    segments = [Segment(_blank_cache(runner, end - rows), [_TOKEN] * rows) for _ in range(sequences)]
    logits = runner.step(segments)
    tokens = _sampler(runner).choose(logits)
    mx.eval(tokens, [segment.cache.arrays for segment in segments])


def _draft(runner: ModelRunner) -> None:
    if runner.drafter is not None:
        cache = _blank_cache(runner, 1)
        cache.tokens.append(_TOKEN)
        for noise in None, _sampler(runner).noise(runner.drafter.spec.block_size):
            mx.eval(runner.draft(cache, noise))


def _prefill(runner: ModelRunner, end: int) -> None:
    sequence = Sequence(_blank_cache(runner, end - MAX_DECODE_TOKENS))
    sequence.tokens.extend([_TOKEN] * MAX_DECODE_TOKENS)
    for _ in run_forward(runner, sequence, Forward(end)):
        pass


def _sampler(runner: ModelRunner) -> Sampler:
    return Sampler(_EVERY_FILTER, runner.config.vocab_size, [_TOKEN])


def _blank_cache(runner: ModelRunner, length: int) -> Cache:
    """A cache of zeros that claims to hold `length` tokens."""
    cache = runner.new_cache(length + 3 * MAX_DECODE_TOKENS)
    cache.tokens += [_TOKEN] * length
    cache.reserve(cache.context)
    cache.set_length(length)
    return cache

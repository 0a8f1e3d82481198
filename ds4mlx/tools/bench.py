"""The measurements of `ds4mlx bench`: prefill and decoding by context length, short turns, batches and streaming."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path

import mlx.core as mx

from ds4mlx.checkpoint.releases import V41_FIELDS
from ds4mlx.config import MAX_DECODE_TOKENS, Config
from ds4mlx.engine.engine import Engine
from ds4mlx.engine.memory.chips import CHIPS
from ds4mlx.engine.memory.roofline import Ceiling
from ds4mlx.errors import InputError
from ds4mlx.offload.loader import ExpertLoader
from ds4mlx.outputs import Reply, Stats
from ds4mlx.streams import as_completed

FEW_LAYERS = Config.from_dict(
    V41_FIELDS
    | {"num_hidden_layers": 4, "compress_ratios": [0, 2, 1, 1, 0], "n_routed_experts": 24}
    | {"kv_source_layer_ids": [1, 2], "index_source_layer_ids": [1, 2, 3], "candidate_source_layer_id": 2}
    | {"engram_layer_ids": [1], "engram_num_embeddings": [384006168]}
    | {"dspark_target_layer_ids": [1, 2, 3], "dspark_n_routed_experts": 8}
)
"""The released widths, with one layer of each kind."""

SHORT_TURNS = 16, 64, 200
"""The new tokens of most turns in a chat or an agent's run."""

CONVERSATION_TURNS = 4
CONVERSATION_PROMPT_TOKENS = 50

_BANDWIDTH_SAMPLE = 1 << 27  # floats, far more than any processor cache holds


@dataclass(frozen=True)
class ContextResult:
    """The speeds at one context, in tokens a second. Prefill is of the tokens added since the context before."""

    context: int
    prefill: float
    decode: float
    ceiling_share: float
    hit_rate: float | None
    peak_memory: int
    drafted: float | None = None
    drafts_kept: float | None = None
    drafted_step_cost: float | None = None  # in plain steps, the drafter included


@dataclass(frozen=True)
class ShortTurnResult:
    """How long `tokens` new tokens after a cached context wait for their first token, and that as tokens a second."""

    tokens: int
    seconds: float
    prefill: float


@dataclass(frozen=True)
class ParallelResult:
    """The speed of several plain replies at once, in tokens a second: of all together, and of each."""

    sequences: int
    total: float
    each: float


@dataclass(frozen=True)
class ConversationTurn:
    """One short prompt and its reply, with streamed experts. Hits are the reply's; the rest is the whole turn's."""

    prefill_seconds: float
    decode: float  # tokens a second
    hit_rate: float | None
    bytes_read: int
    waiting_share: float


class Benchmark:
    """Times an engine on `text`, or else on this package's own source. The text is repeated as often as needed."""

    def __init__(self, engine: Engine, text: str | None = None) -> None:
        if text is None:
            text = "".join(path.read_text("utf-8") for path in sorted(Path(str(files("ds4mlx"))).rglob("*.py")))
        self.bytes_per_token = Ceiling.of(engine.plan).bytes_per_token
        self.bandwidth, self.bandwidth_is = _memory_bandwidth(engine.plan.budget.chip)
        self.expert_loader: ExpertLoader | None = engine.apply(
            lambda executor: executor.expert_caches.loader if executor.expert_caches else None
        )
        self._plan = engine.plan
        self._ids = [engine.tokenizer.bos_id, *engine.tokenizer.encode(text)]
        self._sessions = [engine.session(shared=False) for _ in range(engine.status.max_sequences)]

    def contexts(self, lengths: Sequence[int], tokens: int) -> Iterator[ContextResult]:
        """The speeds at each length of context, shortest first, with replies of `tokens` tokens."""
        plan = self._plan
        if tokens < 1 or min(lengths) < 2 or max(lengths) + tokens > plan.context:
            raise InputError(
                f"Contexts must be from 2 up, replies from 1 up, and together at most {plan.context:,} tokens."
            )
        if plan.budget.gpu:  # MLX builds some kernels when it first meets a size, which is not to be timed
            self._generate([self._text(0, min(*lengths, 4096))[::-1]], 1)
        for length in sorted(set(lengths)):
            yield self._context(self._text(0, length), tokens)

    def _context(self, prompt: list[int], tokens: int) -> ContextResult:
        can_draft = self._plan.drafter in ("resident", "streamed")
        mx.reset_peak_memory()
        prefill = self._generate([prompt], 1)[0].prefill_tokens_per_second
        if self._plan.budget.gpu:
            # Warm up with the whole reply, unless that would put its experts in the expert cache.
            warm_up_tokens = min(tokens, MAX_DECODE_TOKENS) if self._plan.slots else tokens
            for draft in {False, can_draft}:
                self._generate([prompt], warm_up_tokens, draft)
        (plain,) = self._generate([prompt], tokens)
        speed = plain.tokens_per_second
        share = speed * self.bytes_per_token / self.bandwidth
        result = ContextResult(len(prompt), prefill, speed, share, plain.hit_rate, mx.get_peak_memory())
        if not can_draft:
            return result
        (drafted,) = self._generate([prompt], tokens, draft=True)
        return replace(
            result,
            peak_memory=mx.get_peak_memory(),
            drafted=drafted.tokens_per_second,
            drafts_kept=drafted.accepted / max(drafted.drafted, 1),
            drafted_step_cost=drafted.decode_seconds / drafted.steps * speed,
        )

    def short_turns(self, context: int) -> Iterator[ShortTurnResult]:
        """Short turns, one after another, that follow `context` tokens, for as long as the model has room."""
        self._generate([self._text(0, context)], 1)
        runs = 2 if self._plan.budget.gpu else 1  # only the last counts, as MLX may build a kernel for a new size
        for length in SHORT_TURNS:
            if context + runs * length >= self._plan.context:
                return
            for _ in range(runs):
                context += length
                prompt = self._text(0, context)
                started = time.perf_counter()
                self._generate([prompt], 1)
                seconds = time.perf_counter() - started
            yield ShortTurnResult(length, seconds, length / seconds)

    def parallel(self, counts: Sequence[int], context: int, tokens: int) -> Iterator[ParallelResult]:
        """For each count, that many replies at once to different prompts, which are prefilled before the timing."""
        if not 1 <= min(counts) <= max(counts) <= len(self._sessions):
            raise InputError(f"--parallel takes numbers from 1 to {len(self._sessions)}, which is --max-sequences.")
        prompts = [self._text(index * context, context) for index in range(max(counts))]
        self._generate(prompts, 1)
        for count in sorted(set(counts)):
            started = time.perf_counter()
            self._generate(prompts[:count], tokens)
            each = tokens / (time.perf_counter() - started)
            yield ParallelResult(count, count * each, each)

    def conversation(self, prompt_tokens: int, tokens: int) -> Iterator[ConversationTurn]:
        """Turns that each add `prompt_tokens` of the text and a reply of `tokens`, while the context lasts.

        They come from the text's middle, as earlier measurements have left the experts of its start in the cache.
        """
        loader = self.expert_loader
        assert loader
        ids = self._ids[:1]
        for turn in range(min(CONVERSATION_TURNS, (self._plan.context - 1) // (prompt_tokens + tokens))):
            ids += self._text(len(self._ids) // 2 + turn * prompt_tokens, prompt_tokens)
            waited = loader.seconds_waited
            started = time.perf_counter()
            # Unlike a greedy request, a sampled one may go on from the decoded reply before it, as a chat does.
            reply = self._sessions[0].generate(ids, max_tokens=tokens, draft=False, ignore_eos=True)
            waiting = (loader.seconds_waited - waited) / (time.perf_counter() - started)
            stats = reply.stats
            yield ConversationTurn(
                stats.prefill_seconds, stats.tokens_per_second, stats.hit_rate, stats.bytes_read, waiting
            )
            ids += reply.token_ids

    def _text(self, start: int, length: int) -> list[int]:
        return list(islice(cycle(self._ids), start, start + length))

    def _generate(self, prompts: list[list[int]], tokens: int, draft: bool = False) -> list[Stats]:
        """Greedy replies of exactly `tokens`, all at once. Each prompt reuses what the one before it there left."""
        options = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "draft": draft}
        sessions = self._sessions[: len(prompts)]
        calls = [partial(each.stream_generate, ids, **options) for each, ids in zip(sessions, prompts, strict=True)]
        for _, outcome in as_completed(calls, len(calls)):
            if not isinstance(outcome, Reply):
                raise outcome
        return [session.stats for session in sessions]


def _memory_bandwidth(chip_name: str) -> tuple[float, str]:
    """This machine's, in bytes a second, and how it is known."""
    if chip := CHIPS.get(chip_name):
        return chip.bandwidth, "projected"
    array = mx.ones(_BANDWIDTH_SAMPLE)
    mx.eval(array)
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        mx.eval(array.sum())
        seconds.append(time.perf_counter() - started)
    return array.nbytes / min(seconds), "measured"

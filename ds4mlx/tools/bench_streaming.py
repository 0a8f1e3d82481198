"""The part of `bench` for streamed experts: the speed of the disks, and what each turn of a conversation reads."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from ds4mlx.engine.engine import Engine
from ds4mlx.offload.timing import SAMPLE_BYTES, time_reads

TURNS = 4
PROMPT_TOKENS = 50


@dataclass(frozen=True)
class Disks:
    """The speed of the model's disk and its mirrors together, in bytes a second."""

    one_miss: float
    many_misses: float
    shares: dict[str, float]  # of the bytes, by folder


@dataclass(frozen=True)
class Turn:
    """One short prompt and its reply. Hits are the reply's; bytes and waiting are the whole turn's."""

    prefill_seconds: float
    decode: float  # tokens a second
    hit_rate: float | None
    bytes_read: int
    waiting_share: float


def measure_disks(engine: Engine) -> Disks:
    """Through the engine's own loader, so with its mirrors and its use of the file cache."""
    assert engine.expert_caches
    loader = engine.expert_caches.loader
    experts = engine.expert_caches.usage.experts
    one = time_reads(experts, loader, at_once=1, nbytes=SAMPLE_BYTES // 4)
    many = time_reads(experts, loader)
    folders = [disk.mirror.folder if disk.mirror else engine.checkpoint.folder for disk in loader.disks]
    shares = {str(folder): nbytes / many.nbytes for folder, nbytes in zip(folders, many.by_disk, strict=True)}
    return Disks(one.bytes_per_second, many.bytes_per_second, shares)


def measure_conversation(engine: Engine, text: Sequence[int], prompt_tokens: int, tokens: int) -> Iterator[Turn]:
    """Each turn adds the next `prompt_tokens` of `text` and a greedy reply of up to `tokens`, while the context lasts.

    The text is taken from its middle, as the runs before this one have left the experts of its start in the cache.
    """
    assert engine.expert_caches
    loader = engine.expert_caches.loader
    source = islice(cycle(text), len(text) // 2, None)
    session = engine.session(shared=False)
    ids = [engine.tokenizer.bos_id]
    for _ in range(min(TURNS, (engine.context - 1) // (prompt_tokens + tokens))):
        ids += islice(source, prompt_tokens)
        waited = loader.seconds_waited
        started = time.perf_counter()
        reply = session.generate(ids, max_tokens=tokens, temperature=0, draft=False)
        waiting_share = (loader.seconds_waited - waited) / (time.perf_counter() - started)
        stats = reply.stats
        yield Turn(stats.prefill_seconds, stats.tokens_per_second, stats.hit_rate, stats.bytes_read, waiting_share)
        ids += reply.token_ids

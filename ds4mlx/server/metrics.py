"""`/metrics`, in Prometheus's text format. The names are vLLM's where they fit, so that its dashboards work."""

from __future__ import annotations

import json
import math
import threading
from collections import Counter
from collections.abc import Iterator

from ds4mlx.engine.engine import Engine
from ds4mlx.engine.events import Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, math.inf)  # seconds

_COUNTERS = {  # each with the field of Stats that it adds up
    "vllm:prompt_tokens_total": ("prompt_tokens", "Tokens of prompts."),
    "vllm:generation_tokens_total": ("generated_tokens", "Tokens generated."),
    "vllm:prefix_cache_queries_total": ("prompt_tokens", "Tokens looked up in the prefix cache."),
    "vllm:prefix_cache_hits_total": ("cached_tokens", "Tokens found in the prefix cache."),
    "vllm:spec_decode_num_draft_tokens_total": ("drafted", "Drafts verified."),
    "vllm:spec_decode_num_accepted_tokens_total": ("accepted", "Drafts accepted."),
    "ds4mlx:expert_cache_hits_total": ("expert_hits", "Streamed experts that a request's steps found in memory."),
    "ds4mlx:expert_cache_misses_total": ("expert_misses", "Streamed experts that a request's steps waited for."),
}
_HISTOGRAMS = {
    "vllm:time_to_first_token_seconds": "From a request's arrival to its first token.",
    "vllm:request_time_per_output_token_seconds": "The mean time of a request's tokens.",
    "vllm:e2e_request_latency_seconds": "From a request's arrival to its end.",
}


class Metrics:
    """A server's counters and histograms. Any thread may add to them, and a request's tokens count when it ends."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._totals = Counter[str]()
        self._reasons = Counter[str]()
        self._buckets = {name: Counter[float]() for name in _HISTOGRAMS}
        self._sums = dict.fromkeys(_HISTOGRAMS, 0.0)

    def first_token(self, seconds: float) -> None:
        with self._lock:
            self._observe("vllm:time_to_first_token_seconds", seconds)

    def finished(self, stats: Stats, reason: str, seconds: float) -> None:
        with self._lock:
            self._totals.update({name: getattr(stats, field) for name, (field, _) in _COUNTERS.items()})
            self._reasons[reason] += 1
            self._observe("vllm:e2e_request_latency_seconds", seconds)
            if stats.tokens_per_second:
                self._observe("vllm:request_time_per_output_token_seconds", 1 / stats.tokens_per_second)

    def text(self) -> str:
        with self._lock:
            return "".join(f"{line}\n" for line in self._lines())

    def _observe(self, name: str, seconds: float) -> None:
        self._sums[name] += seconds
        self._buckets[name].update(bound for bound in _BUCKETS if seconds <= bound)

    def _lines(self) -> Iterator[str]:
        running, waiting, usage = self._engine.occupancy
        for name, value, description in (
            ("vllm:num_requests_running", running, "Requests that the scheduler has admitted."),
            ("vllm:num_requests_waiting", waiting, "Requests that wait for a place or for memory."),
            ("vllm:kv_cache_usage_perc", usage, "The share of the KV caches' budget that is in use, from 0 to 1."),
        ):
            yield from _heading(name, "gauge", description)
            yield self._sample(name, value)
        for name, (_, description) in _COUNTERS.items():
            yield from _heading(name, "counter", description)
            yield self._sample(name, self._totals[name])
        yield from _heading("vllm:request_success_total", "counter", "Requests that have ended.")
        for reason, count in self._reasons.items():
            yield self._sample("vllm:request_success_total", count, finished_reason=reason)
        for name, description in _HISTOGRAMS.items():
            yield from _heading(name, "histogram", description)
            for bound in _BUCKETS:
                limit = str(float(bound)) if bound < math.inf else "+Inf"
                yield self._sample(f"{name}_bucket", self._buckets[name][bound], le=limit)
            yield self._sample(f"{name}_sum", self._sums[name])
            yield self._sample(f"{name}_count", self._buckets[name][math.inf])

    def _sample(self, name: str, value: float, **labels: str) -> str:
        labels = {"model_name": self._engine.name, **labels}
        pairs = ",".join(f"{key}={json.dumps(text, ensure_ascii=False)}" for key, text in labels.items())
        return f"{name}{{{pairs}}} {value}"


def _heading(name: str, kind: str, description: str) -> list[str]:
    return [f"# HELP {name} {description}", f"# TYPE {name} {kind}"]

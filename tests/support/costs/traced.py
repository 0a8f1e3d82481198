"""Our own runner with no weights and a made-up cache, for tracing at any size and any context."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from unittest import mock

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.checkpoint.synthetic import PlaceholderWeights
from ds4mlx.config import MAX_DECODE_TOKENS, Config
from ds4mlx.engine.runner import ModelRunner, Segment
from ds4mlx.kv_cache.state import Cache
from ds4mlx.layers.context import BuildContext
from ds4mlx.metal.dispatch import Ops
from ds4mlx.offload.manager import ExpertCacheManager
from ds4mlx.options import GenerationOptions
from ds4mlx.sampling import Sampler
from tests.support.costs.graphs import Graph, Node, Value, graph


def hollow_runner(config: Config) -> ModelRunner:
    """Make it, and use it, inside `as_on_metal`."""
    classes = np.arange(config.vocab_size) % config.engram.compressed_vocab_size if config.engram else None
    return ModelRunner(BuildContext(config, PlaceholderWeights(config), Ops("metal"), mx.bfloat16), classes)


def cache_at(runner: ModelRunner, length: int) -> Cache:
    """A cache that claims to hold `length` tokens. Its rows are noise, so only costs mean anything."""
    cache = runner.new_cache(runner.config.max_position_embeddings)
    cache.tokens = [3 + token % 200 for token in range(length)]
    cache.reserve(length + 2 * runner.chunk)
    noise = np.random.default_rng(0).integers(96, 120, (4096, 1024), np.uint8)
    for table in cache.tables:
        table.data = mx.array(np.resize(noise[:, : table.format.nbytes], table.data.shape))
    cache.set_length(length)
    return cache


def step_graph(runner: ModelRunner, length: int, rows: int = 1, sequences: int = 1) -> Graph:
    """A decode step of `rows` tokens for each sequence, with its sampling and all that it writes to the caches."""
    caches = [cache_at(runner, length) for _ in range(sequences)]
    samplers = [Sampler(GenerationOptions(seed=seed), runner.config.vocab_size, ()) for seed in range(sequences)]

    def step() -> object:
        logits = runner.step([Segment(cache, [5 + index] * rows) for index, cache in enumerate(caches)])
        tokens = [sampler.choose(logits[index * rows : (index + 1) * rows]) for index, sampler in enumerate(samplers)]
        return tokens, [cache.arrays for cache in caches]

    return graph(step)


@contextmanager
def made_up_routing(caches: ExpertCacheManager, missing: int = 0, guessing: bool = False) -> Iterator[None]:
    """Streamed layers read their routers' results, which a trace does not have. Every token takes the first experts.

    These are in memory in all but the first `missing` layers. With misses, or if `guessing`, the early routers run.
    """

    @lru_cache
    def first_experts(shape: tuple[int, ...]) -> NDArray[np.int32]:
        return np.broadcast_to(np.arange(shape[-1], dtype=np.int32), shape).copy()

    def to_numpy(array: mx.array) -> NDArray[np.int32]:
        mx.eval(array)
        return first_experts(array.shape)

    usage = caches.usage
    for name, keys in list(usage.layers.items())[missing:]:
        for slot in caches.of[name].fetch(keys, keys[:MAX_DECODE_TOKENS]).values():
            caches.of[name].slots.wait(slot)
    usage.hits_since_miss = -(10**6) if missing or guessing else 10**6
    with mock.patch("ds4mlx.offload.model.to_numpy", to_numpy), mock.patch("ds4mlx.offload.experts.to_numpy", to_numpy):
        yield
    for each in caches.all:
        each.slots._pins.clear()  # what a trace has pinned cannot be evaluated


def flops(traced: Graph, config: Config) -> int:
    """Of MLX's matrix products and of the kernels that do any work to speak of in prefill."""

    def of_kernel(node: Node) -> int:
        if node.name == "attend":  # scores and values, for each row of the two lists
            lists = [value for value in node.inputs if value.dtype == mx.int32]
            return 4 * node.inputs[0].size * sum(value.shape[1] for value in lists)
        if node.name == "grouped_matmul":  # each matrix comes with its scales
            _, _, x, *weights = node.inputs
            return len(weights) * node.outputs[0].size * x.shape[-1]
        return 2 * node.outputs[0].size * config.index_n_heads * config.index_head_dim

    return traced.flops + sum(map(of_kernel, traced.named("attend", "grouped_matmul", "index_scores")))


def glue_bytes(traced: Graph) -> int:
    """What is read and written by launches that are neither products, kernels of ours, norms nor writes in place."""
    sources = {node.outputs[0].name: node.inputs[0] for node in traced.named("Broadcast")}

    def nbytes(values: list[Value]) -> int:
        return sum(sources.get(value.name, value).size * value.dtype.size for value in values)

    glue = [node for node in traced.nodes if node.launches and not node.source and not node.flops]
    return sum(
        nbytes(node.outputs) + nbytes(node.outputs if node.name == "Gather" else node.inputs)
        for node in glue
        if node.name not in ("Scan", "SliceUpdate")  # a scan is `one_node`, the stand-in for a norm
    )

"""Our own runner with no weights and a made-up cache, for tracing at any size and any context."""

from __future__ import annotations

import mlx.core as mx
import numpy as np

from costs.graphs import Graph, Node, graph
from ds4mlx.cache.state import Cache
from ds4mlx.checkpoint.synthetic import PlaceholderWeights
from ds4mlx.config import Config
from ds4mlx.engine.runner import ModelRunner, Segment
from ds4mlx.layers.context import BuildContext
from ds4mlx.metal.dispatch import Ops
from ds4mlx.sampling import Sampler, SamplingParams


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
    cache.move(length)
    return cache


def step_graph(runner: ModelRunner, length: int, rows: int = 1, sequences: int = 1) -> Graph:
    """A decode step of `rows` tokens for each sequence, with its sampling and all that it writes to the caches."""
    caches = [cache_at(runner, length) for _ in range(sequences)]
    samplers = [Sampler(SamplingParams(seed=seed), runner.config.vocab_size, ()) for seed in range(sequences)]

    def step() -> object:
        logits = runner.step([Segment(cache, [5 + index] * rows) for index, cache in enumerate(caches)])
        tokens = [sampler.choose(logits[index * rows : (index + 1) * rows]) for index, sampler in enumerate(samplers)]
        return tokens, [cache.arrays for cache in caches]

    return graph(step)


def flops(traced: Graph, config: Config) -> int:
    """Of MLX's matrix products and of the two kernels that do any work to speak of in prefill."""

    def of_kernel(node: Node) -> int:
        if node.name == "attend":  # scores and values, for each row of the two lists
            lists = [value for value in node.inputs if value.dtype == mx.int32]
            return 4 * node.inputs[0].size * sum(value.shape[1] for value in lists)
        return 2 * node.outputs[0].size * config.index_n_heads * config.index_head_dim

    return traced.flops + sum(map(of_kernel, traced.named("attend", "index_scores")))

"""The indexer scores the compressed rows cheaply, and selects the top k for each token to attend to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from ds4mlx.config import LayerSpec
from ds4mlx.kv_cache.buffers import TABLE_UNIT, CompressedCache, RingBuffer, round_up
from ds4mlx.kv_cache.state import LayerCache
from ds4mlx.layers.batch import Batch, Span
from ds4mlx.layers.compressor import make_compressor
from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.linear import Linear, RMSNorm
from ds4mlx.layers.module import Module, compiled_for_decode
from ds4mlx.layers.quantizer import RopeQuantizer
from ds4mlx.metal.tiles import tiled
from ds4mlx.quant.rows import q4p


@dataclass(slots=True)
class SharedKV:
    """One sequence's compressed caches and selection, as the latest source layers left them for the layers above."""

    rows: CompressedCache | None = None
    keys: CompressedCache | None = None
    topk_indices: mx.array | None = None  # int32 [tokens, k]: compressed rows, padded with -1
    candidates: mx.array | None = None  # likewise, blocks of rows; None while every block is a candidate

    def keep_last(self, count: int) -> None:
        """Drop the selections of all but the last `count` tokens."""
        if self.topk_indices is not None:
            self.topk_indices = self.topk_indices[-count:]
        if self.candidates is not None:
            self.candidates = self.candidates[-count:]


class Indexer(Module, ABC):
    """The top-k selection over a cache of FP4 index keys. Subclasses say where the keys come from."""

    def __init__(self, ctx: BuildContext, spec: LayerSpec) -> None:
        super().__init__(ctx.ops)
        config = ctx.config
        self.spec = spec
        self.heads = config.index_n_heads
        self.topk = config.index_topk
        self.candidates = config.candidates if spec.candidates else None
        self.format = q4p(config.index_head_dim)
        self.wq_b = Linear(ctx, "wq_b")
        self.weights_proj = Linear(ctx, "weights_proj", dtype=mx.float32)
        self.quantize = RopeQuantizer(ctx, self.format, hadamard=config.generation.index_hadamard)

    def __call__(self, x: mx.array, q_latent: mx.array, batch: Batch, shared: Sequence[SharedKV]) -> None:
        """Set each sequence's `topk_indices`, and its `candidates` if this layer makes them."""
        queries = None
        for index, (span, source) in enumerate(zip(batch.spans, shared, strict=True)):
            if span.end // self.spec.ratio <= self.topk and not self._prunes_blocks(span):
                source.topk_indices = span.visible_indices(self.spec.ratio, self.topk)
                continue
            if queries is None:  # once for the whole batch, and only if some sequence has rows to choose among
                q, weights = self._project(x, q_latent, batch.cos_sin(self.spec.rope))
                queries = list(zip(batch.split(q), batch.split(weights), strict=True))
            self._select(*queries[index], span, source)

    @abstractmethod
    def write_keys(self, x: mx.array, latents: mx.array | None, batch: Batch, caches: Sequence[LayerCache]) -> None:
        """Store a key for each group that the batch completes. `latents` are the attention compressor's."""

    def new_group(self) -> list[RingBuffer]:
        """The buffers in which one sequence keeps the tokens of an incomplete group."""
        return []

    @compiled_for_decode
    def _project(self, x: mx.array, q_latent: mx.array, cos_sin: mx.array) -> tuple[mx.array, mx.array]:
        """Each head's query, quantized like the keys, and its weight."""
        return self.quantize(self.wq_b(q_latent), cos_sin), self.weights_proj(x)

    def _prunes_blocks(self, span: Span) -> bool:
        """Whether the span sees more rows than the candidate blocks hold."""
        limits = self.candidates
        return limits is not None and span.end // self.spec.ratio > limits.block_size * limits.topk_blocks

    def _select(self, q: mx.array, weights: mx.array, span: Span, source: SharedKV) -> None:
        assert source.keys
        ops = self.ops
        keys = source.keys.rows
        block_size = self.candidates.block_size if self.candidates else 1
        topk_blocks = self.candidates.topk_blocks if self.candidates else 0
        role = self.spec.candidates if self._prunes_blocks(span) else None
        blocks = source.candidates if role == "uses" else None
        scored = round_up(span.end // self.spec.ratio, TABLE_UNIT) if blocks is None else block_size * topk_blocks

        def select(q: mx.array, weights: mx.array, visible: mx.array, blocks: mx.array | None) -> tuple[mx.array, ...]:
            scores = ops.index_scores(q, weights, visible, blocks, keys, scored, block_size)
            topk_indices = ops.top_k(scores, blocks, self.topk, block_size)
            if role != "makes":
                return (topk_indices,)
            block_scores = ops.block_scores(scores, visible, block_size)
            return topk_indices, ops.top_k(block_scores, None, topk_blocks, 1)

        selected = tiled(select, 4 * scored, q, weights, span.visible_counts(self.spec.ratio), blocks)
        source.topk_indices = selected[0]
        if role == "makes":
            source.candidates = selected[1]


class ProjectingIndexer(Indexer):
    """V4.1's indexer, whose keys are a projection of the compressor's latents. Only a KV source layer makes any."""

    def __init__(self, ctx: BuildContext, spec: LayerSpec) -> None:
        super().__init__(ctx, spec)
        if spec.compresses:
            self.wk = Linear(ctx, "wk")
            norm = RMSNorm(ctx, "k_norm")
            self.quantize_keys = RopeQuantizer(ctx, self.format, norm=norm, hadamard=self.quantize.hadamard)

    def write_keys(self, x: mx.array, latents: mx.array | None, batch: Batch, caches: Sequence[LayerCache]) -> None:
        if latents is not None:
            keys = self._keys(latents, batch.group_cos_sin(self.spec.rope, self.spec.ratio))
            batch.write_groups(keys, [cache.keys for cache in caches], self.spec.ratio)

    @compiled_for_decode
    def _keys(self, latents: mx.array, cos_sin: mx.array) -> mx.array:
        return self.quantize_keys(self.wk(latents), cos_sin)


class CompressingIndexer(Indexer):
    """V4's indexer, which pools its keys from the layer's input with a compressor of its own."""

    def __init__(self, ctx: BuildContext, spec: LayerSpec) -> None:
        super().__init__(ctx, spec)
        self.compressor = make_compressor(ctx.under("compressor"), spec.ratio)
        self.quantize_keys = RopeQuantizer(ctx, self.format, hadamard=self.quantize.hadamard)

    def write_keys(self, x: mx.array, latents: mx.array | None, batch: Batch, caches: Sequence[LayerCache]) -> None:
        pooled = self.compressor(x, batch, [cache.key_group for cache in caches])
        if pooled is not None:
            keys = self.quantize_keys(pooled, batch.group_cos_sin(self.spec.rope, self.spec.ratio))
            batch.write_groups(keys, [cache.keys for cache in caches], self.spec.ratio)

    def new_group(self) -> list[RingBuffer]:
        return self.compressor.new_group()


def make_indexer(ctx: BuildContext, spec: LayerSpec) -> Indexer:
    """The indexer of the model's generation."""
    if ctx.config.generation.index_keys == "projected":
        return ProjectingIndexer(ctx, spec)
    return CompressingIndexer(ctx, spec)

"""The indexer chooses which compressed rows each position attends to."""

from __future__ import annotations

from dataclasses import dataclass

import mlx.core as mx

from ds4mlx.cache.buffers import TABLE_UNIT, CompressedCache, RingBuffer, round_up
from ds4mlx.cache.state import LayerCache
from ds4mlx.config import LayerSpec
from ds4mlx.layers.compressor import PositionalCompressor
from ds4mlx.layers.linear import BuildContext, Linear, RMSNorm
from ds4mlx.layers.module import Module, compiled_for_decode
from ds4mlx.layers.span import Span
from ds4mlx.metal.tiles import tiled
from ds4mlx.quant.rows import q4p


@dataclass(slots=True)
class SharedKV:
    """What the latest source layers have made for the layers above them. Row lists are int32, padded with -1."""

    rows: CompressedCache | None = None
    keys: CompressedCache | None = None
    selection: mx.array | None = None  # [positions, ·]: compressed rows
    candidates: mx.array | None = None  # [positions, ·]: blocks of them; None while all are candidates

    def keep(self, count: int) -> None:
        """Drop all but the last `count` positions."""
        self.selection, self.candidates = (a if a is None else a[-count:] for a in (self.selection, self.candidates))


class Indexer(Module):
    """V4.1's. Its keys derive from the compressor's latents, so only a layer that compresses makes any."""

    hadamard = False

    def __init__(self, ctx: BuildContext, spec: LayerSpec) -> None:
        super().__init__()
        self.ops = ctx.ops
        self.spec = spec
        self.config = ctx.config
        self.format = q4p(ctx.config.index_head_dim)
        self.wq_b = Linear(ctx, "wq_b")
        self.weights_proj = Linear(ctx, "weights_proj", mx.float32)
        if spec.compresses:
            self._add_keys(ctx)

    def _add_keys(self, ctx: BuildContext) -> None:
        self.wk = Linear(ctx, "wk")
        self.k_norm = RMSNorm(ctx, "k_norm")

    def new_group(self) -> list[RingBuffer]:
        return []

    def write_keys(self, x: mx.array, latents: mx.array | None, span: Span, cache: LayerCache) -> None:
        if latents is not None:
            self._store(self.wk(latents), self.k_norm.weight, span, cache)

    def __call__(self, x: mx.array, query: mx.array, span: Span, shared: SharedKV) -> None:
        """Set `shared.selection`, and the candidates if this layer makes them. `query` is attention's query latent."""
        spec = self.spec
        topk = self.config.index_topk
        limits = self.config.candidates
        rows = span.end // spec.ratio
        size, most = (limits.block_size, limits.topk_blocks) if limits and spec.candidates else (1, rows)
        pruned = rows > size * most
        if rows <= topk and not pruned:
            shared.selection = span.everything(spec.ratio, topk)
            return
        assert shared.keys
        ops = self.ops
        keys = shared.keys.rows
        blocks = shared.candidates if pruned and spec.candidates == "uses" else None
        count = round_up(rows, TABLE_UNIT) if blocks is None else size * most
        nominates = pruned and spec.candidates == "makes"

        def select(q: mx.array, weights: mx.array, visible: mx.array, blocks: mx.array | None) -> tuple[mx.array, ...]:
            scores = ops.index_scores(q, weights, visible, blocks, keys, count, size)
            selection = ops.top_k(scores, blocks, topk, size)
            if not nominates:
                return (selection,)
            return selection, ops.top_k(ops.block_scores(scores, visible, size), None, most, 1)

        q, weights = self._queries(x, query, span.cos_sin(spec.rope))
        per_key = self.config.index_n_heads + (0 if blocks is None else self.format.width)
        chosen = tiled(select, 4 * count * per_key, q, weights, span.visible(spec.ratio), blocks)
        shared.selection = chosen[0]
        if nominates:
            shared.candidates = chosen[1]

    @compiled_for_decode
    def _queries(self, x: mx.array, query: mx.array, cos_sin: mx.array) -> tuple[mx.array, mx.array]:
        """Each head's query, rounded like the keys, and its weight."""
        return self.ops.pack_rows(self.wq_b(query), cos_sin, None, 0.0, self.hadamard, self.format), self.weights_proj(
            x
        )

    def _store(self, keys: mx.array, norm: mx.array | None, span: Span, cache: LayerCache) -> None:
        assert cache.keys
        cos_sin = span.group_cos_sin(self.spec.rope, self.spec.ratio)
        eps = self.config.rms_norm_eps
        cache.keys.write(self.ops.pack_rows(keys, cos_sin, norm, eps, self.hadamard, self.format), span.start)


class CompressingIndexer(Indexer):
    """V4's. It pools keys from the layer's input, and spreads keys and queries over the channels before rounding."""

    hadamard = True

    def _add_keys(self, ctx: BuildContext) -> None:
        self.compressor = PositionalCompressor(ctx.under("compressor"), self.spec.ratio)

    def new_group(self) -> list[RingBuffer]:
        return self.compressor.new_group()

    def write_keys(self, x: mx.array, latents: mx.array | None, span: Span, cache: LayerCache) -> None:
        if (keys := self.compressor(x, span, cache.key_group)) is not None:
            self._store(keys, None, span, cache)

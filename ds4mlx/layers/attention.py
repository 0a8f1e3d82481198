"""Attention over a sliding window and, in most layers, the top-k rows of a compressed KV cache."""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx

from ds4mlx.config import LayerSpec
from ds4mlx.kv_cache.buffers import CompressedCache, RingBuffer, round_up
from ds4mlx.kv_cache.state import LayerCache
from ds4mlx.layers.batch import Batch, concatenate
from ds4mlx.layers.compressor import make_compressor
from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.indexer import SharedKV, make_indexer
from ds4mlx.layers.linear import Linear, RMSNorm
from ds4mlx.layers.module import Module, compiled_for_decode
from ds4mlx.layers.quantizer import RopeQuantizer
from ds4mlx.metal.ops.attention import SELECTION_UNIT
from ds4mlx.quant.rows import RowFormat, Rows, attention_formats


class SparseAttention(Module):
    """The attention op for one sequence: one softmax over its window, its selected rows and a sink.

    It has no weights, so layers of one compression ratio share an instance. It is the only compiled function that is
    given the compressed cache, whose size varies: a new size is traced once for these launches, and for no layer.
    """

    def __init__(self, ctx: BuildContext, compressed_format: RowFormat) -> None:
        super().__init__(ctx.ops)
        self.window_format = attention_formats(ctx.config).window
        self.compressed_format = compressed_format
        self.query_eps = ctx.config.rms_norm_eps if ctx.config.generation.query_norm else None

    @compiled_for_decode
    def __call__(
        self,
        q: mx.array,
        cos_sin: mx.array,
        sink: mx.array,
        window: mx.array,
        window_indices: mx.array,
        compressed: mx.array | None,
        topk_indices: mx.array | None,
    ) -> mx.array:
        """q and the result are [tokens, heads * head_dim]. RoPE is applied to q, and undone on the result."""
        window_rows = Rows(window, self.window_format)
        compressed_rows = None if compressed is None else Rows(compressed, self.compressed_format)
        return self.ops.attend(
            q, cos_sin, window_indices, topk_indices, window_rows, compressed_rows, sink, self.query_eps
        )


class Attention(Module):
    """Multi-query attention with a low-rank query and output. One quantized row is every head's key and value.

    Projections run once over all of a batch's tokens. Cache writes, the top-k and the softmax run for each sequence.
    """

    def __init__(self, ctx: BuildContext, spec: LayerSpec, attend: SparseAttention) -> None:
        super().__init__(ctx.ops)
        formats = attention_formats(ctx.config)
        self.spec = spec
        self.window = ctx.config.sliding_window
        self.wq_a = Linear(ctx, "wq_a")
        self.q_norm = RMSNorm(ctx, "q_norm")
        self.wq_b = Linear(ctx, "wq_b")
        self.wkv = Linear(ctx, "wkv")
        self.quantize_kv = RopeQuantizer(ctx, formats.window, norm=RMSNorm(ctx, "kv_norm"))
        self.compressor = make_compressor(ctx.under("compressor"), spec.ratio) if spec.compresses else None
        self.quantize_latents = RopeQuantizer(ctx, formats.compressed)
        self.indexer = make_indexer(ctx.under("indexer"), spec) if spec.indexes else None
        self.attend = attend
        self.attn_sink = ctx.array("attn_sink")
        self.wo_a = Linear(ctx, "wo_a", groups=ctx.config.o_groups)
        self.wo_b = Linear(ctx, "wo_b", dtype=mx.float32 if ctx.tensor_parallel else ctx.dtype)

    def __call__(
        self, x: mx.array, batch: Batch, caches: Sequence[LayerCache], shared: Sequence[SharedKV], keep: int
    ) -> mx.array:
        """Write all of x [tokens, dim] to the caches, and return the output for its last `keep` tokens."""
        cos_sin = batch.cos_sin(self.spec.rope)
        q_latent, q, kv = self._project_in(x, cos_sin)

        windows = self.write_window(kv, batch, caches)
        window_indices = [span.window_indices(self.window) for span in batch.spans]
        if self.compressor is not None:
            latents = self.compressor(x, batch, [cache.row_group for cache in caches])
            self._write_compressed(x, latents, batch, caches, shared)

        if keep == 0:
            return x[:0]
        if keep < len(x):  # a prefill chunk, whose earlier tokens are needed only in the cache
            x, cos_sin, q_latent, *window_indices = (rows[-keep:] for rows in (x, cos_sin, q_latent, *window_indices))
            q = self.wq_b(q_latent)  # the longer q is lazy, so it is never computed
            batch = batch.tail(keep)
            shared[0].keep_last(keep)

        if self.indexer is not None:
            self.indexer(x, q_latent, batch, shared)
        elif self.compressor is not None:
            self._select_all(batch, shared)

        heads = []
        sequences = zip(batch.split(q), batch.split(cos_sin), windows, window_indices, shared, strict=True)
        for queries, angles, window, indices, source in sequences:
            compressed = source.rows.data if source.rows and self.spec.ratio else None
            topk_indices = source.topk_indices if self.spec.ratio else None
            heads.append(self.attend(queries, angles, self.attn_sink, window, indices, compressed, topk_indices))
        return self._project_out(concatenate(heads))

    def new_cache(self) -> LayerCache:
        """This layer's empty KV cache for one sequence."""
        cache = LayerCache(RingBuffer.empty(self.window, self.quantize_kv.format.nbytes, mx.uint8))
        if self.compressor is not None:
            cache.rows = CompressedCache(self.quantize_latents.format, self.spec.ratio)
            cache.row_group = self.compressor.new_group()
            if self.indexer is not None:
                cache.keys = CompressedCache(self.indexer.format, self.spec.ratio)
                cache.key_group = self.indexer.new_group()
        return cache

    def write_window(self, kv: mx.array, batch: Batch, caches: Sequence[LayerCache]) -> list[mx.array]:
        """Store each token's quantized row. Returns, for each sequence, the array that `window_indices` point into."""
        sequences = zip(caches, batch.split(kv), batch.spans, strict=True)
        return [cache.window.write(rows, span.start) for cache, rows, span in sequences]

    @compiled_for_decode
    def _project_in(self, x: mx.array, cos_sin: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        """Each token's normed query latent, its query heads, and its quantized KV row."""
        q_latent, kv = self.ops.linear_pair(x, self.wq_a.matrix, self.wkv.matrix, x.dtype)
        q_latent = self.q_norm(q_latent)
        return q_latent, self.wq_b(q_latent), self.quantize_kv(kv, cos_sin)

    @compiled_for_decode
    def _project_out(self, heads: mx.array) -> mx.array:
        return self.wo_b(self.wo_a(heads))

    def _write_compressed(
        self,
        x: mx.array,
        latents: mx.array | None,
        batch: Batch,
        caches: Sequence[LayerCache],
        shared: Sequence[SharedKV],
    ) -> None:
        """Store the row and the index key of each completed group, and share both caches with the layers above."""
        if latents is not None:
            rows = self.quantize_latents(latents, batch.group_cos_sin(self.spec.rope, self.spec.ratio))
            batch.write_groups(rows, [cache.rows for cache in caches], self.spec.ratio)
        if self.indexer is not None:
            self.indexer.write_keys(x, latents, batch, caches)
        for source, cache in zip(shared, caches, strict=True):
            source.rows = cache.rows
            source.keys = cache.keys

    def _select_all(self, batch: Batch, shared: Sequence[SharedKV]) -> None:
        """A layer that compresses but has no indexer attends to all of its rows."""
        ratio = self.spec.ratio
        for span, source in zip(batch.spans, shared, strict=True):
            source.topk_indices = span.visible_indices(ratio, round_up(span.end // ratio + 1, SELECTION_UNIT))

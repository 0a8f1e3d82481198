"""Attention over a sliding window and, in most layers, a selection of compressed rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from ds4mlx.cache.buffers import CompressedCache, RingBuffer, round_up
from ds4mlx.cache.state import LayerCache
from ds4mlx.config import LayerSpec
from ds4mlx.layers.compressor import Compressor
from ds4mlx.layers.indexer import Indexer, SharedKV
from ds4mlx.layers.linear import BuildContext, Linear, RMSNorm
from ds4mlx.layers.module import Module, compiled_for_decode
from ds4mlx.layers.span import Span
from ds4mlx.metal.ops.attention import SELECTION_UNIT
from ds4mlx.quant.rows import RowFormat, Rows


@dataclass(frozen=True)
class AttentionKind:
    """What differs between the generations."""

    window_format: RowFormat
    row_format: RowFormat
    query_eps: float | None  # of the norm on each query head, if there is one
    compressor: Callable[[BuildContext, int], Compressor]
    indexer: type[Indexer]


class Attention(Module):
    """It runs as `project`, `recall` and `attend`. Only the second touches the cache."""

    def __init__(self, ctx: BuildContext, spec: LayerSpec, kind: AttentionKind) -> None:
        super().__init__()
        self.ops = ctx.ops
        self.spec = spec
        self.kind = kind
        self.window = ctx.config.sliding_window
        self.wq_a = Linear(ctx, "wq_a")
        self.q_norm = RMSNorm(ctx, "q_norm")
        self.wq_b = Linear(ctx, "wq_b")
        self.wkv = Linear(ctx, "wkv")
        self.kv_norm = RMSNorm(ctx, "kv_norm")
        self.attn_sink = ctx.array("attn_sink")
        self.wo_a = Linear(ctx, "wo_a", groups=ctx.config.o_groups)
        self.wo_b = Linear(ctx, "wo_b")
        self.compressor = kind.compressor(ctx.under("compressor"), spec.ratio) if spec.compresses else None
        self.indexer = kind.indexer(ctx.under("indexer"), spec) if spec.indexes else None

    def new_cache(self) -> LayerCache:
        cache = LayerCache(RingBuffer.empty(self.window, self.kind.window_format.nbytes, mx.uint8))
        if self.compressor is not None:
            cache.rows = CompressedCache(self.kind.row_format, self.spec.ratio)
            cache.row_group = self.compressor.new_group()
            if self.indexer is not None:
                cache.keys = CompressedCache(self.indexer.format, self.spec.ratio)
                cache.key_group = self.indexer.new_group()
        return cache

    def project(self, x: mx.array, cos_sin: mx.array) -> tuple[mx.array, mx.array]:
        """For x [rows, dim], each position's normed query latent, and its row of the window."""
        query, kv = self.ops.linear_pair(x, self.wq_a.matrix, self.wkv.matrix, x.dtype)
        return self.q_norm(query), self._pack(kv, cos_sin)

    def recall(
        self, x: mx.array, query: mx.array, rows: mx.array, span: Span, cache: LayerCache, shared: SharedKV, keep: int
    ) -> tuple[mx.array | None, ...]:
        """Remember every position, and return the arguments of `attend` for the last `keep` of them, if any."""
        window = cache.window.write(rows, span.start)
        if self.compressor is not None:
            self._compress(self.compressor, x, span, cache, shared)
        if not keep:
            return ()

        cos_sin = span.cos_sin(self.spec.rope)
        window_indices = span.window_indices(self.window)
        if keep < len(x):
            x = x[-keep:]
            query = query[-keep:]
            cos_sin = cos_sin[-keep:]
            window_indices = window_indices[-keep:]
            span = span.tail(keep)
            shared.keep(keep)
        if not (ratio := self.spec.ratio):
            return query, cos_sin, window, window_indices
        if self.indexer is not None:
            self.indexer(x, query, span, shared)
        elif self.compressor is not None:  # rows of its own and nothing to choose among them with
            shared.selection = span.everything(ratio, round_up(span.end // ratio + 1, SELECTION_UNIT))
        assert shared.rows
        return query, cos_sin, window, window_indices, shared.rows.data, shared.selection

    def window_rows(self, kv: mx.array, span: Span) -> mx.array:
        """One packed row for each position: the key and the value of every head."""
        return self._pack(kv, span.cos_sin(self.spec.rope))

    @compiled_for_decode
    def attend(
        self,
        query: mx.array,
        cos_sin: mx.array,
        window: mx.array,
        window_indices: mx.array,
        table: mx.array | None = None,
        topk_indices: mx.array | None = None,
    ) -> mx.array:
        """From the normed query latent, over the window and the selected rows of the compressed cache."""
        ring = Rows(window, self.kind.window_format)
        rows = None if table is None else Rows(table, self.table_format)
        heads = self.ops.attend(
            self.wq_b(query), cos_sin, window_indices, topk_indices, ring, rows, self.attn_sink, self.kind.query_eps
        )
        return self.wo_b(self.wo_a(heads))

    @property
    def table_format(self) -> RowFormat:
        return self.kind.row_format

    def _pack(self, kv: mx.array, cos_sin: mx.array) -> mx.array:
        return self.ops.pack_rows(kv, cos_sin, self.kv_norm.weight, self.kv_norm.eps, False, self.kind.window_format)

    def _compress(self, compressor: Compressor, x: mx.array, span: Span, cache: LayerCache, shared: SharedKV) -> None:
        assert cache.rows
        if (latents := compressor(x, span, cache.row_group)) is not None:
            cos_sin = span.group_cos_sin(self.spec.rope, self.spec.ratio)
            cache.rows.write(self.ops.pack_rows(latents, cos_sin, None, 0.0, False, cache.rows.format), span.start)
        if self.indexer is not None:
            self.indexer.write_keys(x, latents, span, cache)
        shared.rows = cache.rows
        shared.keys = cache.keys

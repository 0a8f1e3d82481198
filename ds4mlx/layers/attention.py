"""Attention over a sliding window and, in most layers, a selection of compressed rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from ds4mlx.cache.buffers import Ring, Table, round_up
from ds4mlx.cache.state import LayerCache
from ds4mlx.config import LayerSpec
from ds4mlx.layers.compressor import Compressor
from ds4mlx.layers.indexer import Indexer, Shared
from ds4mlx.layers.linear import Linear, Parts, RMSNorm
from ds4mlx.layers.module import Module, replayed
from ds4mlx.layers.span import Span
from ds4mlx.metal.attention import SELECTION_UNIT
from ds4mlx.quant.rows import RowFormat, Rows


@dataclass(frozen=True)
class AttentionKind:
    """What differs between the generations."""

    window_format: RowFormat
    row_format: RowFormat
    query_eps: float | None  # of the norm on each query head, if there is one
    compressor: Callable[[Parts, int], Compressor]
    indexer: type[Indexer]


class Attention(Module):
    """It runs as `project`, `recall` and `attend`. Only the second touches the cache."""

    def __init__(self, parts: Parts, spec: LayerSpec, kind: AttentionKind) -> None:
        super().__init__()
        self.ops, self.spec, self.kind, self.window = parts.ops, spec, kind, parts.config.sliding_window
        self.wq_a = Linear(parts, "wq_a")
        self.q_norm = RMSNorm(parts, "q_norm")
        self.wq_b = Linear(parts, "wq_b")
        self.wkv = Linear(parts, "wkv")
        self.kv_norm = RMSNorm(parts, "kv_norm")
        self.attn_sink = parts.array("attn_sink")
        self.wo_a = Linear(parts, "wo_a", groups=parts.config.o_groups)
        self.wo_b = Linear(parts, "wo_b")
        self.compressor = kind.compressor(parts.under("compressor"), spec.ratio) if spec.compresses else None
        self.indexer = kind.indexer(parts.under("indexer"), spec) if spec.indexes else None

    def new_cache(self) -> LayerCache:
        cache = LayerCache(Ring.empty(self.window, self.kind.window_format.nbytes, mx.uint8))
        if self.compressor is not None:
            cache.rows, cache.row_group = Table(self.kind.row_format, self.spec.ratio), self.compressor.new_group()
            if self.indexer is not None:
                cache.keys, cache.key_group = Table(self.indexer.format, self.spec.ratio), self.indexer.new_group()
        return cache

    def project(self, x: mx.array, turn: mx.array) -> tuple[mx.array, mx.array]:
        """For x [rows, dim], each position's normed query latent, and its row of the window."""
        query, kv = self.ops.linear_pair(x, self.wq_a.matrix, self.wkv.matrix, x.dtype)
        return self.q_norm(query), self._pack(kv, turn)

    def recall(
        self, x: mx.array, query: mx.array, rows: mx.array, span: Span, cache: LayerCache, shared: Shared, keep: int
    ) -> tuple[mx.array | None, ...]:
        """Remember every position, and return the arguments of `attend` for the last `keep` of them, if any."""
        window = cache.window.write(rows, span.start)
        if self.compressor is not None:
            self._compress(self.compressor, x, span, cache, shared)
        if not keep:
            return ()

        turn, recent = span.turn(self.spec.rope), span.recent(self.window)
        if keep < len(x):
            x, query, turn, recent, span = x[-keep:], query[-keep:], turn[-keep:], recent[-keep:], span.tail(keep)
            shared.keep(keep)
        if not (ratio := self.spec.ratio):
            return query, turn, window, recent
        if self.indexer is not None:
            self.indexer(x, query, span, shared)
        elif self.compressor is not None:  # rows of its own and nothing to choose among them with
            shared.selection = span.everything(ratio, round_up(span.end // ratio + 1, SELECTION_UNIT))
        assert shared.rows
        return query, turn, window, recent, shared.rows.data, shared.selection

    def window_rows(self, kv: mx.array, span: Span) -> mx.array:
        """One packed row for each position: the key and the value of every head."""
        return self._pack(kv, span.turn(self.spec.rope))

    @replayed
    def attend(
        self,
        query: mx.array,
        turn: mx.array,
        window: mx.array,
        recent: mx.array,
        table: mx.array | None = None,
        selected: mx.array | None = None,
    ) -> mx.array:
        """From the normed query latent, over the `recent` rows of the window and the `selected` of the table."""
        ring, rows = Rows(window, self.kind.window_format), None if table is None else Rows(table, self.table_format)
        heads = self.ops.attend(
            self.wq_b(query), turn, recent, selected, ring, rows, self.attn_sink, self.kind.query_eps
        )
        return self.wo_b(self.wo_a(heads))

    @property
    def table_format(self) -> RowFormat:
        return self.kind.row_format

    def _pack(self, kv: mx.array, turn: mx.array) -> mx.array:
        return self.ops.pack_rows(kv, turn, self.kv_norm.weight, self.kv_norm.eps, False, self.kind.window_format)

    def _compress(self, compressor: Compressor, x: mx.array, span: Span, cache: LayerCache, shared: Shared) -> None:
        assert cache.rows
        if (latents := compressor(x, span, cache.row_group)) is not None:
            turn = span.group_turn(self.spec.rope, self.spec.ratio)
            cache.rows.write(self.ops.pack_rows(latents, turn, None, 0.0, False, cache.rows.format), span.start)
        if self.indexer is not None:
            self.indexer.write_keys(x, latents, span, cache)
        shared.rows, shared.keys = cache.rows, cache.keys

"""DSpark's drafter: a few window-only layers that guess a whole block of tokens in one pass."""

from __future__ import annotations

from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ds4mlx.cache.state import LayerCache
from ds4mlx.config import DraftSpec
from ds4mlx.layers.attention import Attention
from ds4mlx.layers.indexer import SharedKV
from ds4mlx.layers.linear import BuildContext, Linear, RMSNorm
from ds4mlx.layers.span import Span
from ds4mlx.metal.ops.markov import MarkovHead
from ds4mlx.models.block import Block, ForwardState
from ds4mlx.models.model import Model, architecture
from ds4mlx.quant.matrix import DENSE, Matrix
from ds4mlx.quant.rows import RowFormat


class Draft(NamedTuple):
    tokens: mx.array  # int32 [block]
    logits: mx.array  # float32 [block, vocab]
    confidence: mx.array  # float32 [block]: the logit of the chance that a draft is kept if all before it are


class DraftAttention(Attention):
    """Its window holds the backbone's view of the context. Each slot of the block sees that and the whole block."""

    def recall(
        self, x: mx.array, query: mx.array, rows: mx.array, span: Span, cache: LayerCache, shared: SharedKV, keep: int
    ) -> tuple[mx.array | None, ...]:
        everything = mx.array([list(range(keep))] * keep)
        return query, span.cos_sin(self.spec.rope), cache.window.data, span.preceding(self.window), rows, everything

    @property
    def table_format(self) -> RowFormat:
        return self.kind.window_format


class Drafter(nn.Module):
    def __init__(self, ctx: BuildContext, spec: DraftSpec) -> None:
        super().__init__()
        self.ops = ctx.ops
        self.spec = spec
        arch = architecture(ctx.config)
        first = ctx.under(spec.stages[0].name)
        last = ctx.under(spec.stages[-1].name)
        self.main_proj = Linear(first, "main_proj")
        self.main_norm = RMSNorm(first, "main_norm")
        self.stages = [Block(ctx.under(stage.name), stage, arch, DraftAttention) for stage in spec.stages]
        self.collapse = arch.collapse(last)
        self.norm = RMSNorm(last, "norm")
        names = [*(f"markov_head.{table}" for table in arch.markov_tables), "confidence_head.proj"]
        self.markov = MarkovHead(*(_dense(last.weights.matrix(name)) for name in names))
        mx.eval(self.markov)

    def observe(self, taps: list[mx.array], end: int, caches: list[LayerCache]) -> None:
        """Add the positions just before `end` to the context, from the backbone's taps, each [rows, dim]."""
        context = self.main_norm(self.main_proj(mx.concatenate(taps, axis=1)))
        span = Span([self.spec.noise_token_id] * len(context), end - len(context))  # only its positions matter
        for stage, cache in zip(self.stages, caches, strict=True):
            cache.window.write(stage.attn.window_rows(stage.attn.wkv(context), span), span.start)

    def __call__(
        self, model: Model, token: int, position: int, caches: list[LayerCache], noise: mx.array | None = None
    ) -> Draft:
        """Guess what follows `token`, which is at `position` and which the backbone has not run. No state changes."""
        size = self.spec.block_size
        state: ForwardState = model.begin((), [token] + [self.spec.noise_token_id] * (size - 1), position)
        for stage, cache in zip(self.stages, caches, strict=True):
            stage(state, cache, size)
        hidden = self.collapse(state.streams)
        logits = model.head(self.norm(hidden))
        return Draft(*self.ops.markov_chain(logits, hidden, noise, mx.array([token]), self.markov))


def _dense(matrix: Matrix) -> mx.array:
    return matrix.arrays[0] if matrix.format == DENSE else matrix.dequantize(mx.bfloat16)

"""DSpark's drafter: a few sliding-window layers that draft a whole block of tokens in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.config import DraftSpec
from ds4mlx.kv_cache.state import LayerCache
from ds4mlx.layers.attention import Attention, SparseAttention
from ds4mlx.layers.batch import Batch, Span
from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.hyper import make_collapse
from ds4mlx.layers.indexer import SharedKV
from ds4mlx.layers.linear import Linear, RMSNorm
from ds4mlx.layers.module import Module, compiled_for_decode
from ds4mlx.metal.ops.markov import MarkovHead
from ds4mlx.models.block import Block
from ds4mlx.models.model import Model
from ds4mlx.quant.matrix import DENSE, Form, Format, Matrix
from ds4mlx.quant.rows import attention_formats

_HEAD_FORMAT = Format("affine", 4, 64)
_LARGE_HEAD = 1 << 27  # weights; a smaller head takes too little of a draft's time to be worth a copy


class Draft(NamedTuple):
    """One block of draft tokens."""

    tokens: mx.array  # int32 [block]
    logits: mx.array  # float32 [block, vocab]
    confidence: mx.array  # float32 [block]: the logit of the chance that a draft is accepted if all before it are


class DraftAttention(Attention):
    """The drafter's attention. Each token of the block sees the context's window and the whole block, with no mask."""

    def __call__(
        self, x: mx.array, batch: Batch, caches: Sequence[LayerCache], shared: Sequence[SharedKV], keep: int
    ) -> mx.array:
        (span,) = batch.spans
        cos_sin = batch.cos_sin(self.spec.rope)
        _, q, block_kv = self._project_in(x, cos_sin)
        window = caches[0].window.data
        window_indices = span.preceding_indices(self.window)
        block_indices = mx.array([list(range(len(x)))] * len(x))
        heads = self.attend(q, cos_sin, self.attn_sink, window, window_indices, block_kv, block_indices)
        return self._project_out(heads)


class Drafter(Module):
    """The draft model. It uses the backbone's embedding and `head`, and makes its KV cache from the backbone's taps."""

    def __init__(self, ctx: BuildContext, spec: DraftSpec, head: Matrix) -> None:
        super().__init__(ctx.ops)
        self.spec = spec
        copy = head_copy(head.form)
        self.head = ctx.weights.quantized(head, copy) if copy else head
        first = ctx.under(spec.stages[0].name)
        last = ctx.under(spec.stages[-1].name)
        self.main_proj = Linear(first, "main_proj")
        self.main_norm = RMSNorm(first, "main_norm")
        attend = SparseAttention(ctx, attention_formats(ctx.config).window)  # the block's rows are window rows
        self.stages = [Block(ctx.under(stage.name), stage, attend, DraftAttention) for stage in spec.stages]
        self.collapse = make_collapse(last)
        self.norm = RMSNorm(last, "norm")
        names = [*(f"markov_head.{table}" for table in ctx.config.generation.markov_tables), "confidence_head.proj"]
        self.markov = MarkovHead(*(_dense(last.weights.matrix(name)) for name in names))
        mx.eval(self.markov)

    def __call__(
        self, model: Model, token: int, position: int, caches: Sequence[LayerCache], noise: mx.array | None = None
    ) -> Draft:
        """Draft what follows `token`, which is at `position` and which the backbone has not run. No cache changes."""
        size = self.spec.block_size
        block = Span([token] + [self.spec.noise_token_id] * (size - 1), position)
        state = model.begin(Batch([block]))
        for stage, cache in zip(self.stages, caches, strict=True):
            stage(state, [cache], keep=size)
        hidden = self.collapse(state.streams)
        logits = self.ops.linear(self.norm(hidden), self.head, mx.float32)
        return Draft(*self.ops.markov_chain(logits, hidden, noise, mx.array([token]), self.markov))

    def observe(self, taps: list[mx.array], batch: Batch, caches: Sequence[Sequence[LayerCache]]) -> None:
        """Add a batch to the context, from the backbone's taps, each [tokens, dim]. `caches` is [sequence][stage]."""
        rows = self._context_kv(mx.concatenate(taps, axis=1), batch.cos_sin(self.spec.stages[0].rope))
        for index, stage in enumerate(self.stages):
            stage.attn.write_window(rows[index], batch, [stages[index] for stages in caches])

    @compiled_for_decode
    def _context_kv(self, taps: mx.array, cos_sin: mx.array) -> list[mx.array]:
        """Each stage's quantized KV rows. The stages have one RoPE."""
        context = self.main_norm(self.main_proj(taps))
        return [stage.attn.quantize_kv(stage.attn.wkv(context), cos_sin) for stage in self.stages]


def head_copy(head: Form) -> Form | None:
    """The form of the drafter's own copy of the head, if it has one.

    The head is most of the bytes that a draft reads. A coarser one can change which drafts are made, but never a token.
    """
    if head.format != DENSE or head.rows * head.columns < _LARGE_HEAD or head.columns % _HEAD_FORMAT.group:
        return None
    return head._replace(format=_HEAD_FORMAT)


def _dense(matrix: Matrix) -> mx.array:
    return matrix.arrays[0] if matrix.format == DENSE else matrix.dequantize(mx.bfloat16)

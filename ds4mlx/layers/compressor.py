"""KV compression: each group of `ratio` tokens becomes one latent, as soon as the group is complete."""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx

from ds4mlx.kv_cache.buffers import RingBuffer
from ds4mlx.layers.batch import Batch, concatenate
from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.linear import Linear, RMSNorm
from ds4mlx.layers.module import Module, compiled_for_decode


class Compressor(Module):
    """The compressor for groups of one token, whose latent is a normed projection."""

    def __init__(self, ctx: BuildContext, ratio: int) -> None:
        super().__init__(ctx.ops)
        self.ratio = ratio
        self.wkv = Linear(ctx, "wkv")
        self.norm = RMSNorm(ctx, "norm")

    def __call__(self, x: mx.array, batch: Batch, groups: Sequence[list[RingBuffer]]) -> mx.array | None:
        """The latents [groups, width] of the groups that the batch completes, if it completes any.

        `groups` holds each sequence's `new_group()`.
        """
        return self.norm(self.wkv(x))

    def new_group(self) -> list[RingBuffer]:
        """The buffers in which one sequence keeps the tokens of an incomplete group."""
        return []


class PoolingCompressor(Compressor):
    """A compressor that averages each channel over the group, weighted by the softmax of a gate.

    If it is `positional`, the gate has a learned bias for each position in the group.
    """

    def __init__(self, ctx: BuildContext, ratio: int, *, positional: bool) -> None:
        super().__init__(ctx, ratio)
        self.wgate = Linear(ctx, "wgate")
        self.ape = ctx.array("ape") if positional else None
        self.projected = self.wkv.matrix.shape[0]
        self.size = ratio * self.projected // len(self.norm.weight)  # with twice the channels, it spans two groups

    def __call__(self, x: mx.array, batch: Batch, groups: Sequence[list[RingBuffer]]) -> mx.array | None:
        all_values, all_gates = self._project(x)
        latents = []
        sequences = zip(batch.spans, batch.split(all_values), batch.split(all_gates), groups, strict=True)
        for span, values, gates, (value_buffer, gate_buffer) in sequences:
            values = value_buffer.write(values, span.start)
            gates = gate_buffer.write(gates, span.start)
            if span.completed_groups(self.ratio):
                members = span.group_indices(self.ratio, self.size)
                latents.append(self.ops.pool(members, values, gates, self.ape, self.norm.weight, self.norm.eps))
        return concatenate(latents) if latents else None

    def new_group(self) -> list[RingBuffer]:
        return [RingBuffer.empty(self.size, self.projected, mx.float32) for _ in ("values", "gates")]

    @compiled_for_decode
    def _project(self, x: mx.array) -> tuple[mx.array, mx.array]:
        return self.ops.linear_pair(x, self.wkv.matrix, self.wgate.matrix, mx.float32)


def make_compressor(ctx: BuildContext, ratio: int) -> Compressor:
    """The compressor that the model's generation uses at this ratio."""
    positional = ctx.config.generation.compressor == "positional"
    if ratio == 1 and not positional:
        return Compressor(ctx, ratio)
    return PoolingCompressor(ctx, ratio, positional=positional)

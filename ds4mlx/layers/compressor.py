"""Compressors turn each group of `ratio` positions into one latent, as soon as the group is complete."""

from __future__ import annotations

import mlx.core as mx

from ds4mlx.cache.buffers import RingBuffer
from ds4mlx.layers.linear import BuildContext, Linear, RMSNorm
from ds4mlx.layers.module import Module
from ds4mlx.layers.span import Span


class Compressor(Module):
    """Groups of one position: the latent is a normed projection."""

    def __init__(self, ctx: BuildContext, ratio: int) -> None:
        super().__init__()
        self.ops = ctx.ops
        self.ratio = ratio
        self.wkv = Linear(ctx, "wkv")
        self.norm = RMSNorm(ctx, "norm")

    def new_group(self) -> list[RingBuffer]:
        """What it must remember of a group that is still open."""
        return []

    def __call__(self, x: mx.array, span: Span, group: list[RingBuffer]) -> mx.array | None:
        """The latents [groups, width] of the groups that the span closes, if it closes any."""
        return self.norm(self.wkv(x))


class PoolingCompressor(Compressor):
    """Each channel of the latent is a mean over the group, weighted by the softmax of a gate."""

    def __init__(self, ctx: BuildContext, ratio: int) -> None:
        super().__init__(ctx, ratio)
        self.wgate = Linear(ctx, "wgate")
        self.ape: mx.array | None = None
        self.projected = self.wkv.matrix.shape[0]
        self.size = ratio * self.projected // len(self.norm.weight)  # twice the channels: it overlaps the last group

    def new_group(self) -> list[RingBuffer]:
        return [RingBuffer.empty(self.size, self.projected, mx.float32) for _ in ("values", "gates")]

    def __call__(self, x: mx.array, span: Span, group: list[RingBuffer]) -> mx.array | None:
        values, gates = self.ops.linear_pair(x, self.wkv.matrix, self.wgate.matrix, mx.float32)
        values = group[0].write(values, span.start)
        gates = group[1].write(gates, span.start)
        if not span.closed(self.ratio):
            return None
        members = span.members(self.ratio, self.size)
        norm = self.norm
        return self.ops.pool(members, values, gates, self.ape, norm.weight, norm.eps)


class PositionalCompressor(PoolingCompressor):
    """V4's: the gate has a learned term for each place in the group."""

    def __init__(self, ctx: BuildContext, ratio: int) -> None:
        super().__init__(ctx, ratio)
        self.ape = ctx.array("ape")

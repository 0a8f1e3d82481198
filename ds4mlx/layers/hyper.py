"""Hyper-connections: the residual is n streams, which each sublayer reads and writes with weights that it computes."""

from __future__ import annotations

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.module import Module, compiled_for_decode
from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.ops.hyper import Mixer
from ds4mlx.quant.matrix import DENSE, Matrix


class Streams(NamedTuple):
    """The residual streams, and a sublayer's output `y` that is still to be added to them.

    The addition is deferred because the next sublayer's input must load every stream anyway, and fuses it.
    """

    values: mx.array  # [tokens, n, dim]
    pre: mx.array  # float32 [tokens, n]: each stream's weight in a sublayer's input
    y: mx.array | None = None  # [tokens, dim]
    post: mx.array | None = None  # float32 [tokens, n]: the weight of y in each stream
    comb: mx.array | None = None  # float32 [tokens, n, n]: how the streams mix with each other, [from, to]

    @classmethod
    def start(cls, embedded: mx.array, n: int) -> Streams:
        """Every stream is the embedding, and the first is the one to be read."""
        return cls(mx.repeat(embedded[:, None], n, axis=1), mx.array([[1.0] + [0.0] * (n - 1)] * len(embedded)))

    def add(self, y: mx.array) -> Streams:
        """The residual connection, deferred."""
        return Streams(self.values, self.pre, y, self.post, self.comb)

    def materialize(self, ops: Ops) -> mx.array:
        """The values with `y` added."""
        if self.y is None or self.post is None or self.comb is None:
            return self.values
        return ops.hc_write(self.values, self.y, self.post, self.comb)

    def tail(self, count: int) -> Streams:
        """The streams of the last `count` tokens."""
        return Streams._make(array if array is None else array[len(array) - count :] for array in self)


class HyperConnection(Module):
    """The way from the streams into a sublayer. It computes `pre`, `post` and `comb`, and norms the input.

    V4.1 mixes the input with the `pre` of the sublayer before, and V4 with the one that it has just computed.
    """

    def __init__(self, ctx: BuildContext, sublayer: str) -> None:
        super().__init__(ctx.ops)
        config = ctx.config
        self.reads_previous = config.generation.stream_read == "previous"
        self.mixer = Mixer(
            fn=ctx.array(f"hc_{sublayer}_fn"),
            scale=ctx.array(f"hc_{sublayer}_scale"),
            base=ctx.array(f"hc_{sublayer}_base"),
            norm=ctx.array(f"{sublayer}_norm.weight", ctx.dtype),
            norm_eps=config.rms_norm_eps,
            eps=config.hc_eps,
            iterations=config.hc_sinkhorn_iters,
        )

    def __call__(self, streams: Streams) -> tuple[mx.array, Streams]:
        """The sublayer's normed input [tokens, dim], and the streams to `add` its output to."""
        values, pre, y, post, comb = streams
        values, x, pre, post, comb = self._mix(values, y, post, comb, pre if self.reads_previous else None)
        return x, Streams(values, pre, None, post, comb)

    @compiled_for_decode
    def _mix(
        self, values: mx.array, y: mx.array | None, post: mx.array | None, comb: mx.array | None, pre: mx.array | None
    ) -> tuple[mx.array, mx.array, mx.array, mx.array, mx.array]:
        return self.ops.hc_input(values, y, post, comb, pre, self.mixer)


class StreamMean(Module):
    """The mean of the streams at one depth, which the drafter reads."""

    def __call__(self, streams: Streams) -> tuple[mx.array, Streams]:
        """The mean [tokens, dim], and the same streams with nothing deferred."""
        values, mean = self._mean(*streams)
        return mean, Streams(values, streams.pre)

    @compiled_for_decode
    def _mean(
        self, values: mx.array, pre: mx.array, y: mx.array | None, post: mx.array | None, comb: mx.array | None
    ) -> tuple[mx.array, mx.array]:
        values = Streams(values, pre, y, post, comb).materialize(self.ops)
        equal_weights = mx.array(np.full(pre.shape, 1 / pre.shape[1], np.float32))
        return values, self.ops.hc_read(values, equal_weights)


class Collapse(Module):
    """V4.1's way from the streams to one hidden state: it mixes them with the last sublayer's `pre`."""

    def __call__(self, streams: Streams) -> mx.array:
        return self.ops.hc_read(streams.materialize(self.ops), streams.pre)


class LearnedCollapse(Collapse):
    """V4's way from the streams to one hidden state: it computes a `pre` for the purpose."""

    def __init__(self, ctx: BuildContext) -> None:
        super().__init__(ctx.ops)
        self.fn = ctx.array("hc_head_fn")
        self.scale = ctx.array("hc_head_scale")
        self.base = ctx.array("hc_head_base")
        self.norm_eps = ctx.config.rms_norm_eps
        self.eps = ctx.config.hc_eps

    def __call__(self, streams: Streams) -> mx.array:
        values = streams.materialize(self.ops)
        flat = mx.fast.rms_norm(values.flatten(1).astype(mx.float32), None, self.norm_eps)
        z = self.ops.linear(flat, Matrix(DENSE, self.fn), mx.float32)
        return self.ops.hc_read(values, mx.sigmoid(z * self.scale + self.base) + self.eps)


def make_collapse(ctx: BuildContext) -> Collapse:
    """The final mix of the model's generation."""
    return LearnedCollapse(ctx) if ctx.config.generation.learned_collapse else Collapse(ctx.ops)

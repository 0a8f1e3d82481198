"""Hyper-connections: the residual is n streams, which each sublayer reads and writes with weights of its own making."""

from __future__ import annotations

from typing import NamedTuple

import mlx.core as mx

from ds4mlx.layers.linear import BuildContext
from ds4mlx.layers.module import Module, compiled_for_decode
from ds4mlx.metal.dispatch import Ops
from ds4mlx.metal.ops.hyper import Mixer
from ds4mlx.quant.matrix import DENSE, Matrix


class Streams(NamedTuple):
    """The streams, and a sublayer's output that is still to be written to them.

    The write is put off because the next sublayer's input must load every stream anyway, and does it on the way.
    """

    values: mx.array  # [rows, n, dim]
    pre: mx.array  # float32 [rows, n]
    y: mx.array | None = None  # [rows, dim]
    post: mx.array | None = None
    comb: mx.array | None = None

    @classmethod
    def start(cls, embedded: mx.array, n: int) -> Streams:
        """Every stream is the embedding, and the first is the one to be read."""
        return cls(mx.repeat(embedded[:, None], n, axis=1), mx.array([[1.0] + [0.0] * (n - 1)] * len(embedded)))

    def write(self, y: mx.array) -> Streams:
        return Streams(self.values, self.pre, y, self.post, self.comb)

    def settled(self, ops: Ops) -> mx.array:
        """The values with the write done."""
        if self.y is None or self.post is None or self.comb is None:
            return self.values
        return ops.hc_write(self.values, self.y, self.post, self.comb)

    def tail(self, count: int) -> Streams:
        return Streams._make(array if array is None else array[-count:] for array in self)


class HyperConnection(Module):
    """V4.1's way into a sublayer: it reads the streams with the vector that the sublayer before it made."""

    direct = False

    def __init__(self, ctx: BuildContext, sublayer: str) -> None:
        super().__init__()
        config = ctx.config
        self.ops = ctx.ops
        fn, scale, base = (ctx.array(f"hc_{sublayer}_{name}") for name in ("fn", "scale", "base"))
        norm = ctx.array(f"{sublayer}_norm.weight", ctx.dtype)
        self.mixer = Mixer(fn, scale, base, norm, config.rms_norm_eps, config.hc_eps, config.hc_sinkhorn_iters)

    def __call__(self, streams: Streams) -> tuple[mx.array, Streams]:
        """The sublayer's normed input, and the streams ready for its `write`."""
        values, pre, y, post, comb = streams
        values, x, pre, post, comb = self._input(values, y, post, comb, None if self.direct else pre)
        return x, Streams(values, pre, None, post, comb)

    @compiled_for_decode
    def _input(
        self, values: mx.array, y: mx.array | None, post: mx.array | None, comb: mx.array | None, pre: mx.array | None
    ) -> tuple[mx.array, ...]:
        return self.ops.hc_input(values, y, post, comb, pre, self.mixer)


class DirectHyperConnection(HyperConnection):
    """V4's: it reads with the vector that it has just made."""

    direct = True


class Collapse(Module):
    """V4.1's way out of the streams: the last sublayer's `pre` vector."""

    def __init__(self, ctx: BuildContext) -> None:
        super().__init__()
        self.ops = ctx.ops

    def __call__(self, streams: Streams) -> mx.array:
        return self.ops.hc_read(streams.settled(self.ops), streams.pre)


class LearnedCollapse(Collapse):
    """V4's: a `pre` vector made for the purpose."""

    def __init__(self, ctx: BuildContext) -> None:
        super().__init__(ctx)
        self.fn, self.scale, self.base = (ctx.array(f"hc_head_{name}") for name in ("fn", "scale", "base"))
        self.norm_eps = ctx.config.rms_norm_eps
        self.eps = ctx.config.hc_eps

    def __call__(self, streams: Streams) -> mx.array:
        values = streams.settled(self.ops)
        flat = mx.fast.rms_norm(values.flatten(1).astype(mx.float32), None, self.norm_eps)
        z = self.ops.linear(flat, Matrix(DENSE, self.fn), mx.float32)
        return self.ops.hc_read(values, mx.sigmoid(z * self.scale + self.base) + self.eps)

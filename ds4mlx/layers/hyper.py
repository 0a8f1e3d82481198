"""Hyper-connections: the residual is n streams, which each sublayer reads and writes with weights of its own making."""

from __future__ import annotations

from typing import NamedTuple

import mlx.core as mx

from ds4mlx.layers.linear import Parts
from ds4mlx.layers.module import Module, replayed
from ds4mlx.metal.hyper import Mixer
from ds4mlx.metal.ops import Ops
from ds4mlx.quant.matrix import DENSE, Matrix


class Streams(NamedTuple):
    """The streams, and a sublayer's output that is still to be written to them.

    The write is put off because the next sublayer's input must load every stream anyway, and does it on the way.
    """

    values: mx.array  # [rows, n, dim]
    read: mx.array  # float32 [rows, n]
    y: mx.array | None = None  # [rows, dim]
    gain: mx.array | None = None
    carry: mx.array | None = None

    @classmethod
    def start(cls, embedded: mx.array, n: int) -> Streams:
        """Every stream is the embedding, and the first is the one to be read."""
        return cls(mx.repeat(embedded[:, None], n, axis=1), mx.array([[1.0] + [0.0] * (n - 1)] * len(embedded)))

    def write(self, y: mx.array) -> Streams:
        return Streams(self.values, self.read, y, self.gain, self.carry)

    def settled(self, ops: Ops) -> mx.array:
        """The values with the write done."""
        if self.y is None or self.gain is None or self.carry is None:
            return self.values
        return ops.hc_write(self.values, self.y, self.gain, self.carry)

    def tail(self, count: int) -> Streams:
        return Streams._make(array if array is None else array[-count:] for array in self)


class HyperConnection(Module):
    """V4.1's way into a sublayer: it reads the streams with the vector that the sublayer before it made."""

    direct = False

    def __init__(self, parts: Parts, sublayer: str) -> None:
        super().__init__()
        config, self.ops = parts.config, parts.ops
        fn, scale, base = (parts.array(f"hc_{sublayer}_{name}") for name in ("fn", "scale", "base"))
        norm = parts.array(f"{sublayer}_norm.weight", parts.dtype)
        self.mixer = Mixer(fn, scale, base, norm, config.rms_norm_eps, config.hc_eps, config.hc_sinkhorn_iters)

    def __call__(self, streams: Streams) -> tuple[mx.array, Streams]:
        """The sublayer's normed input, and the streams ready for its `write`."""
        values, read, y, gain, carry = streams
        values, x, read, gain, carry = self._input(values, y, gain, carry, None if self.direct else read)
        return x, Streams(values, read, None, gain, carry)

    @replayed
    def _input(
        self, values: mx.array, y: mx.array | None, gain: mx.array | None, carry: mx.array | None, read: mx.array | None
    ) -> tuple[mx.array, ...]:
        return self.ops.hc_input(values, y, gain, carry, read, self.mixer)


class DirectHyperConnection(HyperConnection):
    """V4's: it reads with the vector that it has just made."""

    direct = True


class Collapse(Module):
    """V4.1's way out of the streams: the last sublayer's read vector."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.ops = parts.ops

    def __call__(self, streams: Streams) -> mx.array:
        return self.ops.hc_read(streams.settled(self.ops), streams.read)


class LearnedCollapse(Collapse):
    """V4's: a read vector made for the purpose."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.fn, self.scale, self.base = (parts.array(f"hc_head_{name}") for name in ("fn", "scale", "base"))
        self.norm_eps, self.eps = parts.config.rms_norm_eps, parts.config.hc_eps

    def __call__(self, streams: Streams) -> mx.array:
        values = streams.settled(self.ops)
        flat = mx.fast.rms_norm(values.flatten(1).astype(mx.float32), None, self.norm_eps)
        z = self.ops.linear(flat, Matrix(DENSE, self.fn), mx.float32)
        return self.ops.hc_read(values, mx.sigmoid(z * self.scale + self.base) + self.eps)

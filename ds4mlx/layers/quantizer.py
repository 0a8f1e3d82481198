"""The way from a projection to a row of the KV cache."""

from __future__ import annotations

import mlx.core as mx

from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.linear import RMSNorm
from ds4mlx.layers.module import Module, compiled_for_decode
from ds4mlx.quant.rows import RowFormat


class RopeQuantizer(Module):
    """An optional RMS norm, RoPE, an optional Hadamard transform, and quantization to `format`, as one fused op."""

    def __init__(
        self, ctx: BuildContext, format: RowFormat, *, norm: RMSNorm | None = None, hadamard: bool = False
    ) -> None:
        super().__init__(ctx.ops)
        self.format = format
        self.norm = norm
        self.eps = ctx.config.rms_norm_eps
        self.hadamard = hadamard

    @compiled_for_decode
    def __call__(self, x: mx.array, cos_sin: mx.array) -> mx.array:
        """x [rows, heads * width] to uint8 [rows, heads * format.nbytes]."""
        weight = None if self.norm is None else self.norm.weight
        return self.ops.pack_rows(x, cos_sin, weight, self.eps, self.hadamard, self.format)

"""The layers that are one tensor: linear, embedding and RMS norm."""

from __future__ import annotations

from functools import partial

import mlx.core as mx
import numpy as np

from ds4mlx.checkpoint.rows import read_rows
from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.module import Module
from ds4mlx.quant.matrix import Matrix


class Linear(Module):
    """A linear layer without bias, whose matrix stays quantized as it is stored.

    `dtype` is that of the output. With `groups`, each band of the matrix's rows reads its own slice of x.
    """

    def __init__(self, ctx: BuildContext, name: str, dtype: mx.Dtype | None = None, groups: int = 0) -> None:
        super().__init__(ctx.ops)
        matrix = ctx.weights.matrix(name)
        self.matrix: Matrix = matrix.split(groups) if groups else matrix
        self.dtype = dtype or ctx.dtype
        for key, array in zip(("weight", "scales", "biases"), self.matrix.arrays, strict=False):
            setattr(self, key, array)  # for `parameters()`
        mx.eval(self.matrix.arrays)

    def __call__(self, x: mx.array) -> mx.array:
        return self.ops.linear(x, self.matrix, self.dtype)


class Embedding(Linear):
    """The token embedding: a lookup of rows of the matrix."""

    def __call__(self, ids: mx.array) -> mx.array:
        return self.matrix[ids].dequantize(self.dtype)


class DiskEmbedding(Module):
    """The same embedding, with its rows read from disk, so that streamed experts can have its memory."""

    def __init__(self, ctx: BuildContext, name: str) -> None:
        super().__init__(ctx.ops)
        self.dtype = ctx.dtype
        self.read = partial(read_rows, ctx.weights.checkpoint.matrices[name])

    def __call__(self, ids: mx.array) -> mx.array:
        return self.read(np.array(ids)).dequantize(self.dtype)


class RMSNorm(Module):
    """RMS normalization with a learned weight."""

    def __init__(self, ctx: BuildContext, name: str) -> None:
        super().__init__(ctx.ops)
        self.weight = ctx.array(f"{name}.weight", ctx.dtype)
        self.eps = ctx.config.rms_norm_eps

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, self.weight, self.eps)

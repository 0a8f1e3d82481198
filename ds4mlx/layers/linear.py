"""The layers that are one tensor, and what every layer is built from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import mlx.core as mx
import mlx.nn as nn

from ds4mlx.checkpoint.weights import Weights
from ds4mlx.config import Config
from ds4mlx.metal.dispatch import Ops
from ds4mlx.offload.cache import ExpertCache
from ds4mlx.quant.matrix import Matrix


@dataclass(frozen=True)
class BuildContext:
    """A layer's surroundings. Tensor names are relative to the layer; their shapes are checked already."""

    config: Config
    weights: Weights
    ops: Ops
    dtype: mx.Dtype  # of activations
    pools: Mapping[str, ExpertCache] = field(
        default_factory=dict
    )  # for the experts that are streamed, by their full name

    def under(self, name: str) -> BuildContext:
        return replace(self, weights=self.weights.under(name))

    def array(self, name: str, dtype: mx.Dtype = mx.float32) -> mx.array:
        array = self.weights.array(name).astype(dtype)
        mx.eval(array)
        return array


class Linear(nn.Module):
    """A matrix, left packed. `dtype` is that of the product. With `groups`, each band reads its own piece of x."""

    def __init__(self, ctx: BuildContext, name: str, dtype: mx.Dtype | None = None, groups: int = 0) -> None:
        super().__init__()
        matrix = ctx.weights.matrix(name)
        self.matrix: Matrix = matrix.split(groups) if groups else matrix
        self.ops = ctx.ops
        self.dtype = dtype or ctx.dtype
        for key, array in zip(("weight", "scales", "biases"), self.matrix.arrays, strict=False):
            self[key] = array
        mx.eval(self.matrix.arrays)

    def __call__(self, x: mx.array) -> mx.array:
        return self.ops.linear(x, self.matrix, self.dtype)


class Embedding(Linear):
    def __call__(self, ids: mx.array) -> mx.array:
        return self.matrix[ids].dequantize(self.dtype)


class RMSNorm(nn.Module):
    def __init__(self, ctx: BuildContext, name: str) -> None:
        super().__init__()
        self.weight = ctx.array(f"{name}.weight", ctx.dtype)
        self.eps = ctx.config.rms_norm_eps

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, self.weight, self.eps)

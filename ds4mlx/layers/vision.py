"""The vision tower and the aligner: from an image's canvas to the embeddings of its positions.

These are plain MLX. Their matrices are dense and their batches large, which is what MLX's own kernels are made for.
Unlike the language model they have biases, a larger ε, no clamp, and a RoPE that pairs the two halves of a head.
"""

from __future__ import annotations

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from ds4mlx.config import VisionSpec
from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.module import Module

Grid = tuple[int, int]
"""The rows and columns of an image's patches."""

QUERY_BAND = 512
"""Queries that attend at once. Where MLX has no fused attention, all the scores of a block would take 2.7 GB."""

_EPS = 1e-6


def patchify(pixels: NDArray[np.uint8], size: int) -> tuple[mx.array, Grid]:
    """A canvas [height, width, 3] as patches in reading order, float32 [patches, 3 * size²] from -1 to 1."""
    rows = pixels.shape[0] // size
    columns = pixels.shape[1] // size
    patches = pixels.reshape(rows, size, columns, size, 3).transpose(0, 2, 4, 1, 3).reshape(rows * columns, -1)
    return (mx.array(patches).astype(mx.float32) / 255 - 0.5) / 0.5, (rows, columns)


def rope_2d(spec: VisionSpec, grid: Grid) -> mx.array:
    """Cosines and sines, float32 [2, patches, head_dim / 2]. Half of the angles go by row, and half by column."""
    quarter = spec.head_dim // 4
    frequencies = spec.rope_theta ** (-np.arange(quarter) / quarter)
    places = np.indices(grid).reshape(2, -1).T
    angles = (places[:, :, None] * frequencies).reshape(len(places), -1)
    return mx.array(np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32))


class DenseLinear(Module):
    """A linear layer with an unquantized matrix, and with a bias unless `bias` is False."""

    def __init__(self, ctx: BuildContext, name: str, bias: bool = True) -> None:
        super().__init__(ctx.ops)
        self.weight = ctx.array(f"{name}.weight", ctx.dtype)
        self.bias = ctx.array(f"{name}.bias", ctx.dtype) if bias else None

    def __call__(self, x: mx.array) -> mx.array:
        return x @ self.weight.T if self.bias is None else mx.addmm(self.bias, x, self.weight.T)


class VisionBlock(Module):
    """One block of the tower: attention over all of an image's patches, and then a SwiGLU network."""

    def __init__(self, ctx: BuildContext, spec: VisionSpec) -> None:
        super().__init__(ctx.ops)
        self.heads = spec.num_attention_heads
        self.norm1 = ctx.array("norm1.weight", ctx.dtype)
        self.wqkv = DenseLinear(ctx, "attn.wqkv")
        self.wo = DenseLinear(ctx, "attn.wo")
        self.norm2 = ctx.array("norm2.weight", ctx.dtype)
        self.w1 = DenseLinear(ctx, "mlp.w1", bias=False)
        self.w2 = DenseLinear(ctx, "mlp.w2", bias=False)

    def __call__(self, x: mx.array, cos_sin: mx.array) -> mx.array:
        """x is [patches, width], and `cos_sin` is from `rope_2d`."""
        x = x + self._attend(mx.fast.rms_norm(x, self.norm1, _EPS), cos_sin)
        gate, up = self.w1(mx.fast.rms_norm(x, self.norm2, _EPS)).split(2, axis=-1)
        return x + self.w2(nn.silu(gate) * up)

    def _attend(self, x: mx.array, cos_sin: mx.array) -> mx.array:
        q, k, v = self.wqkv(x).reshape(1, len(x), 3 * self.heads, -1).swapaxes(1, 2).split(3, axis=1)
        q = _rotate(q, cos_sin)
        k = _rotate(k, cos_sin)
        bands = [
            mx.fast.scaled_dot_product_attention(q[:, :, start : start + QUERY_BAND], k, v, scale=q.shape[-1] ** -0.5)
            for start in range(0, len(x), QUERY_BAND)
        ]
        return self.wo(mx.concatenate([band.swapaxes(1, 2) for band in bands], axis=1).reshape(x.shape))


class Aligner(Module):
    """The tower's last norm, and the network that turns each square group of patches into one position's embedding."""

    def __init__(self, ctx: BuildContext, spec: VisionSpec) -> None:
        super().__init__(ctx.ops)
        self.ratio = spec.downsample_ratio
        self.norm_weight = ctx.array("vision.norm.weight", ctx.dtype)
        self.w1 = DenseLinear(ctx, "aligner.w1")
        self.w2 = DenseLinear(ctx, "aligner.w2")
        self.start = ctx.array("image_start", ctx.dtype)
        self.newline = ctx.array("image_newline", ctx.dtype)
        self.end = ctx.array("image_end", ctx.dtype)

    def __call__(self, x: mx.array, grid: Grid) -> mx.array:
        """From the last block's output to all of the image's positions, [positions, dim]."""
        groups = self.align(self.norm(x), grid)
        rows, _, dim = groups.shape
        lines = mx.concatenate([groups, mx.broadcast_to(self.newline, (rows, 1, dim))], axis=1)
        return mx.concatenate([self.start[None], lines.reshape(-1, dim), self.end[None]])

    def norm(self, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, self.norm_weight, _EPS)

    def align(self, x: mx.array, grid: Grid) -> mx.array:
        """[patches, width] to [rows of groups, columns of groups, dim]. Zeros fill the groups at the edges."""
        ratio = self.ratio
        x = mx.pad(x.reshape(*grid, -1), [(0, -grid[0] % ratio), (0, -grid[1] % ratio), (0, 0)])
        rows = x.shape[0] // ratio
        columns = x.shape[1] // ratio
        groups = x.reshape(rows, ratio, columns, ratio, -1).transpose(0, 2, 4, 1, 3).reshape(rows * columns, -1)
        return self.w2(nn.gelu(self.w1(groups))).reshape(rows, columns, -1)


def _rotate(x: mx.array, cos_sin: mx.array) -> mx.array:
    cos, sin = cos_sin
    real, imaginary = x.astype(mx.float32).split(2, axis=-1)
    return mx.concatenate([real * cos - imaginary * sin, imaginary * cos + real * sin], axis=-1).astype(x.dtype)

"""The vision model: patch embedding, blocks and aligner, each read from the checkpoint when it is first needed."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4mlx.layers.context import BuildContext
from ds4mlx.layers.vision import Aligner, DenseLinear, VisionBlock, patchify, rope_2d

Part = TypeVar("Part")


class VisionModel:
    """The tower and the aligner. They take no memory before the first image.

    If they are `resident`, they stay after it. Otherwise each image reads them again, and holds one block at a time.
    """

    def __init__(self, ctx: BuildContext, resident: bool) -> None:
        assert ctx.config.vision
        self.spec = ctx.config.vision
        self.dtype = ctx.dtype
        self.resident = resident
        self.parts: dict[str, Any] = {}
        self._ctx = ctx

    def __call__(self, pixels: NDArray[np.uint8]) -> Generator[None, None, mx.array]:
        """Returns a canvas's embeddings, [positions, dim]. It yields after each block, with nothing unevaluated."""
        patches, grid = patchify(pixels, self.spec.patch_size)
        cos_sin = rope_2d(self.spec, grid)
        x = self._part(DenseLinear, "vision.patch_embed", "proj")(patches.astype(self.dtype))
        del patches
        mx.eval(x)
        for index in range(self.spec.num_hidden_layers):
            x = self._part(VisionBlock, f"vision.blocks.{index}", self.spec)(x, cos_sin)
            mx.eval(x)
            yield
        embeddings = self._part(Aligner, "", self.spec)(x, grid)
        mx.eval(embeddings)
        return embeddings

    def _part(self, build: Callable[[BuildContext, Any], Part], name: str, argument: object) -> Part:
        if (part := self.parts.get(name)) is None:
            part = build(self._ctx.under(name) if name else self._ctx, argument)
        if self.resident:
            self.parts[name] = part
        return part

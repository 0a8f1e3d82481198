"""What a layer is built from: the config, its weights, the ops, and the hooks for sharding and offloading."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx

from ds4mlx.checkpoint.weights import Weights
from ds4mlx.config import Config
from ds4mlx.layers.experts import Experts
from ds4mlx.metal.dispatch import Ops


class TensorParallel(NamedTuple):
    """The hook for layers that hold one rank's shard of the weights, and so compute partial sums."""

    all_reduce: Callable[[mx.array], mx.array]  # the sum over the ranks of float32 [tokens, dim]
    adds_shared_expert: bool  # False where the shared expert is not sharded and another rank adds it


@dataclass(frozen=True)
class BuildContext:
    """The arguments of every layer's constructor. Tensor names are relative to the layer, and shapes are checked."""

    config: Config
    weights: Weights
    ops: Ops
    dtype: mx.Dtype  # of activations
    tensor_parallel: TensorParallel | None = None
    streamed_experts: Callable[[BuildContext, range], Experts] | None = None  # builds them in place of resident ones

    def under(self, name: str) -> BuildContext:
        """The context of the child layer `name`."""
        return replace(self, weights=self.weights.under(name))

    def array(self, name: str, dtype: mx.Dtype = mx.float32) -> mx.array:
        """A small tensor, read and cast now."""
        array = self.weights.array(name).astype(dtype)
        mx.eval(array)
        return array

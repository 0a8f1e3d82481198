"""Tensor parallelism: each rank's shard of the weights, and the hook that sums the ranks' results.

A rank holds some of attention's output groups with their heads, a band of the shared expert's hidden layer, and a run
of the routed experts. So each of a layer's two sublayers ends in one all-reduce. All else, the KV cache included,
is the same on every rank.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.weights import ALL, Weights
from ds4mlx.config import Config
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.errors import RankError
from ds4mlx.layers.context import TensorParallel
from ds4mlx.quant.matrix import Matrix

_BY_ROWS = (".attn.wq_b", ".attn.wo_a", ".attn.attn_sink", ".shared_experts.w1", ".shared_experts.w3")
_BY_COLUMNS = (".attn.wo_b", ".shared_experts.w2")
_GROUP = 64  # columns are cut only between scale groups, and conversions' are this wide


def check_divides(config: Config, ranks: int) -> None:
    counts = {"o_groups": config.o_groups, "n_routed_experts": config.layers[0].experts}
    if config.draft:
        counts["dspark_n_routed_experts"] = config.draft.stages[0].experts
    usable = [n for n in range(1, config.o_groups + 1) if not any(count % n for count in counts.values())]
    if ranks not in usable:
        misfits = [f"{key} is {count}" for key, count in counts.items() if ranks < 1 or count % ranks]
        raise RankError(
            f"{ranks} ranks do not divide this model, whose {' and '.join(misfits)}. "
            f"Use {' or '.join(map(str, usable))}."
        )


def is_divided(name: str, config: Config, ranks: int) -> bool:
    """Whether each rank holds only its part of this dense tensor."""
    if ".shared_experts." in name and not _divides_shared(config, ranks):
        return False
    return name.endswith(_BY_ROWS + _BY_COLUMNS)


def _divides_shared(config: Config, ranks: int) -> bool:
    return config.moe_intermediate_size % (_GROUP * ranks) == 0


class ShardedWeights(Weights):
    """One rank's weights. Nothing else is kept, and of matrices cut by rows and of experts nothing else is read."""

    def __init__(self, checkpoint: Checkpoint, advance: Callable[[int], None], ranks: Ranks) -> None:
        super().__init__(checkpoint, advance)
        self._rank = ranks.rank
        self._size = ranks.size

    def narrowed(self, config: Config) -> Config:
        """The config that these weights' layers are built from."""
        heads = config.num_attention_heads // self._size
        groups = config.o_groups // self._size
        return replace(config, num_attention_heads=heads, o_groups=groups)

    def held(self, count: int) -> range:
        return range(count)[self._part(count)]

    def array(self, name: str) -> mx.array:
        array = super().array(name)
        return array[self._part(len(array))] if self._is_divided(name) else array

    def matrix(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Matrix:
        if self._is_divided(name):
            stored = self.checkpoint.matrices[self.prefix + name]
            if (self.prefix + name).endswith(_BY_ROWS):
                rows = self._part(stored.rows)
            elif stored.columns % (self._size * (stored.format.group or 1)):
                raise RankError(f"{self._size} ranks would cut the scale groups of {self.prefix}{name}. Use fewer.")
            else:
                columns = self._part(stored.columns)
        return super().matrix(name, rows, columns)

    def _is_divided(self, name: str) -> bool:
        return is_divided(self.prefix + name, self.checkpoint.config, self._size)

    def _part(self, count: int) -> slice:
        return slice(self._rank * count // self._size, (self._rank + 1) * count // self._size)


def tensor_parallel(config: Config, ranks: Ranks) -> TensorParallel:
    """The hook with which layers that are built from `ShardedWeights` add up their partial results."""
    # A shared expert that is too narrow to shard is whole on every rank, and only the first adds it.
    return TensorParallel(ranks.sum, adds_shared_expert=ranks.rank == 0 or _divides_shared(config, ranks.size))

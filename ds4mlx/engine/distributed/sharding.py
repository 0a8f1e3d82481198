"""Tensor parallelism, applied from outside the layers.

A rank holds some of attention's output groups with their heads, a band of the shared expert's hidden layer, and a run
of the routed experts. So each of a layer's two sublayers ends in one sum over the ranks. All else, the cache included,
is the same on every rank.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import mlx.core as mx

from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.weights import ALL, Weights
from ds4mlx.config import Config
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.errors import RankError
from ds4mlx.models.block import Block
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


def shard_model(blocks: Iterable[Block], config: Config, ranks: Ranks) -> None:
    """Make blocks that were built from `ShardedWeights` add up their partial results, in float32."""
    # A shared expert too narrow to divide is run by all, so that all meet the same kernels, and is counted once.
    counted = ranks.rank == 0 or _divides_shared(config, ranks.size)

    def attention(attend: Callable[..., mx.array], query: mx.array, *rest: mx.array) -> mx.array:
        return ranks.sum(attend(query, *rest)).astype(query.dtype)

    def experts(own: Callable[..., mx.array], *args: mx.array) -> mx.array:
        *routed, shared = args
        return ranks.sum(own(*routed, shared if counted else shared * 0))

    for block in blocks:
        block.attn.wo_b.dtype = mx.float32
        block.attn.attend = partial(attention, block.attn.attend)  # type: ignore[method-assign]
        block.ffn.experts = partial(experts, block.ffn.experts)

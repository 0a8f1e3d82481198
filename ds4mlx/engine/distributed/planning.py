"""One plan for all ranks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.engine.distributed.group import Ranks
from ds4mlx.engine.memory.plan import Plan, make_plan
from ds4mlx.errors import RankError


def agree_on_vision(ranks: Ranks, checkpoint: Checkpoint) -> None:
    """Ranks whose copies of a model differ in the vision tower still run text together."""
    with ranks.all_or_none():
        tower = checkpoint.vision_identity
    if len(set(ranks.gather(tower))) > 1:
        checkpoint.drop_vision()


def common_plan(ranks: Ranks, checkpoint: Checkpoint, own: Plan, exact: bool, **options: Any) -> Plan:
    """The plan of the smallest budget, as ranks must cut a prompt alike. Refuses ranks that differ in anything else."""
    with ranks.all_or_none():
        identity = checkpoint.identity
    mine = {"weights": identity, "kind of device": own.budget.gpu, "exact": exact}
    facts, limits = zip(*ranks.gather([mine | options, [own.budget.bytes, own.budget.buffer]]), strict=True)
    for rank, theirs in enumerate(facts):
        if keys := [key for key, value in theirs.items() if value != facts[0][key]]:
            raise RankError(
                f"Rank {rank} and rank 0 have different {' and '.join(keys)}. "
                "Give every rank a copy of the same model, and the same options."
            )
    memory, buffer = map(min, zip(*limits, strict=True))
    return make_plan(own.footprint, replace(own.budget, bytes=memory, buffer=buffer), **options)

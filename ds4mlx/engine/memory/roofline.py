"""The speed that memory and disk allow. These are projections: no runner reaches them."""

from __future__ import annotations

from dataclasses import dataclass

from ds4mlx.engine.memory.chips import CHIPS, usual_chip
from ds4mlx.engine.memory.plan import Plan

COLLECTIVE_SECONDS = 1e-4
"""An assumption, for each of the two sums that the ranks exchange in a layer."""


@dataclass(frozen=True)
class Ceiling:
    """The top speed of plain decoding, in which a token reads each of its weights once and waits for its misses."""

    chip: str
    bandwidth: float
    ssd: float
    hit_rate: float
    bytes_per_token: int
    tokens_per_second: float

    @classmethod
    def of(cls, plan: Plan, ssd: float | None = None) -> Ceiling:
        """On the plan's own chip if that is known. `ssd`, in bytes a second, is by default that of the Mac's own."""
        chip = CHIPS.get(plan.budget.chip) or usual_chip(plan.budget.physical)
        ssd = ssd or chip.ssd
        sizes = plan.footprint
        layers = sizes.config.layers
        routed = sizes.backbone.experts * layers[0].experts_per_token // layers[0].experts
        nbytes = sizes.backbone.dense - sizes.embedding + routed
        seconds = nbytes / chip.bandwidth + routed * (1 - plan.hit_rate) / ssd
        if sizes.ranks > 1:
            seconds += 2 * len(layers) * COLLECTIVE_SECONDS
        return cls(chip.name, chip.bandwidth, ssd, plan.hit_rate, nbytes, 1 / seconds)

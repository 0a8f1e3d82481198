"""The speed that memory and disk allow. These are projections: no runner reaches them."""

from __future__ import annotations

from dataclasses import dataclass

from ds4mlx.engine.memory.plan import Plan

# Apple's figures, in GB/s, for the larger version of each chip.
_BANDWIDTHS = {
    **{"M1": 68, "M1 Pro": 200, "M1 Max": 400, "M1 Ultra": 800, "M2": 100, "M2 Pro": 200, "M2 Max": 400},
    **{"M2 Ultra": 800, "M3": 100, "M3 Pro": 150, "M3 Max": 400, "M3 Ultra": 819, "M4": 120, "M4 Pro": 273},
    **{"M4 Max": 546, "M5": 153, "M5 Pro": 307, "M5 Max": 614},
}
SSD = 7e9


def bandwidth(chip: str) -> float | None:
    """Bytes a second, for a name such as "Apple M3 Ultra"."""
    known = _BANDWIDTHS.get(chip.removeprefix("Apple "))
    return known and known * 1e9


@dataclass(frozen=True)
class Ceiling:
    """For plain decoding, in which a token reads each of its weights once, and waits for the experts that it misses."""

    chip: str
    bandwidth: float
    ssd: float
    hit_rate: float
    bytes_per_token: int
    tokens_per_second: float

    @classmethod
    def of(cls, plan: Plan) -> Ceiling:
        """On the plan's own chip if that is known, or else on one that is sold with this much memory."""
        chip = plan.budget.chip
        if not (speed := bandwidth(chip)):
            chip = "Apple M3 Ultra" if plan.budget.physical > 140e9 else "Apple M4 Max"
            speed = _BANDWIDTHS[chip.removeprefix("Apple ")] * 1e9
        sizes = plan.footprint
        layer = plan.footprint.config.layers[0]
        routed = sizes.backbone.experts * layer.experts_per_token // layer.experts
        nbytes = sizes.backbone.dense - sizes.embedding + routed
        return cls(chip, speed, SSD, plan.hit_rate, nbytes, 1 / (nbytes / speed + routed * (1 - plan.hit_rate) / SSD))

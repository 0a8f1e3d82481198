"""The speeds that a plan's memory, disk and GPU allow. These are projections of the best case."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import cache

from ds4mlx.checkpoint.schema import schema
from ds4mlx.config import Config
from ds4mlx.engine.memory.chips import CHIPS, Chip, usual_chip
from ds4mlx.engine.memory.plan import LAYERWISE_TOKENS, SHORT_PROMPT_TOKENS, Plan
from ds4mlx.models.model import reach

LINK_SECONDS = {"jaccl": 2e-4, "ring": 4e-4}
"""The time of one sum across two Macs on Thunderbolt, by MLX back end, from others' measurements. A layer has two."""

WAIT_SECONDS = 3e-4
"""The time for which the GPU idles when the host must read a router's choices before it can queue more work."""

SHORT_TURN_TOKENS = 64
LONG_PROMPT_TOKENS = 32_768

_RIGHT_GUESSES = 0.55  # the share of the experts that are read a layer ahead which the router then chooses


@dataclass(frozen=True)
class Ceiling:
    """The top speed of plain decoding, and what it assumes. Rates are in bytes a second."""

    chip: str
    bandwidth: float
    ssd: float
    hit_rate: float
    bytes_per_token: int
    waits: float  # the layers of a step in which the GPU waits for the host
    link_seconds: float  # for each sum across ranks
    tokens_per_second: float

    @classmethod
    def of(cls, plan: Plan, ssd: float | None = None, hit_rate: float | None = None, link: str = "jaccl") -> Ceiling:
        """A token reads each of its weights once, and waits for the experts that are not in memory.

        By default `ssd` is the speed of the Mac's own SSD, and `hit_rate` is the plan's.
        """
        chip = _chip(plan)
        ssd = ssd or chip.ssd
        if hit_rate is None:
            hit_rate = plan.hit_rate
        sizes = plan.footprint
        layers = len(sizes.config.layers)
        layer = sizes.config.layers[0]
        routed = sizes.backbone.experts * layer.experts_per_token // layer.experts
        nbytes = _dense_bytes(plan) + routed
        memory_seconds = nbytes / chip.bandwidth

        layers_that_miss = layers * (1 - hit_rate ** (layer.experts_per_token / sizes.ranks))
        waits = layers if plan.slots and sizes.ranks > 1 else layers_that_miss
        # While a layer computes, the disk starts on the next layer's likeliest miss.
        expert_seconds = sizes.backbone.experts / sizes.backbone.count / ssd
        head_start = min(expert_seconds, memory_seconds / layers + WAIT_SECONDS)
        disk_seconds = routed * (1 - hit_rate) / ssd - layers_that_miss * _RIGHT_GUESSES * head_start

        link_seconds = LINK_SECONDS[link] if sizes.ranks > 1 else 0
        seconds = memory_seconds + disk_seconds + waits * WAIT_SECONDS + 2 * layers * link_seconds
        return cls(chip.name, chip.bandwidth, ssd, hit_rate, nbytes, waits, link_seconds, 1 / seconds)


def first_token_seconds(plan: Plan, tokens: int, ssd: float | None = None) -> float:
    """The least time that a prompt takes whose last `tokens` tokens are not in the prefix cache."""
    chip = _chip(plan)
    sizes = plan.footprint
    config = sizes.config
    layer = config.layers[0]
    rows = [min(tokens, needed) for needed in reach(config)]
    operations = sum(count * each for count, each in zip(rows, _operations_per_token(config), strict=True))
    share_chosen = _distinct(tokens * layer.experts_per_token, layer.experts) / layer.experts
    nbytes = _dense_bytes(plan) + share_chosen * sizes.backbone.experts
    gpu_seconds = max(operations / sizes.ranks / chip.flops, nbytes / chip.bandwidth)
    if plan.hit_rate == 1:
        return gpu_seconds

    is_long = tokens > SHORT_PROMPT_TOKENS
    slots = plan.prefill_slots if is_long else plan.slots
    absent = sizes.backbone.count * (1 - slots / plan.experts[0])
    misses = sum(rows) * layer.experts_per_token / sizes.ranks * (1 - plan.hit_rate)
    reads = math.ceil(tokens / LAYERWISE_TOKENS) * _distinct(misses, absent)
    disk_seconds = reads * sizes.backbone.experts / sizes.backbone.count / (ssd or chip.ssd)
    if is_long:  # the next layer's experts are read while this layer computes
        return max(gpu_seconds, disk_seconds)
    return gpu_seconds + disk_seconds


def _chip(plan: Plan) -> Chip:
    return CHIPS.get(plan.budget.chip) or usual_chip(plan.budget.physical)


def _dense_bytes(plan: Plan) -> int:
    """The dense weights that every token reads."""
    return plan.footprint.backbone.dense - plan.footprint.embedding


def _distinct(draws: float, population: float) -> float:
    """The expected number of different items among random draws."""
    return population * -math.expm1(-draws / population)


@cache
def _operations_per_token(config: Config) -> list[float]:
    """For each layer, the floating-point operations of its matrix products and its attention."""
    weights: Counter[str] = Counter()
    for entry in schema(config).values():
        layer_name = ".".join(entry.name.split(".")[:2])
        if entry.kind == "matrix":
            weights[layer_name] += math.prod(entry.shape)
        elif entry.kind == "experts":
            weights[layer_name] += 3 * math.prod(entry.shape[1:]) * config.layers[0].experts_per_token
    keys = config.sliding_window + config.index_topk
    attention = 4 * config.num_attention_heads * config.head_dim * keys
    return [2 * weights[layer.name] + attention for layer in config.layers]

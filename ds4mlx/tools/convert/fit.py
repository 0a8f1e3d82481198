"""The best mix of expert formats that stays resident in a given memory."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.config import Config
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.memory.plan import Plan, full_plan
from ds4mlx.errors import ResourceError
from ds4mlx.tools.convert.recipe import EXPERT_BITS, Recipe
from ds4mlx.units import format_bytes


def best_fit(catalog: Catalog, mac: int | str, engram_bits: int = 8, dense_bits: int | None = None) -> Recipe:
    """The best recipe that a Mac with this much memory holds whole, with its drafter.

    On a Mac of that size the budget is its own, which may have been raised. Elsewhere it is the default for the size.
    """
    budget = Budget.of_mac(mac)
    here = Budget.here()
    if here.gpu and here.physical == budget.physical:
        budget = here
    config = catalog.config

    def plan(recipe: Recipe) -> Plan:
        return full_plan(Footprint.of(catalog, form=recipe.form), budget)

    ladder = list(_ladder(config, engram_bits, dense_bits))
    if (first := bisect_left(ladder, True, key=lambda recipe: plan(recipe).fits)) < len(ladder):
        return ladder[first]
    raise ResourceError(
        f"Even q2 needs {format_bytes(plan(ladder[-1]).total)} to be resident, and a Mac with {mac} gives a model "
        f"{format_bytes(budget.bytes)}. Choose a recipe instead: its experts will be streamed."
    )


def weights_fit(catalog: Catalog, mac: int | str, recipe: Recipe) -> bool:
    """Whether a recipe's weights alone fit the working set of a Mac with this much memory."""
    footprint = Footprint.of(catalog, form=recipe.form)
    return footprint.backbone.total + footprint.drafter.total <= Budget.of_mac(mac).working_set


def _ladder(config: Config, engram_bits: int, dense_bits: int | None = None) -> Iterator[Recipe]:
    """Recipes from the best to the smallest, a layer at a time.

    A layer goes to 2 bits only when all are at 3, as that step adds about four times the error for each byte saved.
    Middle layers go first. That is a rule of thumb: the first feed every other layer, and the last write the logits.
    """
    yield from (Recipe.named(name, config, engram_bits, dense_bits) for name in ("native", "q8"))
    bits = [EXPERT_BITS["q8"]] * len(config.layers)
    outwards = sorted(range(len(bits)), key=lambda layer: abs(2 * layer + 1 - len(bits)))
    for name in "q3", "q2":
        for layer in outwards:
            bits[layer] = EXPERT_BITS[name]
            yield Recipe(name if layer == outwards[-1] else "mixed", tuple(bits), engram_bits, dense_bits)

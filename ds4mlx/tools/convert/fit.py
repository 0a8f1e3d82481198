"""The best mix of expert formats that stays resident in a given memory."""

from __future__ import annotations

from collections.abc import Iterator

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.stored import form_bytes
from ds4mlx.config import Config
from ds4mlx.errors import ResourceError
from ds4mlx.tools.convert.recipe import EXPERT_BITS, Recipe


def best_fit(catalog: Catalog, memory: int | str, engram_bits: int) -> Recipe:
    room = int(memory)
    for recipe in _ladder(catalog.config, engram_bits):
        if (needed := _weight_bytes(catalog, recipe)) <= room:
            return recipe
    raise ResourceError(f"{needed}")


def _ladder(config: Config, engram_bits: int) -> Iterator[Recipe]:
    """Recipes from the best to the smallest, a layer at a time.

    A layer goes to 2 bits only when all are at 3, as that step adds about four times the error for each byte saved.
    Middle layers go first. That is a rule of thumb: the first feed every other layer, and the last write the logits.
    """
    yield from (Recipe.named(name, config, engram_bits) for name in ("native", "q8"))
    bits = [EXPERT_BITS["q8"]] * len(config.layers)
    outwards = sorted(range(len(bits)), key=lambda layer: abs(2 * layer + 1 - len(bits)))
    for name in "q3", "q2":
        for layer in outwards:
            bits[layer] = EXPERT_BITS[name]
            yield Recipe(name if layer == outwards[-1] else "mixed", tuple(bits), engram_bits)


def _weight_bytes(catalog: Catalog, recipe: Recipe) -> int:
    """Of the matrices and experts, in memory."""
    schema = catalog.schema
    dense = sum(form_bytes(recipe.form(schema[name], matrix)) for name, matrix in catalog.matrices.items())
    return dense + sum(
        len(layer) * form_bytes(recipe.form(schema[name], matrix))
        for name, layer in catalog.experts.items()
        for matrix in layer[0]
    )

"""The ways to run a model on one Mac, side by side: as it is, converted, with a second disk or with a second Mac."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.files import Folder
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.memory.plan import Plan
from ds4mlx.engine.memory.roofline import Ceiling
from ds4mlx.errors import InputError, ResourceError
from ds4mlx.hub.names import DEMO, parse
from ds4mlx.offload.loader import ExpertLoader
from ds4mlx.offload.timing import time_reads
from ds4mlx.tools.convert.fit import best_fit
from ds4mlx.tools.convert.recipe import DENSE_BITS, RELEASED_BITS, Recipe, fewest_expert_bits

SECOND_DISK = 6e9
"""The bytes a second of a good SSD on Thunderbolt 5."""

_DISK_SAMPLE = 10**9  # bytes

_UNCHANGED = "unchanged"
# Nothing has been measured on the real weights. `scripts/bench_convert.py --only demo` gives the demo's figures.
_RECIPE_QUALITY = {
    "q8": "KL 0.005 on the demo",
    "q3": "KL 0.08 on the demo",
    "q2": "KL 0.2 on the demo; others' 2-bit V4.1 adds 8 to 20% to perplexity",
}
_DENSE_QUALITY = {6: "KL 0.02 on the demo", 5: "KL 0.03 on the demo", 4: "KL 0.07 on the demo"}


@dataclass(frozen=True)
class Choice:
    """One way to run a model. Its speed is the projected ceiling, and its `disk` the bytes on all disks together."""

    name: str
    disk: int
    mode: str
    tokens_per_second: float
    quality: str
    command: str


def measure_disk(catalog: Catalog) -> float | None:
    """The bytes a second of a model's disk. None if the model is on the Hub, or too small to time a disk by."""
    experts = [expert for layer in catalog.experts.values() for expert in layer]
    if not isinstance(catalog.files, Folder) or len(experts) * experts[0].nbytes < _DISK_SAMPLE:
        return None
    with closing(ExpertLoader(page_cache=False)) as loader:
        return time_reads(experts, loader, nbytes=_DISK_SAMPLE).bytes_per_second


@dataclass(frozen=True)
class Advisor:
    """Works out the choices for a model from its headers.

    `model` is its name on the command line. `planner` plans for the Mac in question, whose disk reads `ssd` bytes a
    second.
    """

    catalog: Catalog
    model: str
    planner: Callable[[Footprint], Plan]
    ssd: float

    def choices(self, plan: Plan) -> list[Choice]:
        """The first is `plan` itself."""
        model = shlex.quote(self.model)
        sizes = plan.footprint
        chat = f"ds4mlx chat {model}"
        launch = f"mlx.launch --backend ring --hostfile hosts.json -- $(which ds4mlx) chat {model}"
        choices = [self._choice("as it is", plan, _UNCHANGED, chat if sizes.ranks == 1 else launch)]
        if plan.slots:
            faster = replace(self, ssd=self.ssd + SECOND_DISK)
            choices.append(faster._choice("a second disk", plan, _UNCHANGED, f"{chat} --mirror COPY", copies=2))
        if plan.slots and sizes.ranks == 1:
            with suppress(InputError):  # not every model can be divided
                halved = self.planner(Footprint.of(self.catalog, ranks=2))
                choices.append(self._choice("a second Mac", halved, _UNCHANGED, launch))
        if fewest_expert_bits(self.catalog) >= RELEASED_BITS:  # or `convert` would refuse it
            choices += self._conversions(plan)
        return choices

    def _conversions(self, plan: Plan) -> Iterator[Choice]:
        source = parse(self.model)
        # Beside a folder, as its disk is likely the one with room.
        stem = source.resolve() if isinstance(source, Path) and source != DEMO else Path(self.model.split("@")[0]).name
        for name, flags, recipe in self._recipes(plan):
            sizes = Footprint.of(self.catalog, plan.footprint.ranks, recipe.form)
            if saved := (plan.footprint.backbone.total - sizes.backbone.total) * sizes.ranks:
                converted = self.planner(replace(sizes, files=sizes.files - saved))
                out = f"{stem}-{name.replace(' ', '-')}"
                command = shlex.join(["ds4mlx", "convert", self.model, out, *flags])
                yield self._choice(name, converted, _quality(recipe), command)

    def _recipes(self, plan: Plan) -> Iterator[tuple[str, list[str], Recipe]]:
        config = self.catalog.config
        for name in "q8", "q3", "q2":
            yield name, ["--recipe", name], Recipe.named(name, config)
        if plan.slots and plan.budget.gpu and plan.footprint.ranks == 1:
            mac = f"{round(plan.budget.physical / 2**30)}GB"
            with suppress(ResourceError):  # nothing may fit
                if (fitted := best_fit(self.catalog, mac)).name == "mixed":
                    yield f"fit {mac}", ["--fit", mac], fitted
        for bits in DENSE_BITS:
            yield f"dense {bits}", ["--dense-bits", str(bits)], Recipe.named("native", config, dense_bits=bits)

    def _choice(self, name: str, plan: Plan, quality: str, command: str, copies: int = 1) -> Choice:
        disk = copies * plan.footprint.ranks * plan.footprint.files
        return Choice(name, disk, plan.mode, Ceiling.of(plan, self.ssd).tokens_per_second, quality, command)


def _quality(recipe: Recipe) -> str:
    if recipe.dense_bits:
        return _DENSE_QUALITY[recipe.dense_bits]
    if recipe.name == "mixed":
        return "between q3 and q2" if 2 in recipe.expert_bits else "between q8 and q3"
    return _RECIPE_QUALITY[recipe.name]

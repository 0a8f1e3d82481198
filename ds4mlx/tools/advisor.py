"""The ways to run a model on one Mac, side by side: with more memory, another disk or Mac, or converted."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.engine.memory.budget import USABLE_SHARE, Budget
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.memory.plan import Plan
from ds4mlx.engine.memory.roofline import LINK_SECONDS, Ceiling
from ds4mlx.errors import InputError, ResourceError
from ds4mlx.hub.names import DEMO, parse
from ds4mlx.tools.convert.fit import best_fit
from ds4mlx.tools.convert.recipe import DENSE_BITS, RELEASED_BITS, Recipe, fewest_expert_bits
from ds4mlx.units import format_bytes

SECOND_DISK = 6e9
"""The bytes a second of a good SSD on Thunderbolt 5."""

_UNCHANGED = "unchanged"
_LOSSY = "lossy, by an unmeasured amount"
_QUALITY = {"native": _UNCHANGED, "q2": "lossy: 8 to 20% more perplexity in others' 2-bit V4.1"}


@dataclass(frozen=True)
class Choice:
    """One way to run a model. Its speed is the projected ceiling, and its `disk` the bytes on all disks together."""

    name: str
    disk: int
    mode: str
    tokens_per_second: float
    quality: str
    command: str
    assumes: str = ""


@dataclass(frozen=True)
class Advisor:
    """Works out the choices for a model from its headers.

    `model` is its name on the command line. `planner` is `make_plan` with the user's options. The Mac's disk
    reads `ssd` bytes a second.
    """

    catalog: Catalog
    model: str
    planner: Callable[[Footprint, Budget], Plan]
    ssd: float

    def choices(self, plan: Plan) -> list[Choice]:
        """The first is `plan` itself."""
        choices = [self._choice("as it is", plan, self._command(plan))]
        if plan.slots:
            choices += self._larger_wired_limit(plan)
            choices.append(self._second_disk(plan))
            choices += self._second_mac(plan)
        if fewest_expert_bits(self.catalog) >= RELEASED_BITS:  # or `convert` would refuse it
            choices += self._conversions(plan)
        return choices

    def _command(self, plan: Plan, link: str = "jaccl") -> str:
        chat = f"chat {shlex.quote(self.model)}"
        if plan.footprint.ranks == 1:
            return f"ds4mlx {chat}"
        return f"mlx.launch --backend {link} --hostfile hosts.json -- $(which ds4mlx) {chat}"

    def _larger_wired_limit(self, plan: Plan) -> Iterator[Choice]:
        budget = plan.budget
        if budget.bytes < int(USABLE_SHARE * budget.working_set):  # the user has asked for less than macOS gives
            return
        raised = self.planner(plan.footprint, budget.raised())
        if raised.hit_rate > plan.hit_rate:
            left = format_bytes(budget.physical - raised.total)
            assumes = f"leaves {left} for macOS and your other programs, and lasts until the Mac restarts"
            yield self._choice("a larger wired limit", raised, budget.sysctl(budget.raisable), assumes)

    def _second_disk(self, plan: Plan) -> Choice:
        assumes = f"COPY is a copy of the model on a disk that is assumed to read {format_bytes(SECOND_DISK)}/s"
        faster = replace(self, ssd=self.ssd + SECOND_DISK)
        choice = faster._choice("a second disk", plan, f"{self._command(plan)} --mirror COPY", assumes)
        return replace(choice, disk=2 * choice.disk)

    def _second_mac(self, plan: Plan) -> Iterator[Choice]:
        if plan.footprint.ranks > 1:
            return
        try:
            halved = self.planner(Footprint.of(self.catalog, ranks=2), plan.budget)
        except InputError:  # not every model can be divided
            return
        for name, link in ("a second Mac", "jaccl"), ("a second Mac, by TCP", "ring"):
            yield self._choice(name, halved, self._command(halved, link), link_assumption(halved, link), link)

    def _conversions(self, plan: Plan) -> Iterator[Choice]:
        source = parse(self.model)
        # Beside a folder, as its disk is likely the one with room.
        stem = source.resolve() if isinstance(source, Path) and source != DEMO else Path(self.model.split("@")[0]).name
        for name, flags, recipe in self._recipes(plan):
            sizes = Footprint.of(self.catalog, plan.footprint.ranks, recipe.form)
            if saved := _weight_bytes(plan.footprint) - _weight_bytes(sizes):
                converted = self.planner(replace(sizes, files=sizes.files - saved), plan.budget)
                out = f"{stem}-{name.replace(' ', '-')}"
                command = shlex.join(["ds4mlx", "convert", self.model, out, *flags])
                yield replace(self._choice(name, converted, command), quality=_QUALITY.get(name, _LOSSY))

    def _recipes(self, plan: Plan) -> Iterator[tuple[str, list[str], Recipe]]:
        config = self.catalog.config
        if plan.slots:  # its packed scales make room for more experts
            yield "native", ["--recipe", "native"], Recipe.named("native", config)
        for name in "q8", "q3", "q2":
            yield name, ["--recipe", name], Recipe.named(name, config)
        if plan.slots and plan.budget.gpu and plan.footprint.ranks == 1:
            mac = f"{round(plan.budget.physical / 2**30)}GB"
            with suppress(ResourceError):  # nothing may fit
                if (fitted := best_fit(self.catalog, mac)).name == "mixed":
                    yield f"fit {mac}", ["--fit", mac], fitted
        for bits in DENSE_BITS:
            yield f"dense {bits}", ["--dense-bits", str(bits)], Recipe.named("native", config, dense_bits=bits)

    def _choice(self, name: str, plan: Plan, command: str, assumes: str = "", link: str = "jaccl") -> Choice:
        disk = plan.footprint.ranks * plan.footprint.files
        speed = Ceiling.of(plan, self.ssd, link=link).tokens_per_second
        return Choice(name, disk, plan.mode, speed, _UNCHANGED, command, assumes)


def _weight_bytes(sizes: Footprint) -> int:
    """The bytes of the weights that a recipe can change, on all ranks together."""
    return (sizes.backbone.total + sizes.drafter.experts) * sizes.ranks


def link_assumption(plan: Plan, link: str = "jaccl") -> str:
    """What a projection for several Macs assumes of the link between them."""
    sums = 2 * len(plan.footprint.config.layers)
    cable = "RDMA over Thunderbolt 5" if link == "jaccl" else "TCP over Thunderbolt"
    return f"assumes {1000 * LINK_SECONDS[link]:.1f} ms for each of a token's {sums} exchanges, with {cable}"

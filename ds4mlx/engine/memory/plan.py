"""What goes in memory and what stays on disk. `ds4mlx plan` shows it, and `load` follows it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal

import numpy as np

from ds4mlx.engine.memory.budget import Budget, gigabytes
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.state.prefix_cache import MEMORY_BYTES
from ds4mlx.errors import InputError, ResourceError

LAYERWISE_TOKENS = 36_864
"""Positions that share one reading of each layer's experts: a 32K prompt, with its system prompt."""

# Hit rates that others have published for V4.1-Flash, by the share of its experts that is in the pool.
_SHARES = (0, 0.133, 0.293, 0.345, 1)
_HITS = (0, 0.70, 0.865, 0.92, 1)
_SHORTEST_DEFAULT = 8192
_DRAFTING_SHARE = 0.25  # below it, a block of drafts misses too many experts to pay


@dataclass(frozen=True)
class Plan:
    footprint: Footprint
    budget: Budget
    context: int
    drafter: Literal["resident", "streamed", "dropped", "none"]
    slots: int = 0  # of the pool; none if the experts are resident

    @property
    def mode(self) -> Literal["resident", "streamed"]:
        return "streamed" if self.slots else "resident"

    @property
    def experts(self) -> tuple[int, int]:
        """The number and the bytes of the experts that share the pool."""
        stacks = [self.footprint.backbone, *[self.footprint.drafter] * (self.drafter == "streamed")]
        return sum(stack.count for stack in stacks), sum(stack.experts for stack in stacks)

    @property
    def items(self) -> dict[str, int]:
        """All that takes memory, in bytes."""
        sizes = self.footprint
        (count, nbytes) = self.experts
        return {
            "dense": sizes.backbone.dense,
            "experts": nbytes * self.slots // count if self.slots else nbytes,
            "drafter": {"resident": sizes.drafter.total, "streamed": sizes.drafter.dense}.get(self.drafter, 0),
            "cache": sizes.cache(self.context),
            "prefixes": min(MEMORY_BYTES, self.budget.bytes // 50, 2 * sizes.cache(self.context)),
            "scratch": sizes.scratch(self.context, LAYERWISE_TOKENS if self.slots else 0, self.budget.gpu),
            "runtime": sizes.runtime,
        }

    @property
    def total(self) -> int:
        return sum(self.items.values())

    @property
    def fits(self) -> bool:
        return self.total <= self.budget.bytes and self.slots * self.footprint.backbone.largest <= self.budget.buffer

    @property
    def hit_rate(self) -> float:
        """Projected."""
        return float(np.interp(self.slots / self.experts[0], _SHARES, _HITS)) if self.slots else 1.0

    def filled(self) -> Plan:
        """With as many slots as fit, or else the fewest that can run."""
        (count, nbytes) = self.experts
        sizes = self.footprint
        room = self.budget.bytes - sum(size for name, size in replace(self, slots=1).items.items() if name != "experts")
        most = min(count, room * count // nbytes, self.budget.buffer // sizes.backbone.largest)
        return replace(self, slots=max(most, least_slots(sizes)))


def make_plan(sizes: Footprint, budget: Budget, context: int | None = None, slots: int | None = None) -> Plan:
    """The fastest plan that fits. Raises ResourceError, saying what would, if there is none.

    The default context is the model's longest, halved as often as it takes to leave room for a layer's experts.
    """
    longest = sizes.config.max_position_embeddings
    if context is not None:
        if not (isinstance(context, Integral) and 2 <= context <= longest):
            raise InputError(f"context must be a whole number from 2 to this model's {longest:,}, not {context!r}.")
        return _plan_for(sizes, budget, int(context), slots)
    while longest > _SHORTEST_DEFAULT:
        with suppress(ResourceError):
            plan = _plan_for(sizes, budget, longest, slots)
            if slots or not 0 < plan.slots < sizes.config.layers[0].experts // sizes.ranks:
                return plan
        longest //= 2
    return _plan_for(sizes, budget, longest, slots)


def _plan_for(sizes: Footprint, budget: Budget, context: int, slots: int | None) -> Plan:
    drafts = sizes.config.draft is not None
    resident, streamed = (Plan(sizes, budget, context, way if drafts else "none") for way in ("resident", "streamed"))
    bare = replace(resident, drafter="dropped" if drafts else "none")
    if slots is not None:
        if isinstance(slots, bool) or not isinstance(slots, Integral) or slots < least_slots(sizes):
            raise InputError(
                f"expert_slots must be a whole number from {least_slots(sizes)} up, which is what one token needs in "
                f"a layer, not {slots!r}."
            )
        plans = [replace(plan, slots=min(int(slots), plan.experts[0])) for plan in (streamed, bare)]
    else:
        streamed = streamed.filled()
        plans = [resident, bare, *[streamed] * (streamed.slots >= _DRAFTING_SHARE * streamed.experts[0]), bare.filled()]
    if plan := next((plan for plan in plans if plan.fits), None):
        return plan
    raise ResourceError(_refusal(plans[-1], asked=slots is not None))


def least_slots(sizes: Footprint) -> int:
    stages = sizes.config.draft.stages if sizes.config.draft else ()
    return max(layer.experts_per_token for layer in (*sizes.config.layers, *stages))


def advice(plan: Plan) -> str | None:
    """What raising the GPU's limit would bring, if the user has asked for more or if it makes the model resident."""
    budget = plan.budget
    how = "macOS allows the GPU more, until the next restart, after `{}`."
    if budget.asked:
        given = (
            f"The budget of {gigabytes(budget.asked)} is cut to the {gigabytes(budget.bytes)} that this machine gives."
        )
        return f"{given} {how.format(budget.sysctl(budget.asked))}" if budget.raisable > budget.bytes else given
    whole = replace(plan, slots=0, drafter="none", budget=replace(budget, bytes=budget.raisable))
    if plan.slots and budget.bytes < whole.total <= budget.raisable:
        return f"With {gigabytes(whole.total)}, all experts would be resident. {how.format(budget.sysctl(whole.total))}"
    return None


def _refusal(plan: Plan, asked: bool) -> str:
    budget = plan.budget
    items = ", ".join(f"{name} {gigabytes(size)}" for name, size in plan.items.items() if size)
    larger = replace(plan, budget=replace(budget, bytes=2 * plan.total))  # whose prefix cache is larger too
    remedies = [f"a memory of {gigabytes(larger.total + 0.05 * (1e9 if larger.total >= 1e9 else 1e6))}"]
    if asked and (fewer := plan.filled()).fits:
        remedies.append(f"{fewer.slots:,} expert slots")
    shorter = (replace(plan, context=plan.context >> halvings) for halvings in range(1, plan.context.bit_length() - 8))
    if fitting := next((other for other in shorter if other.fits), None):
        remedies.append(f"a context of {fitting.context:,}")
    if plan.total <= budget.bytes:
        return f"A pool of {plan.slots:,} experts exceeds this machine's largest buffer. It fits {remedies[-1]}."
    return (
        f"With {plan.slots:,} expert slots and a context of {plan.context:,}, this model needs {gigabytes(plan.total)} "
        f"({items}), and the budget is {gigabytes(budget.bytes)}. It would fit with {', or with '.join(remedies)}."
    )

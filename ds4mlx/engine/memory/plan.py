"""What goes in memory and what stays on disk. `ds4mlx plan` shows it, and `load` follows it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ds4mlx.engine.memory.budget import Budget
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.memory.scratch import Compute, scratch_bytes
from ds4mlx.engine.runner import chunk_rows
from ds4mlx.engine.store.prefix_cache import MEMORY_BYTES
from ds4mlx.errors import InputError, ResourceError
from ds4mlx.offload.cache import SHORT_PROMPT_TOKENS
from ds4mlx.offload.manager import SpareMemory
from ds4mlx.units import format_bytes

LAYERWISE_TOKENS = 36_864
"""Positions that share one reading of each layer's experts: a 32K prompt, with its system prompt."""

SHORT_CONTEXT = 131_072
"""Up to this length, a context leaves the expert cache all of the slots that it has while decoding."""

# An LRU cache's hit rate by its number of slots, on a public trace of V4.1-Flash's routing among 15,360 experts.
TRACED_SLOTS = (0, 240, 480, 1000, 2000, 3000, 4000, 4500, 5000, 6000, 8000, 15_360)
TRACED_HITS = (0, 0.33, 0.46, 0.585, 0.723, 0.805, 0.855, 0.875, 0.891, 0.917, 0.954, 1)
_DRAFTING_SHARE = 0.25  # below it, a block of drafts misses too many experts to pay

# How far the defaults give way to keep the experts resident.
_SMALLEST_CHUNK = 1024
_SHORTEST_CONTEXT = 8192
_SHORTEST_DRAFTED_CONTEXT = 131_072  # below it, the drafter goes before the context does


@dataclass(frozen=True)
class Plan:
    """How one model uses one budget: where its experts and its drafter are, and the context that it has room for."""

    footprint: Footprint
    budget: Budget
    context: int
    prefill_chunk: int
    drafter: Literal["resident", "streamed", "dropped", "none"]
    slots: int = 0  # of the expert cache while decoding; none if the experts are resident
    borrowed_slots: int = 0  # those of them that lie in the memory for long prompts and long contexts
    compute: Compute = Compute()  # noqa: RUF009 (a tuple)
    keeps_tower: bool = False  # in memory from the first image on; otherwise each image reads it, a block at a time

    @property
    def mode(self) -> Literal["resident", "streamed"]:
        return "streamed" if self.slots else "resident"

    @property
    def experts(self) -> tuple[int, int]:
        """The number and the bytes of the experts that share the expert cache."""
        stacks = [self.footprint.backbone]
        if self.drafter == "streamed":
            stacks.append(self.footprint.drafter)
        return sum(stack.count for stack in stacks), sum(stack.experts for stack in stacks)

    @property
    def prefill_slots(self) -> int:
        """The slots that the expert cache keeps during a long prompt."""
        return self.slots - self.borrowed_slots

    @property
    def spare(self) -> SpareMemory:
        """The memory of the borrowed slots, and what makes the expert cache give it back."""
        count, nbytes = self.experts
        state_bytes = self._short_cache_bytes + self.items["prefixes"]
        borrowed = math.ceil(nbytes * self.borrowed_slots / count)
        return SpareMemory(borrowed, state_bytes, self.footprint.per_token)

    @property
    def items(self) -> dict[str, int]:
        """All that takes memory during a long prompt, in bytes. While decoding, experts take some of the rest."""
        sizes = self.footprint
        count, nbytes = self.experts
        layerwise = LAYERWISE_TOKENS if self.slots else 0
        return {
            "dense": sizes.backbone.dense - sizes.embedding if self.slots else sizes.backbone.dense,
            "experts": nbytes * self.prefill_slots // count if self.slots else nbytes,
            "drafter": {"resident": sizes.drafter.total, "streamed": sizes.drafter.dense}.get(self.drafter, 0),
            "vision": sizes.tower * self.compute.itemsize // 2 if self.keeps_tower else 0,
            "cache": sizes.cache(self.context),
            "prefixes": min(MEMORY_BYTES, self.budget.bytes // 50, 2 * sizes.cache(self.context)),
            "scratch": scratch_bytes(sizes.config, self.context, self.prefill_chunk, layerwise, self.compute),
            "runtime": sizes.runtime,
        }

    @property
    def total(self) -> int:
        return sum(self.items.values())

    @property
    def fits(self) -> bool:
        largest_array = self.prefill_slots * self.footprint.backbone.largest
        return self.total <= self.budget.bytes and largest_array <= self.budget.buffer

    @property
    def hit_rate(self) -> float:
        """The projected share of a token's experts that are in memory when it needs them."""
        if not self.slots:
            return 1.0
        return float(np.interp(self.slots * TRACED_SLOTS[-1] / self.experts[0], TRACED_SLOTS, TRACED_HITS))

    def filled(self, slots: int | None = None) -> Plan:
        """This plan with `slots` or, by default, with as many as fit or else the fewest that can run.

        It borrows only those for which the budget has no other room.
        """
        count, nbytes = self.experts
        sizes = self.footprint
        least = least_slots(sizes)
        others = replace(self, slots=1, borrowed_slots=0).items | {"experts": 0}
        per_buffer = self.budget.buffer // sizes.backbone.largest
        room = min((self.budget.bytes - sum(others.values())) * count // nbytes, per_buffer)
        short_chunk = min(self.prefill_chunk, SHORT_PROMPT_TOKENS)
        short_scratch = scratch_bytes(sizes.config, self.context, short_chunk, SHORT_PROMPT_TOKENS, self.compute)
        spare_bytes = others["scratch"] - short_scratch + others["cache"] - self._short_cache_bytes
        spare = min(spare_bytes * count // nbytes, per_buffer)
        if min(room, spare) < least:
            spare = 0
        own = max(room, least)
        slots = min(count, own + spare if slots is None else slots)
        return replace(self, slots=slots, borrowed_slots=min(spare, max(0, slots - own)))

    @property
    def _short_cache_bytes(self) -> int:
        """A session with a short context, and room for a copy of it."""
        return self.footprint.cache(min(self.context, 2 * SHORT_CONTEXT))

    def with_tower(self) -> Plan:
        """This plan with a resident vision tower, if that fits in what text leaves unused."""
        kept = replace(self, keeps_tower=bool(self.footprint.tower))
        return kept if kept.fits else self

    def without_drafter(self) -> Plan:
        return replace(self, drafter="dropped" if self.footprint.config.draft else "none")


def full_plan(sizes: Footprint, budget: Budget) -> Plan:
    """The plan that gives up nothing, whether or not it fits: all is resident, with the longest context."""
    config = sizes.config
    drafter: Literal["resident", "none"] = "resident" if config.draft else "none"
    return Plan(sizes, budget, config.max_position_embeddings, chunk_rows(budget.gpu), drafter)


def make_plan(
    sizes: Footprint,
    budget: Budget,
    context: int | None = None,
    expert_slots: int | None = None,
    *,
    prefill_chunk: int | None = None,
    kernels: str = "auto",
    dtype: str = "bfloat16",
) -> Plan:
    """The fastest plan that fits, for `load`'s options. Raises ResourceError, saying what would, if there is none."""
    full = full_plan(sizes, budget)
    # A CPU has no kernels, and multiplies in float32.
    full = replace(full, compute=Compute(kernels == "ops" or not budget.gpu, dtype == "float32" or not budget.gpu))
    if context is not None and not 2 <= context <= full.context:
        raise InputError(f"context must be a whole number from 2 to this model's {full.context:,}, not {context}.")
    if expert_slots is not None and expert_slots < least_slots(sizes):
        raise InputError(
            f"expert_slots must be a whole number from {least_slots(sizes)} up, which is what one token needs in a "
            f"layer, not {expert_slots}."
        )
    contexts = [context] if context else _halvings(full.context, _SHORTEST_CONTEXT)
    chunks = [prefill_chunk] if prefill_chunk else _halvings(full.prefill_chunk, _SMALLEST_CHUNK)
    if expert_slots is None:
        for plan in _resident_plans(full, contexts, chunks):
            if plan.fits:
                return plan.with_tower()

    # The context gives way only to make room for one layer's experts, which prefill reads together.
    layer = 0 if expert_slots else sizes.config.layers[0].experts // sizes.ranks
    plans = [
        _streamed_plan(replace(full, context=length, prefill_chunk=chunk), expert_slots)
        for length in contexts
        for chunk in chunks
    ]
    if fitting := [plan for plan in plans if plan.fits]:
        return next((plan for plan in fitting if plan.prefill_slots >= layer), fitting[-1]).with_tower()
    raise ResourceError(_refusal(plans[-1], slots_asked=expert_slots is not None))


def least_slots(sizes: Footprint) -> int:
    """The experts that one token needs in one layer."""
    stages = sizes.config.draft.stages if sizes.config.draft else ()
    return max(layer.experts_per_token for layer in (*sizes.config.layers, *stages))


def _resident_plans(full: Plan, contexts: list[int], chunks: list[int]) -> Iterator[Plan]:
    """The plans that stream nothing, from the best to the smallest. The chunk shrinks first: it costs only speed."""
    drafted = [length for length in contexts if length >= min(contexts[0], _SHORTEST_DRAFTED_CONTEXT)]
    for plan, lengths in (full, drafted), (full.without_drafter(), contexts):
        for length in lengths:
            for chunk in chunks:
                yield replace(plan, context=length, prefill_chunk=chunk)


def _streamed_plan(plan: Plan, slots: int | None) -> Plan:
    """`plan` with an expert cache of `slots`, or else the largest that fits, and with the drafter if that pays."""
    if plan.drafter != "none":
        drafted = replace(plan, drafter="streamed").filled(slots)
        if drafted.fits and (slots is not None or drafted.slots >= _DRAFTING_SHARE * drafted.experts[0]):
            return drafted
    return plan.without_drafter().filled(slots)


def _halvings(largest: int, floor: int) -> list[int]:
    """`largest`, halved again and again until it is at or under `floor`."""
    sizes = [largest]
    while sizes[-1] > floor:
        sizes.append(sizes[-1] // 2)
    return sizes


def _refusal(plan: Plan, slots_asked: bool) -> str:
    budget = plan.budget
    items = ", ".join(f"{name} {format_bytes(size)}" for name, size in plan.items.items() if size)
    larger = replace(plan, budget=replace(budget, bytes=2 * plan.total))  # whose prefix cache is larger too
    remedies = [f"a memory of {format_bytes(larger.total, round_up=True)}"]
    if slots_asked and (fewer := plan.filled()).fits:
        remedies.append(f"{fewer.slots:,} expert slots")
    if plan.total <= budget.bytes:
        return f"A cache of {plan.slots:,} experts exceeds this machine's largest buffer. It fits {remedies[-1]}."
    for chunk in _halvings(plan.prefill_chunk, 256):
        if replace(plan, prefill_chunk=chunk).fits:
            remedies.append(f"a prefill chunk of {chunk:,}")
            break
    for context in _halvings(plan.context, 512):
        if replace(plan, context=context).fits:
            remedies.append(f"a context of {context:,}")
            break
    return (
        f"With {plan.slots:,} expert slots and a context of {plan.context:,}, this model needs "
        f"{format_bytes(plan.total, round_up=True)} ({items}), and the budget is {format_bytes(budget.bytes)}. "
        f"It would fit with {', or with '.join(remedies)}."
    )


def advice(plan: Plan, context_asked: bool = False) -> str | None:
    """What the budget has cost this plan that a user would not expect, and how to get it back. None if nothing."""
    budget = plan.budget
    full = replace(full_plan(plan.footprint, replace(budget, bytes=budget.raisable)), compute=plan.compute)
    if context_asked:
        full = replace(full, context=plan.context)
    bare = full.without_drafter()
    if budget.asked:
        wanted = budget.asked
        text = f"The budget of {format_bytes(wanted)} is cut to {budget.description}."
    elif plan.slots and budget.bytes < (least := _smallest(bare, context_asked).total) <= budget.raisable:
        wanted = bare.total
        text = (
            f"The experts are streamed: to be resident they need {format_bytes(least, round_up=True)} even without "
            f"the drafter, and a model may take {budget.description}."
        )
    elif not plan.slots and plan.context < full.context:
        wanted = full.total
        dropped = " and the drafter is left out" if plan.drafter == "dropped" else ""
        text = f"To keep all experts resident, the context is {plan.context:,} tokens{dropped}."
    else:
        return None
    if budget.raisable > budget.bytes:
        text += f" macOS allows the GPU more, until the next restart, after `{budget.sysctl(wanted)}`."
    return text


def _smallest(plan: Plan, keep_context: bool) -> Plan:
    """`plan` with its defaults cut as far as `make_plan` cuts them."""
    context = plan.context if keep_context else _halvings(plan.context, _SHORTEST_CONTEXT)[-1]
    return replace(plan, context=context, prefill_chunk=_halvings(plan.prefill_chunk, _SMALLEST_CHUNK)[-1])

"""The memory that this user's other ds4mlx processes have planned for, which a new load must leave to them."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from ds4mlx import processes
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.engine.memory.plan import Plan
from ds4mlx.errors import ResourceError
from ds4mlx.processes import Process
from ds4mlx.units import format_bytes

SMALLEST_CLAIM = 2_000_000_000
"""Bytes. A toy such as the demo fits in what any budget leaves over, and writes no record."""

_TURN_SECONDS = 5  # how long to wait for another load to finish planning

log = logging.getLogger("ds4mlx")


@contextmanager
def claiming(model: str, budget: Budget, plan_within: Callable[[Budget], Plan]) -> Iterator[Plan]:
    """The plan for `budget`, or for what other processes have left of it. Later loads respect it during the block.

    A server that would exit after an idle time, and is idle now, is ended if it holds memory that the plan needs.
    """
    plan = plan_within(budget)
    if plan.total < SMALLEST_CLAIM:
        yield plan
        return
    for holder in _holders():
        is_in_the_way = plan.total > _left_by(_holders(), budget)
        if is_in_the_way and holder.idle_minutes is not None and processes.stop_if_idle(holder):
            log.warning("Ended the idle server of %s, to make room.", holder.model)
    with processes.Registration() as registration:
        with processes.taking_turns(processes.registry_folder() / "planning", wait=_TURN_SECONDS):
            plan = _beside(_holders(), plan, plan_within)
            with suppress(OSError):  # a full or read-only disk must not keep a model from loading
                registration.update(model=model, memory=plan.total)
        yield plan


def _holders() -> list[Process]:
    """The other processes that hold a model. A program that loads two divides its memory itself."""
    return [process for process in processes.running() if process.memory and process.pid != os.getpid()]


def _left_by(holders: list[Process], budget: Budget) -> int:
    return max((budget.working_set or budget.physical) - sum(holder.memory for holder in holders), 0)


def _beside(holders: list[Process], plan: Plan, plan_within: Callable[[Budget], Plan]) -> Plan:
    """`plan` if it fits beside the holders, or else a smaller one."""
    left = _left_by(holders, plan.budget)
    if not holders or plan.total <= left:
        return plan
    held = " and ".join(
        f"`{holder.command}` (process {holder.pid}) holds {format_bytes(holder.memory)} for {holder.model}"
        for holder in holders
    )
    remedy = "End that first."
    if any(holder.url for holder in holders):
        remedy = "`ds4mlx stop` ends a server. Commands share one whose settings satisfy their flags."
    try:
        plan = plan_within(replace(plan.budget, bytes=left, asked=0))
    except ResourceError as error:
        raise ResourceError(
            f"{held}, and this model does not fit in the {format_bytes(left)} that is left. {remedy}"
        ) from error
    log.warning("%s, so this model makes do with %s. %s", held, format_bytes(left), remedy)
    return plan

"""The memory that this user's other ds4mlx processes have planned for, which a new load must leave to them."""

from __future__ import annotations

import fcntl
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ds4mlx.engine.memory.budget import Budget
from ds4mlx.engine.memory.plan import Plan
from ds4mlx.errors import ResourceError
from ds4mlx.folders import cache_folder
from ds4mlx.records import live_records, locked, publishing
from ds4mlx.units import format_bytes

SMALLEST_CLAIM = 2_000_000_000
"""Bytes. A toy such as the demo fits in what any budget leaves over, and writes no record."""

_VERSION = 1


@dataclass(frozen=True)
class Claim:
    """One loaded model, and the process that has it."""

    pid: int
    command: str
    model: str
    bytes: int

    def __str__(self) -> str:
        return f"`{self.command}` (process {self.pid}) holds {format_bytes(self.bytes)} for {self.model}"


@contextmanager
def claiming(model: str, budget: Budget, plan_within: Callable[[Budget], Plan]) -> Iterator[Plan]:
    """The plan for `budget`, or for what other processes have left of it. Later loads respect it during the block."""
    plan = plan_within(budget)
    if plan.total < SMALLEST_CLAIM:
        yield plan
        return
    folder = cache_folder() / "memory"
    with ExitStack() as held:
        with ExitStack() as turn:
            with suppress(OSError):  # a full or read-only disk must not keep a model from loading
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                turn.enter_context(locked(folder, fcntl.LOCK_EX))  # or two loads could take the same memory
            plan = _beside(_other_claims(folder), plan, plan_within)
            with suppress(OSError):
                publish = held.enter_context(publishing(folder))
                publish({"version": _VERSION, "claim": asdict(Claim(os.getpid(), _command(), model, plan.total))})
        yield plan


def _beside(others: list[Claim], plan: Plan, plan_within: Callable[[Budget], Plan]) -> Plan:
    budget = plan.budget
    left = max((budget.working_set or budget.physical) - sum(claim.bytes for claim in others), 0)
    if not others or plan.total <= left:
        return plan
    holders = " and ".join(map(str, others))
    remedy = "End that first."
    if any(claim.command == "ds4mlx serve" for claim in others):
        remedy = "`ds4mlx stop` ends a server; `chat` and `generate` share its model if they get no loading flag."
    try:
        plan = plan_within(replace(budget, bytes=left, asked=0))
    except ResourceError as error:
        raise ResourceError(
            f"{holders}, and this model does not fit in the {format_bytes(left)} that is left. {remedy}"
        ) from error
    logging.getLogger("ds4mlx").warning("%s, so this model makes do with %s. %s", holders, format_bytes(left), remedy)
    return plan


def _other_claims(folder: Path) -> list[Claim]:
    """A program that loads two models divides its memory itself."""
    claims = []
    for record in live_records(folder):
        with suppress(TypeError, KeyError):
            if record["version"] == _VERSION:
                claims.append(Claim(**record["claim"]))
    return [claim for claim in claims if claim.pid != os.getpid()]


def _command() -> str:
    """What the user knows this process as. Its other arguments may be private."""
    program = Path(sys.argv[0] if sys.argv else "")
    if program.name == "ds4mlx" or program.match("ds4mlx/__main__.py"):
        return " ".join(["ds4mlx", *sys.argv[1:2]])
    return program.name if program.is_file() else "python"

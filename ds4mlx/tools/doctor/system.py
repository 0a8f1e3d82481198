"""The facts at the head of a report: versions, the machine, and how a model is loaded on it."""

import platform
from importlib.metadata import version

from ds4mlx.engine import machine
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.engine.memory.plan import Plan
from ds4mlx.units import format_bytes


def describe() -> dict[str, str]:
    machine.configure_mlx()
    budget = Budget.here()
    return {
        **{name: version(name) for name in ("ds4mlx", "mlx")},
        "python": platform.python_version(),
        "system": _system(),
        "chip": budget.chip or f"{platform.machine()}, no Metal",
        "memory": f"{format_bytes(budget.physical)}, of which a model may take {format_bytes(budget.bytes)}",
    }


def _system() -> str:
    if macos := platform.mac_ver()[0]:
        return f"macOS {macos}"
    return f"{platform.system()} {platform.release()}"


def describe_plan(plan: Plan) -> dict[str, str]:
    """The model goes by its shape and size, because its folder's name may be private."""
    config = plan.footprint.config
    experts = f"streamed through {plan.slots:,} slots" if plan.slots else "resident"
    return {
        "model": f"{config.model_type}, {len(config.layers)} layers, {format_bytes(plan.footprint.files)}",
        "plan": (
            f"{format_bytes(plan.total)}; experts {experts}; drafter {plan.drafter}; context {plan.context:,}; "
            f"prefill chunk {plan.prefill_chunk:,}"
        ),
    }

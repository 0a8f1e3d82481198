"""`ds4mlx plan`: how a model would fit, and the other ways to run it."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from ds4mlx.cli.options import DEMO, RELEASE, add_memory_arguments, named_model, path
from ds4mlx.cli.ui.wording import counted
from ds4mlx.errors import InputError
from ds4mlx.units import format_bytes

if TYPE_CHECKING:
    from ds4mlx.engine.memory.budget import Budget
    from ds4mlx.engine.memory.footprint import Footprint
    from ds4mlx.engine.memory.plan import Plan
    from ds4mlx.engine.memory.roofline import Ceiling
    from ds4mlx.tools.advisor import Choice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=f"a folder, a Hub id or '{DEMO}'; default: {RELEASE}")
    add("--model", dest="model_flag", metavar="MODEL", help="the same as MODEL")
    add_memory_arguments(add)
    add("--mac", metavar="SIZE", help="plan for another Mac, such as 128GB or 'M5 Ultra 256GB'")
    add("--disk-speed", type=_disk_speed, metavar="SPEED", help="such as 3GB/s; by default measured, or else assumed")
    add("--ranks", type=int, default=1, metavar="N", help="plan for each of N Macs that share the model")
    add("--revision", help="a branch, tag or commit of a Hub id")
    add("--download-dir", type=path, metavar="FOLDER", help="where models from the Hub are kept")
    add("--json", action="store_true", help="print the plan as JSON, with sizes in bytes")


def plan_of(name: str, args: argparse.Namespace, budget: Budget, **compute: str) -> Plan:
    """The plan for a model as a command line names it, from its headers. `compute` is `kernels` and `dtype`."""
    from ds4mlx import hub
    from ds4mlx.engine.memory.footprint import Footprint

    catalog = hub.catalog(hub.ModelRef(name, args.revision, args.download_dir))
    return _planner(args, budget, **compute)(Footprint.of(catalog))


def _planner(args: argparse.Namespace, budget: Budget, **compute: Any) -> Callable[[Footprint], Plan]:
    from ds4mlx.engine.memory.plan import make_plan

    options = {"context": args.context, "expert_slots": args.expert_slots, "prefill_chunk": args.prefill_chunk}
    return partial(make_plan, budget=budget, **options, **compute)


def run(args: argparse.Namespace) -> None:
    from ds4mlx import hub
    from ds4mlx.cli.ui.display import print_json
    from ds4mlx.engine.memory.budget import Budget
    from ds4mlx.engine.memory.footprint import Footprint
    from ds4mlx.engine.memory.plan import advice
    from ds4mlx.engine.memory.roofline import Ceiling
    from ds4mlx.tools.advisor import Advisor, measure_disk

    if args.mac and args.memory:
        raise InputError("--mac sets the budget itself. Leave out either it or --memory.")
    budget = Budget.of_mac(args.mac) if args.mac else Budget.supposed(args.memory)
    name = named_model(args) or RELEASE
    catalog = hub.catalog(hub.ModelRef(name, args.revision, args.download_dir))
    planner = _planner(args, budget)
    plan = planner(Footprint.of(catalog, args.ranks))
    measured = measure_disk(catalog) if plan.slots and not (args.mac or args.disk_speed) else None
    ceiling = Ceiling.of(plan, args.disk_speed or measured)
    model = f"{name}@{args.revision}" if args.revision and "@" not in name else name
    choices = Advisor(catalog, model, planner, ceiling.ssd).choices(plan)
    notice = advice(plan, args.context is not None)
    if args.memory and budget.bytes > (given := Budget.here(args.memory).bytes):
        print(f"ds4mlx: This plan is for a larger Mac. This machine would give {format_bytes(given)}.", file=sys.stderr)
    ssd_is = "measured" if measured else "given" if args.disk_speed else "assumed"
    if not args.json:
        _report_memory(name, plan, notice)
        _report_choices(plan, ceiling, ssd_is, choices)
        return
    report = {
        "model": name,
        "mode": plan.mode,
        "drafter": plan.drafter,
        "expert_slots": plan.slots or None,
        "ranks": args.ranks,
        "context": plan.context,
        "budget": budget.bytes,
        "total": plan.total,
        "prefill_chunk": plan.prefill_chunk,
        "working_set": budget.working_set or None,
        "memory": plan.items,
        "on_disk": _on_disk(plan),
        "disk": plan.footprint.files,
        "projected_ceiling": asdict(ceiling) | {"ssd_is": ssd_is},
        "advice": notice,
        "choices": [asdict(choice) for choice in choices],
    }
    print_json(report)


def _disk_speed(text: str) -> float:
    if not (match := re.fullmatch(r"\s*(\d*\.?\d+)\s*(?:([GM])B?(?:/s|ps)?)?\s*", text, re.IGNORECASE)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a speed. Write it like 3GB/s or 900MB/s")
    if re.search(r"b(ps|/s)", text) and not text.islower():
        raise argparse.ArgumentTypeError(f"{text!r} is in bits. Give the disk's speed in bytes, like 3GB/s")
    speed = float(match[1]) * (1e6 if match[2] in ("M", "m") else 1e9)
    if not 1e6 <= speed <= 1e11:
        raise argparse.ArgumentTypeError(f"no disk reads {format_bytes(speed)}/s. Write it like 3GB/s or 900MB/s")
    return speed


def _on_disk(plan: Plan) -> dict[str, int]:
    return {"engram": plan.footprint.tables, "experts": plan.experts[1] if plan.slots else 0}


def _report_memory(name: str, plan: Plan, notice: str | None) -> None:
    from ds4mlx.cli.ui.display import console, table
    from ds4mlx.cli.ui.wording import printable

    sizes = plan.footprint
    items = plan.items
    count = plan.experts[0]
    drafter = {
        "resident": "resident",
        "streamed": "its experts are streamed too",
        "dropped": f"dropped: its {format_bytes(sizes.drafter.total)} are worth more to the main model",
        "none": "this model has none",
    }
    tower = "from the first image on" if plan.keeps_tower else f"each image reads its {format_bytes(sizes.tower)}"
    working_set = plan.budget.working_set
    share = f", and {plan.total / working_set:.0%} of the GPU's working set" if working_set else ""
    rows = [
        ("Dense weights", format_bytes(items["dense"]), ""),
        (
            "Routed experts",
            format_bytes(items["experts"]),
            f"{plan.slots:,} slots for {count:,}" if plan.slots else f"all {count:,}",
        ),
        ("Drafter", format_bytes(items["drafter"]), drafter[plan.drafter]),
        ("Vision tower", format_bytes(items["vision"]), tower if sizes.tower else "this model has none"),
        ("Cache", format_bytes(items["cache"]), f"for {counted(plan.context, 'token')}"),
        ("Prefix cache", format_bytes(items["prefixes"]), "earlier conversations"),
        ("Scratch", format_bytes(items["scratch"]), f"for prefill chunks of {counted(plan.prefill_chunk, 'token')}"),
        ("Runtime", format_bytes(items["runtime"]), "Python and the tokenizer"),
        ("Total", format_bytes(plan.total), f"of a budget of {format_bytes(plan.budget.bytes)}{share}"),
    ]
    labels = {"engram": "Engram tables", "experts": "routed experts"}
    staying = " and ".join(
        f"{labels[key]} ({format_bytes(nbytes)})" for key, nbytes in _on_disk(plan).items() if nbytes
    )
    each = f", on each of {sizes.ranks} ranks" if sizes.ranks > 1 else ""
    out = console()
    out.print(f"{printable(name)}: experts {plan.mode}{each}\n", style="bold", soft_wrap=True)
    out.print(table(("In memory", "", ""), rows, right=[1]))
    out.print(f"\nDisk: {format_bytes(sizes.files)}." + (f" Read from there as needed: {staying}." if staying else ""))
    if notice:
        out.print(notice, style="yellow", soft_wrap=True)


def _report_choices(plan: Plan, ceiling: Ceiling, ssd_is: str, choices: list[Choice]) -> None:
    from ds4mlx.cli.ui.display import console, table
    from ds4mlx.cli.ui.wording import printable
    from ds4mlx.tools.advisor import SECOND_DISK

    assumed = f"{format_bytes(ceiling.bytes_per_token)} a token at a sustained {format_bytes(ceiling.bandwidth)}/s"
    assumed += f" ({ceiling.chip})"
    if plan.slots:
        assumed += f", {ceiling.hit_rate:.0%} expert hits and a disk of {format_bytes(ceiling.ssd)}/s ({ssd_is})"
    out = console()
    out.print(
        f"Projected ceiling: {ceiling.tokens_per_second:,.1f} tokens a second without drafts, from {assumed}. "
        "Real runs are slower.\n"
    )
    rows = [(c.name, format_bytes(c.disk), c.mode, f"{c.tokens_per_second:,.1f}", c.quality) for c in choices]
    out.print(table(("Choice", "Disk", "Experts", "Ceiling", "Quality"), rows, right=[1, 3]))
    out.print()
    width = max(len(choice.name) for choice in choices)
    for choice in choices:  # not in the table, which wraps: people copy these
        out.print(printable(f"{choice.name:<{width}}  {choice.command}"), soft_wrap=True)
    out.print()
    if plan.slots:
        out.print(f"COPY is a copy of the model's folder on another disk, taken to read {format_bytes(SECOND_DISK)}/s.")
    out.print("The demo is a toy. `ds4mlx eval OUT --text FILE --against MODEL` measures what a conversion has lost.")

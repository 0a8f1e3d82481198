"""`ds4mlx plan`: how a model would fit, from its headers alone."""

from __future__ import annotations

import argparse
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from ds4mlx.cli.options import DEMO, RELEASE, add_memory_arguments, named_model, path
from ds4mlx.cli.ui.wording import counted
from ds4mlx.errors import InputError
from ds4mlx.units import format_bytes

if TYPE_CHECKING:
    from ds4mlx.engine.memory.budget import Budget
    from ds4mlx.engine.memory.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=f"a folder, a Hub id or '{DEMO}'; default: {RELEASE}")
    add("--model", dest="model_flag", metavar="MODEL", help="the same as MODEL")
    add_memory_arguments(add)
    add("--mac", metavar="SIZE", help="plan for a Mac that has this much memory, such as 128GB")
    add("--ranks", type=int, default=1, metavar="N", help="plan for each of N Macs that share the model")
    add("--revision", help="a branch, tag or commit of a Hub id")
    add("--download-dir", type=path, metavar="FOLDER", help="where models from the Hub are kept")
    add("--json", action="store_true", help="print the plan as JSON, with sizes in bytes")


def plan_of(name: str, args: argparse.Namespace, budget: Budget, ranks: int = 1, **compute: str) -> Plan:
    """The plan for a model as a command line names it, from its headers. `compute` is `kernels` and `dtype`."""
    from ds4mlx import hub
    from ds4mlx.engine.memory.footprint import Footprint
    from ds4mlx.engine.memory.plan import make_plan

    catalog = hub.catalog(hub.DEMO) if name == DEMO else hub.catalog(name, args.revision, args.download_dir)
    sizes = Footprint.of(catalog, ranks)
    return make_plan(sizes, budget, args.context, args.expert_slots, prefill_chunk=args.prefill_chunk, **compute)


def run(args: argparse.Namespace) -> None:
    from ds4mlx.cli.ui.display import print_json
    from ds4mlx.engine.memory.budget import Budget
    from ds4mlx.engine.memory.plan import advice
    from ds4mlx.engine.memory.roofline import Ceiling

    if args.mac and args.memory:
        raise InputError("--mac sets the budget itself. Leave out either it or --memory.")
    budget = Budget.of_mac(args.mac) if args.mac else Budget.supposed(args.memory)
    name = named_model(args) or RELEASE
    plan = plan_of(name, args, budget, args.ranks)
    notice = advice(plan, args.context is not None)
    if args.memory and budget.bytes > (given := Budget.here(args.memory).bytes):
        print(f"ds4mlx: This plan is for a larger Mac. This machine would give {format_bytes(given)}.", file=sys.stderr)
    if not args.json:
        return _report(name, plan, notice)
    report: dict[str, object] = {
        "model": name,
        "mode": plan.mode,
        "drafter": plan.drafter,
        "expert_slots": plan.slots or None,
    }
    report |= {"ranks": args.ranks, "context": plan.context, "budget": budget.bytes, "total": plan.total}
    report |= {"prefill_chunk": plan.prefill_chunk, "working_set": budget.working_set or None}
    report |= {"memory": plan.items, "on_disk": _on_disk(plan), "disk": plan.footprint.files}
    return print_json(report | {"projected_ceiling": asdict(Ceiling.of(plan)), "advice": notice})


def _on_disk(plan: Plan) -> dict[str, int]:
    return {"engram": plan.footprint.tables, "experts": plan.experts[1] if plan.slots else 0}


def _report(name: str, plan: Plan, notice: str | None) -> None:
    from ds4mlx.cli.ui.display import console, table
    from ds4mlx.cli.ui.wording import printable
    from ds4mlx.engine.memory.roofline import Ceiling

    sizes = plan.footprint
    items = plan.items
    count = plan.experts[0]
    ceiling = Ceiling.of(plan)
    drafter = {
        "resident": "resident",
        "streamed": "its experts are streamed too",
        "dropped": f"dropped: its {format_bytes(sizes.drafter.total)} are worth more to the main model",
        "none": "this model has none",
    }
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
    assumed = f"{format_bytes(ceiling.bytes_per_token)} a token at {format_bytes(ceiling.bandwidth)}/s ({ceiling.chip})"
    if plan.slots:
        assumed += f", {ceiling.hit_rate:.0%} expert hits and an SSD of {format_bytes(ceiling.ssd)}/s"
    each = f", on each of {sizes.ranks} ranks" if sizes.ranks > 1 else ""
    out = console()
    out.print(f"{printable(name)}: experts {plan.mode}{each}\n", style="bold", soft_wrap=True)
    out.print(table(("In memory", "", ""), rows, right=[1]))
    out.print(f"\nDisk: {format_bytes(sizes.files)}." + (f" Read from there as needed: {staying}." if staying else ""))
    out.print(
        f"Projected ceiling: {ceiling.tokens_per_second:,.1f} tokens a second without drafts, assuming {assumed}"
        f"{', and no time on the link' if each else ''}. Real runs are slower."
    )
    if notice:
        out.print(notice, style="yellow", soft_wrap=True)

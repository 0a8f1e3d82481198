"""`ds4mlx plan`: how a model would fit, and the other ways to run it."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ds4mlx.cli.options import (
    DEMO,
    RELEASE,
    add_memory_arguments,
    load_options,
    model_help,
    model_ref,
    named_model,
    path,
)
from ds4mlx.cli.ui.report import Column, Report
from ds4mlx.errors import InputError
from ds4mlx.settings import load_settings
from ds4mlx.units import counted, format_bytes

if TYPE_CHECKING:
    from ds4mlx.engine.memory.plan import Plan
    from ds4mlx.engine.memory.roofline import Ceiling
    from ds4mlx.tools.advisor import Choice

_PLAN_OPTIONS = ("context", "expert_slots", "prefill_chunk", "kernels", "dtype")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=model_help(f"the one that `chat` would use, or else {RELEASE}"))
    add("--model", dest="model_flag", metavar="MODEL", help="the same as MODEL")
    add_memory_arguments(add)
    add("--mac", metavar="SIZE", help="plan for another Mac, such as 128GB or 'M5 Ultra 256GB'")
    add("--disk-speed", type=_disk_speed, metavar="SPEED", help="such as 3GB/s; by default measured, or else assumed")
    add("--ranks", type=int, default=1, metavar="N", help="plan for each of N Macs that share the model")
    add("--revision", help="a branch, tag or commit of a Hub id")
    add("--download-dir", type=path, metavar="FOLDER", help="where models from the Hub are kept")
    add("--json", action="store_true", help="print the plan as JSON, with sizes in bytes")


def run(args: argparse.Namespace) -> None:
    from ds4mlx import hub
    from ds4mlx.engine.memory.budget import Budget
    from ds4mlx.engine.memory.footprint import Footprint
    from ds4mlx.engine.memory.plan import advice, make_plan
    from ds4mlx.engine.memory.roofline import Ceiling
    from ds4mlx.tools.advisor import Advisor
    from ds4mlx.tools.disks import can_time_disks, time_disks

    if args.mac and args.memory:
        raise InputError("--mac sets the budget itself. Leave out either it or --memory.")
    ref = model_ref(args)
    if ref.source == DEMO and not named_model(args):
        ref = replace(ref, source=RELEASE)
    settings = {} if args.mac else load_settings(is_demo=ref.source == DEMO)  # they describe this Mac
    options = settings | load_options(args)
    memory = options.get("memory")
    budget = Budget.of_mac(args.mac) if args.mac else Budget.supposed(memory)
    if memory and budget.bytes > (given := Budget.here(memory).bytes):
        print(f"ds4mlx: This plan is for a larger Mac. This machine would give {format_bytes(given)}.", file=sys.stderr)
    catalog = hub.catalog(ref)
    chosen = {name: options[name] for name in _PLAN_OPTIONS if name in options}
    planner: Callable[..., Plan] = partial(make_plan, **chosen)
    plan = planner(Footprint.of(catalog, args.ranks), budget)

    ssd = args.disk_speed
    ssd_is = "given" if ssd else "assumed"
    if plan.slots and not ssd and not args.mac and can_time_disks(catalog):
        ssd = time_disks(catalog).many_misses
        ssd_is = "measured"
    ceiling = Ceiling.of(plan, ssd)
    name = str(ref.source)
    model = f"{name}@{ref.revision}" if ref.revision and "@" not in name else name

    report = Report(args.json)
    _report_memory(report, name, plan, advice(plan, "context" in options))
    _report_speed(report, plan, ceiling, ssd_is)
    _report_choices(report, Advisor(catalog, model, planner, ceiling.ssd).choices(plan))
    report.finish()


def _disk_speed(text: str) -> float:
    if not (match := re.fullmatch(r"\s*(\d*\.?\d+)\s*(?:([GM])B?(?:/s|ps)?)?\s*", text, re.IGNORECASE)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a speed. Write it like 3GB/s or 900MB/s")
    if re.search(r"b(ps|/s)", text) and not text.islower():
        raise argparse.ArgumentTypeError(f"{text!r} is in bits. Give the disk's speed in bytes, like 3GB/s")
    speed = float(match[1]) * (1e6 if match[2] in ("M", "m") else 1e9)
    if not 1e6 <= speed <= 1e11:
        raise argparse.ArgumentTypeError(f"no disk reads {format_bytes(speed)}/s. Write it like 3GB/s or 900MB/s")
    return speed


def _report_memory(report: Report, name: str, plan: Plan, notice: str | None) -> None:
    sizes = plan.footprint
    on_disk = {"engram": sizes.tables, "experts": 0, "embedding": 0}
    if plan.slots:
        on_disk |= {"experts": plan.experts[1], "embedding": sizes.embedding}
    report.fields |= {
        "model": name,
        "mode": plan.mode,
        "drafter": plan.drafter,
        "expert_slots": plan.slots or None,
        "ranks": sizes.ranks,
        "context": plan.context,
        "budget": plan.budget.bytes,
        "total": plan.total,
        "prefill_chunk": plan.prefill_chunk,
        "working_set": plan.budget.working_set or None,
        "memory": plan.items,
        "on_disk": on_disk,
        "disk": sizes.files,
        "advice": notice,
    }
    each = f", on each of {sizes.ranks} ranks" if sizes.ranks > 1 else ""
    report.line(f"{name}: experts {plan.mode}{each}", "bold")
    columns = [
        Column("In memory", "<14", lambda row: row.part),
        Column("", ">7", lambda row: format_bytes(row.nbytes)),
        Column("", "", lambda row: row.note),
    ]
    report.table(None, columns, _memory_rows(plan))
    labels = {"engram": "Engram tables", "experts": "routed experts", "embedding": "embedding"}
    staying = ", ".join(f"{labels[key]} ({format_bytes(nbytes)})" for key, nbytes in on_disk.items() if nbytes)
    report.paragraph(
        f"Disk: {format_bytes(sizes.files)}." + (f" Read from there as needed: {staying}." if staying else "")
    )
    if notice:
        report.line(notice, "yellow")


class _MemoryRow(NamedTuple):
    """One part of a plan's memory."""

    part: str
    nbytes: int
    note: str


def _memory_rows(plan: Plan) -> list[_MemoryRow]:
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
    experts = f"{plan.prefill_slots:,} slots for {count:,}" if plan.slots else f"all {count:,}"
    if plan.borrowed_slots:
        experts += f"; {plan.slots:,} while decoding"
    return [
        _MemoryRow("Dense weights", items["dense"], ""),
        _MemoryRow("Routed experts", items["experts"], experts),
        _MemoryRow("Drafter", items["drafter"], drafter[plan.drafter]),
        _MemoryRow("Vision tower", items["vision"], tower if sizes.tower else "this model has none"),
        _MemoryRow("KV cache", items["cache"], f"for {counted(plan.context, 'token')}"),
        _MemoryRow("Prefix cache", items["prefixes"], "earlier conversations"),
        _MemoryRow("Scratch", items["scratch"], f"for prefill chunks of {counted(plan.prefill_chunk, 'token')}"),
        _MemoryRow("Runtime", items["runtime"], "Python and the tokenizer"),
        _MemoryRow("Total", plan.total, f"of a budget of {format_bytes(plan.budget.bytes)}{share}"),
    ]


def _report_speed(report: Report, plan: Plan, ceiling: Ceiling, ssd_is: str) -> None:
    from ds4mlx.engine.memory.roofline import LONG_PROMPT_TOKENS, SHORT_TURN_TOKENS, first_token_seconds
    from ds4mlx.tools.advisor import link_assumption

    lengths = sorted({min(tokens, plan.context) for tokens in (SHORT_TURN_TOKENS, LONG_PROMPT_TOKENS)})
    waits = {tokens: first_token_seconds(plan, tokens, ceiling.ssd) for tokens in lengths}
    report.fields["projected_ceiling"] = asdict(ceiling) | {"ssd_is": ssd_is}
    report.fields["projected_first_token"] = [{"tokens": tokens, "seconds": wait} for tokens, wait in waits.items()]

    text = (
        f"Projected ceiling: {ceiling.tokens_per_second:,.1f} tokens a second without drafts, from "
        f"{format_bytes(ceiling.bytes_per_token)} a token at a sustained {format_bytes(ceiling.bandwidth)}/s "
        f"({ceiling.chip})"
    )
    if plan.slots:
        text += (
            f", {ceiling.hit_rate:.0%} expert hits, {ceiling.waits:.0f} waits for the host in each step, and a disk of "
            f"{format_bytes(ceiling.ssd)}/s ({ssd_is})"
        )
    if plan.footprint.ranks > 1:
        text += f". That {link_assumption(plan)}"
    report.paragraph(f"{text}.")
    cases = ", and ".join(f"{wait:,.1f} s for {tokens:,} new tokens" for tokens, wait in waits.items())
    report.paragraph(f"Projected wait for the first token: {cases}. Real runs are slower than these projections.")


def _report_choices(report: Report, choices: list[Choice]) -> None:
    width = max(len(choice.name) for choice in choices)
    columns = [
        Column("Choice", f"<{width}", lambda choice: choice.name),
        Column("Disk", ">7", lambda choice: format_bytes(choice.disk)),
        Column("Experts", "<8", lambda choice: choice.mode),
        Column("Ceiling", ">9", lambda choice: f"{choice.tokens_per_second:,.1f}"),
        Column("Quality", "", lambda choice: choice.quality),
    ]
    report.table("choices", columns, choices)
    report.line()
    for choice in choices:
        report.line(f"{choice.name:<{width}}  {choice.command}")
        if choice.assumes:
            report.line(f"{'':<{width}}  ({choice.assumes})", "dim")
    report.paragraph("`ds4mlx eval OUT --text FILE --against MODEL` measures what a conversion has lost.")

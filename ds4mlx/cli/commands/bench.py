"""`ds4mlx bench`: this machine's speed."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

from ds4mlx.cli.files import read_text
from ds4mlx.cli.options import add_model_arguments, load_options, named_model, path, tokens
from ds4mlx.cli.ui.report import Column, Report
from ds4mlx.errors import InputError
from ds4mlx.units import format_bytes

if TYPE_CHECKING:
    from ds4mlx.engine.engine import Engine
    from ds4mlx.tools.bench import Benchmark

_FOR_RANDOM_WEIGHTS = {"dtype", "kernels", "exact", "wire"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--contexts", type=lengths, metavar="LIST", help="the lengths to measure at; default on a Mac: 512,4K,16K")
    add("--tokens", type=tokens, metavar="N", help="of each reply; default on a Mac: 128")
    add("--parallel", type=lengths, metavar="LIST", help="also time this many replies at once, such as 1,2,4,8")
    add("--text", type=path, metavar="FILE", help="the prompt, repeated as needed; default: Python source code")
    add("--json", action="store_true", help="print the report as JSON")
    add_model_arguments(parser, default="random weights at the released widths, in a few layers")


def lengths(text: str) -> list[int]:
    return [tokens(part) for part in text.split(",")]


def run(args: argparse.Namespace) -> None:
    from ds4mlx.engine.machine import awake
    from ds4mlx.tools.bench import Benchmark
    from ds4mlx.tools.doctor.checks import describe_machine

    text = read_text(args.text) if args.text else None
    report = Report(args.json)
    report.fields |= describe_machine()
    with awake(), _open(args) as engine:
        benchmark = Benchmark(engine, text)
        is_very_slow = not engine.plan.budget.gpu and benchmark.bytes_per_token > 1e8  # a token then takes seconds
        if engine.plan.budget.gpu:
            reply_tokens, usual_contexts = 128, [512, 4096, 16384]
        elif is_very_slow:
            reply_tokens, usual_contexts = 2, [10]
        else:
            reply_tokens, usual_contexts = 16, [64, 256]
        if args.tokens is not None:
            reply_tokens = args.tokens
        fitting = [length for length in usual_contexts if length + reply_tokens <= engine.plan.context]
        contexts = args.contexts or fitting or usual_contexts

        _report_setting(report, engine, benchmark)
        _report_contexts(report, benchmark, contexts, reply_tokens)
        if not is_very_slow:
            _report_short_turns(report, benchmark, min(contexts))
        if args.parallel:
            _report_parallel(report, benchmark, args.parallel, min(contexts), reply_tokens)
        if benchmark.expert_loader:
            _report_streaming(report, engine, benchmark, min(contexts), reply_tokens)
    report.finish()


def _open(args: argparse.Namespace) -> Engine:
    from ds4mlx.cli.opening import open_engine
    from ds4mlx.cli.ui.display import progress_bars
    from ds4mlx.engine.loading import load_random
    from ds4mlx.options import LoadOptions
    from ds4mlx.tools import bench

    if named_model(args):
        return open_engine(args)
    options = load_options(args)
    if unusable := sorted(options.keys() - _FOR_RANDOM_WEIGHTS):
        flag = "mirror" if unusable[0] == "mirrors" else unusable[0].replace("_", "-")
        raise InputError(f"--{flag} needs a MODEL. Name one, or leave it out.")
    with progress_bars() as progress:
        return load_random(bench.FEW_LAYERS, LoadOptions.of(options), progress)


def _report_setting(report: Report, engine: Engine, benchmark: Benchmark) -> None:
    fields = report.fields
    fields |= {
        "model": engine.name,
        "ranks": engine.plan.footprint.ranks,
        "bytes_per_token": benchmark.bytes_per_token,
        "bandwidth": benchmark.bandwidth,
        "bandwidth_is": benchmark.bandwidth_is,
        **{"short_turns": [], "parallel": [], "disk": None, "conversation": []},  # unless they are measured
    }
    report.line(f"{engine.name} on {fields['chip']}; ds4mlx {fields['ds4mlx']}, MLX {fields['mlx']}")
    report.paragraph(
        f"A token reads {format_bytes(benchmark.bytes_per_token)}, and memory gives "
        f"{format_bytes(benchmark.bandwidth)}/s ({benchmark.bandwidth_is}). Speeds are tokens a second. "
        "The step cost is that of a drafted step, in plain ones."
    )


def _report_contexts(report: Report, benchmark: Benchmark, contexts: list[int], reply_tokens: int) -> None:
    columns = [
        Column("context", ">9", lambda row: f"{row.context:,}"),
        Column("prefill", ">7", lambda row: f"{row.prefill:,.1f}"),
        Column("decode", ">6", lambda row: f"{row.decode:,.1f}"),
        Column("of ceiling", ">10", lambda row: f"{row.ceiling_share:.0%}"),
        Column("hits", ">4", lambda row: _optional(row.hit_rate, ".0%")),
        Column("drafted", ">7", lambda row: _optional(row.drafted, ",.1f")),
        Column("kept", ">4", lambda row: _optional(row.drafts_kept, ".0%")),
        Column("step cost", ">9", lambda row: _optional(row.drafted_step_cost, ".1f")),
        Column("peak", ">7", lambda row: format_bytes(row.peak_memory)),
    ]
    report.table("results", columns, benchmark.contexts(contexts, reply_tokens))


def _report_short_turns(report: Report, benchmark: Benchmark, context: int) -> None:
    columns = [
        Column("new tokens", ">10", lambda turn: f"{turn.tokens:,}"),
        Column("first token after", ">17", lambda turn: f"{turn.seconds:.2f} s"),
        Column("prefill", ">7", lambda turn: f"{turn.prefill:,.1f}"),
    ]
    report.table("short_turns", columns, benchmark.short_turns(context))


def _report_parallel(report: Report, benchmark: Benchmark, counts: list[int], context: int, reply_tokens: int) -> None:
    columns = [
        Column("sequences", ">9", lambda row: f"{row.sequences}"),
        Column("together", ">8", lambda row: f"{row.total:,.1f}"),
        Column("each", ">7", lambda row: f"{row.each:,.1f}"),
    ]
    report.table("parallel", columns, benchmark.parallel(counts, context, reply_tokens))


def _report_streaming(report: Report, engine: Engine, benchmark: Benchmark, context: int, reply_tokens: int) -> None:
    from ds4mlx.tools.bench import CONVERSATION_PROMPT_TOKENS
    from ds4mlx.tools.disks import time_disks

    # On the engine thread, so that no idle work of the engine uses the loader meanwhile.
    disks = engine.apply(lambda _: time_disks(engine.checkpoint, benchmark.expert_loader))
    report.fields["disk"] = asdict(disks)
    report.paragraph(
        f"Experts are read at {format_bytes(disks.one_miss)}/s one at a time, "
        f"and at {format_bytes(disks.many_misses)}/s many at a time."
    )
    if len(disks.shares) > 1:
        for folder, share in disks.shares.items():
            report.line(f"{share:>9.0%} from {folder}")

    added = min(context, CONVERSATION_PROMPT_TOKENS)
    report.paragraph(f"A conversation whose turns each add {added} tokens and a reply. Waiting is for the disks.")
    columns = [
        Column("prefill time", ">12", lambda turn: f"{turn.prefill_seconds:.2f} s"),
        Column("decode", ">6", lambda turn: f"{turn.decode:,.1f}"),
        Column("hits", ">4", lambda turn: _optional(turn.hit_rate, ".0%")),
        Column("read", ">7", lambda turn: format_bytes(turn.bytes_read)),
        Column("waiting", ">7", lambda turn: f"{turn.waiting_share:.0%}"),
    ]
    report.table("conversation", columns, benchmark.conversation(added, reply_tokens))


def _optional(value: float | None, layout: str) -> str:
    return "-" if value is None else format(value, layout)

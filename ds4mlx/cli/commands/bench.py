"""`ds4mlx bench`: this machine's speed."""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ds4mlx.cli.files import read_text
from ds4mlx.cli.options import add_model_arguments, load_options, named_model, path, tokens
from ds4mlx.cli.ui.wording import printable
from ds4mlx.errors import InputError
from ds4mlx.units import format_bytes

if TYPE_CHECKING:
    from ds4mlx.engine.engine import Engine
    from ds4mlx.tools.bench import Result, Subject

_ROW = "{:>9}{:>10}{:>9}{:>12}{:>9}{:>7}{:>11}{:>10}"
_PARALLEL_ROW = "{:>9}{:>10}{:>9}"
_SHORT_TURN_ROW = "{:>10}{:>19}{:>9}"
_TURN_ROW = "{:>9}{:>14}{:>9}{:>7}{:>10}{:>9}"
_FOR_RANDOM_WEIGHTS = {"dtype", "kernels", "exact"}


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
    from ds4mlx.cli.ui.display import print_json
    from ds4mlx.engine.machine import awake
    from ds4mlx.engine.memory.budget import Budget
    from ds4mlx.tools import bench, doctor

    facts = doctor.describe()
    (bandwidth, known) = bench.bandwidth()
    results = []
    parallel = []
    with ExitStack() as held, awake():
        subject, engine = _subject(args, held)
        # Without a GPU, a token at the released widths takes seconds.
        quick = Budget.here().gpu or subject.bytes_per_token < 1e8
        count = args.tokens if args.tokens is not None else 128 if Budget.here().gpu else 16 if quick else 2
        usual = [512, 4096, 16384] if Budget.here().gpu else [64, 256] if quick else [10]
        contexts = args.contexts or [n for n in usual if n + count <= subject.context] or usual
        if not args.json:
            print(f"{printable(subject.name)} on {facts['chip']}; ds4mlx {facts['ds4mlx']}, MLX {facts['mlx']}")
            read = format_bytes(subject.bytes_per_token)
            print(f"A token reads {read}; memory gives {format_bytes(bandwidth)}/s ({known}).")
            print("Speeds are tokens a second. The step cost is that of a drafted step, in plain ones.\n")
            print(_ROW.format("context", "prefill", "decode", "of ceiling", "drafted", "kept", "step cost", "peak"))
        for result in bench.measure(subject, contexts, count, bandwidth):
            results.append(asdict(result))
            if not args.json:
                print(_row(result), flush=True)
        turns = _short_turns(subject, min(contexts), quiet=args.json) if quick else []
        if args.parallel and not args.json:
            print(f"\n{_PARALLEL_ROW.format('sequences', 'together', 'each')}")
        for speeds in bench.measure_parallel(subject, args.parallel, min(contexts), count) if args.parallel else ():
            parallel.append(asdict(speeds))
            if not args.json:
                print(_PARALLEL_ROW.format(speeds.sequences, f"{speeds.total:,.1f}", f"{speeds.each:,.1f}"), flush=True)
        streaming: dict[str, Any] = {"disk": None, "conversation": []}
        if engine and engine.expert_caches:
            streaming = _streaming(engine, subject, min(contexts), count, quiet=args.json)
    if args.json:
        setting = {"model": subject.name, "ranks": subject.ranks, "bytes_per_token": subject.bytes_per_token}
        measured = {"bandwidth": bandwidth, "bandwidth_is": known, "results": results, "parallel": parallel}
        print_json(facts | setting | measured | {"short_turns": turns} | streaming)


def _short_turns(subject: Subject, context: int, *, quiet: bool) -> list[dict[str, Any]]:
    """Time short turns, print them unless `quiet`, and return them for the JSON report."""
    from ds4mlx.tools import bench

    turns: list[dict[str, Any]] = []
    for turn in bench.measure_turns(subject, bench.SHORT_TURNS, context):
        if not quiet:
            if not turns:
                print(f"\n{_SHORT_TURN_ROW.format('new tokens', 'first token after', 'prefill')}")
            print(_SHORT_TURN_ROW.format(turn.tokens, f"{turn.seconds:.2f} s", f"{turn.prefill:,.1f}"), flush=True)
        turns.append(asdict(turn))
    return turns


def _streaming(engine: Engine, subject: Subject, context: int, count: int, *, quiet: bool) -> dict[str, Any]:
    """Time the disks and a conversation, print them unless `quiet`, and return their fields of the JSON report."""
    from ds4mlx.tools import bench_streaming

    def say(line: str) -> None:
        if not quiet:
            print(line, flush=True)

    disks = bench_streaming.measure_disks(engine)
    one = format_bytes(disks.one_miss)
    say(f"\nExperts are read at {one}/s one at a time, and at {format_bytes(disks.many_misses)}/s many at a time.")
    if len(disks.shares) > 1:
        for folder, share in disks.shares.items():
            say(f"{share:>9.0%} from {printable(folder)}")
    added = min(context, bench_streaming.PROMPT_TOKENS)
    say(f"\nA conversation, in which each turn adds {added} tokens and a reply. Waiting is for experts to be read.\n")
    say(_TURN_ROW.format("turn", "prefill time", "decode", "hits", "read", "waiting"))
    turns = []
    for number, turn in enumerate(bench_streaming.measure_conversation(engine, subject.ids, added, count), 1):
        turns.append(asdict(turn))
        cells = f"{turn.prefill_seconds:.2f} s", f"{turn.decode:,.1f}", f"{turn.hit_rate or 0:.0%}"
        say(_TURN_ROW.format(number, *cells, format_bytes(turn.bytes_read), f"{turn.waiting_share:.0%}"))
    return {"disk": asdict(disks), "conversation": turns}


def _subject(args: argparse.Namespace, held: ExitStack) -> tuple[Subject, Engine | None]:
    from ds4mlx.cli.opening import open_engine
    from ds4mlx.tools import bench

    if named_model(args):
        text = args.text and read_text(args.text)
        engine = held.enter_context(open_engine(args))
        return bench.of_engine(engine, text), engine
    options = load_options(args)
    if unusable := sorted({*options, *(["text"] if args.text else [])} - _FOR_RANDOM_WEIGHTS):
        flag = "mirror" if unusable[0] == "mirrors" else unusable[0].replace("_", "-")
        raise InputError(f"--{flag} needs a MODEL. Name one, or leave it out.")
    return held.enter_context(bench.of_random_weights(bench.FEW_LAYERS, **options)), None


def _row(r: Result) -> str:
    drafts = [f"{r.drafted:,.1f}", f"{r.drafts_kept:.0%}", f"{r.drafted_step_cost:.1f}"] if r.drafted else ["-"] * 3
    cells = f"{r.context:,}", f"{r.prefill:,.1f}", f"{r.decode:,.1f}", f"{r.ceiling_share:.0%}", *drafts
    return _ROW.format(*cells, format_bytes(r.peak_memory)) + (
        "" if r.hit_rate is None else f"  {r.hit_rate:.0%} expert hits"
    )

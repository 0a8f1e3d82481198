"""`ds4mlx convert`: write a model in one of our recipes."""

from __future__ import annotations

import argparse
import dataclasses
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ds4mlx.cli.files import read_text
from ds4mlx.cli.options import DEMO, add_download_arguments, path
from ds4mlx.cli.ui.wording import printable
from ds4mlx.errors import InputError
from ds4mlx.units import format_bytes

if TYPE_CHECKING:
    from ds4mlx.tools.convert import Conversion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    source = add("source", metavar="SOURCE", help=f"a folder, v4.1, v4, a Hub id or '{DEMO}'")
    out = add("out", metavar="OUT", type=path, help="a new folder, or one whose conversion was interrupted")
    source.required = out.required = False  # with nargs="?", no flag could stand between them
    add("--hf-path", metavar="SOURCE", help="mlx-lm's name for SOURCE")
    add("--mlx-path", metavar="OUT", type=path, help="mlx-lm's name for OUT")
    choice = parser.add_mutually_exclusive_group().add_argument
    choice(
        "--recipe",
        type=str.lower,
        default="native",
        help="native (default): no loss; q8: 8-bit head and embedding; q3, q2: 3- or 2-bit routed experts too",
    )
    choice("--fit", metavar="SIZE", help="pick the best mix that stays resident on a Mac of this size, such as 256GB")
    add("--engram-bits", type=int, choices=(8, 6, 4), default=8, help="6 or 4 shrinks the Engram tables on disk")
    add(
        "--dense-bits",
        type=int,
        choices=(6, 5, 4),
        help="also quantize the dense weights and the head, for faster decoding at some loss; `plan` shows the gain",
    )
    add("--calibrate", type=path, metavar="FILE", help="weight the errors of 2- and 3-bit experts by this text")
    add("--memory", metavar="SIZE", help="a budget for running the source while calibrating")
    add("--expert-slots", type=int, metavar="N", help="stream experts through N slots while calibrating")
    add("--dry-run", action="store_true", help="print the sizes and write nothing")
    add("--json", action="store_true", help="print the report as JSON")
    add_download_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from ds4mlx.cli.ui.display import print_json, progress_bars
    from ds4mlx.tools.convert import convert

    args.source, args.out = _source_and_out(args)
    text = None if args.calibrate is None else read_text("-" if str(args.calibrate) == "-" else args.calibrate)
    with progress_bars() as progress, _listed(args):
        conversion = convert(
            args.source,
            args.out,
            args.recipe,
            fit=args.fit,
            engram_bits=args.engram_bits,
            dense_bits=args.dense_bits,
            calibration_text=text,
            memory=args.memory,
            expert_slots=args.expert_slots,
            dry_run=args.dry_run,
            revision=args.revision,
            download_dir=args.download_dir,
            progress=progress,
        )
    if args.json:
        print_json(dataclasses.asdict(conversion))
    else:
        _report(conversion, args.dry_run)


def _source_and_out(args: argparse.Namespace) -> tuple[str, Path]:
    given = [value for value in (args.hf_path, args.source, args.out, args.mlx_path) if value is not None]
    if len(given) != 2:
        raise InputError("Name the source and the output once each, as in `ds4mlx convert v4.1 OUT --recipe q3`.")
    source, out = given
    return source, path(str(out))


@contextmanager
def _listed(args: argparse.Namespace) -> Iterator[None]:
    """Lets `ds4mlx list` show the output, even if the conversion is interrupted."""
    from ds4mlx.hub.inventory import known_places, remember_place

    try:
        yield
    finally:
        if not args.dry_run and args.out.is_dir() and args.out.absolute() not in known_places():
            remember_place(args.out, None)


def _report(conversion: Conversion, dry_run: bool) -> None:
    from ds4mlx.cli.ui.display import console, table
    from ds4mlx.tools.convert.card import describe_experts
    from ds4mlx.tools.convert.layout import PARTS

    recipe = conversion.recipe
    errors = conversion.errors
    out = printable(shlex.quote(str(conversion.out)))
    rows: list[tuple[str, ...]] = [
        (PARTS[part], format_bytes(before), format_bytes(after), f"{errors[part]:.3g}" if part in errors else "")
        for part, (before, after) in conversion.sizes.items()
    ]
    rows.append(("Total", *(format_bytes(sum(column)) for column in zip(*conversion.sizes.values(), strict=True)), ""))
    dense = f" with {recipe.dense_bits}-bit dense weights" if recipe.dense_bits else ""
    experts = f": {describe_experts(recipe.expert_bits)}" if recipe.name == "mixed" else ""
    print(f"Recipe {recipe.name}{dense}{experts}")
    console().print(table(("", "Source", "Output", "Relative squared error" if errors else ""), rows, right=(1, 2, 3)))
    if not conversion.shards_to_write:
        print(f"{out} has all its shards already.")
    elif dry_run:
        verdict = "" if conversion.needed_bytes <= conversion.free_bytes else ", which is too little"
        needed = format_bytes(conversion.needed_bytes, round_up=True)
        print(f"It needs {needed} of disk, and {format_bytes(conversion.free_bytes)} is free{verdict}.")
    else:
        print(f"Done. Run it with: ds4mlx chat {out}")
        if errors:
            print(f"Measure what it has lost with: ds4mlx eval {out} --text FILE --against SOURCE")

"""`ds4mlx eval`: perplexity on a text, and the distance from another model."""

from __future__ import annotations

import argparse
import dataclasses
from typing import TYPE_CHECKING

from ds4mlx.cli.files import read_text
from ds4mlx.cli.options import add_model_arguments, path, tokens
from ds4mlx.errors import InputError
from ds4mlx.units import counted

if TYPE_CHECKING:
    from ds4mlx.tools.evaluate import Evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The text is read in separate passages of --context tokens; default: 2048."
    add = parser.add_argument
    add("--text", required=True, metavar="FILE", help="a text file, or - for standard input")
    add("--against", metavar="OTHER", help="a reference model, such as the source of a conversion")
    add("--max-tokens", type=tokens, metavar="TOKENS", help="score only the start of the text")
    add("--json", action="store_true", help="print the report as JSON")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from ds4mlx.cli.downloads import obtain
    from ds4mlx.cli.opening import choose_model
    from ds4mlx.cli.ui.display import print_json, progress_bars
    from ds4mlx.hub import ModelRef
    from ds4mlx.tools.evaluate import evaluate

    text = read_text(args.text if args.text == "-" else path(args.text))
    if not text.strip():
        raise InputError(f"{'Standard input' if args.text == '-' else args.text} is empty. Give a text to score.")
    chosen = choose_model(args)
    chosen.announce()
    options = chosen.load_options | {"context": args.context}  # here a passage's length, which no setting should give
    against = None
    if args.against is not None:
        against = obtain(
            ModelRef(args.against, None, args.download_dir), yes=args.yes, memory=options.get("memory")
        ).folder
    with progress_bars() as progress:
        result = evaluate(chosen.model.folder, text, against, max_tokens=args.max_tokens, progress=progress, **options)
    if args.json:
        print_json({"model": chosen.model.name} | dataclasses.asdict(result))
    else:
        _report(result)


def _report(result: Evaluation) -> None:
    from ds4mlx.cli.ui.display import console, table

    rows = [
        ("Text", f"{counted(result.tokens, 'token')}, in passages of up to {result.context:,}"),
        ("Perplexity", f"{result.perplexity:,.3f} ± {result.perplexity_error:,.3f}"),
    ]
    if other := result.against:
        rows += [
            (
                "The reference's",
                f"{other.perplexity:,.3f} (this model's is {result.perplexity / other.perplexity - 1:+.2%})",
            ),
            ("KL divergence", f"{other.kl:.3g} nats a token; 99th percentile {other.kl_p99:.3g}"),
            ("Same top token", f"{other.top_token_agreement:.2%}"),
        ]
    console().print(table(("", ""), rows))

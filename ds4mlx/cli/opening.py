"""From a command line to an open engine. Every command that runs a model comes through `open_engine`."""

from __future__ import annotations

import argparse
from typing import Any

import ds4mlx
from ds4mlx.cli.display import progress_bars
from ds4mlx.cli.options import DEMO, load_options, named_model


def open_engine(args: argparse.Namespace, **defaults: Any) -> ds4mlx.Engine:
    """Load the model that `add_model_arguments` describes. `defaults` are arguments of `load`; flags override them."""
    options = {"source": None, **defaults, **load_options(args)}
    source = named_model(args) or options["source"]
    del options["source"]
    with progress_bars() as progress:
        return ds4mlx.load(
            None if source == DEMO else source,
            revision=args.revision,
            download_dir=args.download_dir,
            progress=progress,
            **options,
        )

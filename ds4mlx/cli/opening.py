"""From a command line to an open engine. Every command that runs a model comes through `open_engine`."""

from __future__ import annotations

import argparse
from typing import Any

import ds4mlx
from ds4mlx.cli.downloads import confirm_download
from ds4mlx.cli.options import DEMO, load_options, named_model
from ds4mlx.cli.ui.display import progress_bars


def open_engine(args: argparse.Namespace, **defaults: Any) -> ds4mlx.Engine:
    """Load the model that `add_model_arguments` describes. `defaults` are arguments of `load`; flags override them."""
    source = named_model(args)
    source = None if source == DEMO else source
    download_dir = None if source is None else confirm_download(source, args)
    options = defaults | load_options(args)
    load = args.launch.load if args.launch else ds4mlx.load
    with progress_bars() as progress:
        return load(source, revision=args.revision, download_dir=download_dir, progress=progress, **options)

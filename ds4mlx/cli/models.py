"""Models as a command line names them. There, 'demo' is the bundled one even beside a folder of that name."""

from __future__ import annotations

import argparse
from pathlib import Path

from ds4mlx import hub
from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.cli.options import DEMO


def catalog_of(name: str, args: argparse.Namespace) -> Catalog:
    """The model's checked headers. Nothing else of it is downloaded."""
    return hub.catalog(hub.DEMO) if name == DEMO else hub.catalog(name, args.revision, args.download_dir)


def local_folder(name: str, args: argparse.Namespace) -> Path | None:
    """The model's resolved folder, or None if it would have to be downloaded."""
    found = hub.Located(hub.DEMO) if name == DEMO else hub.locate(name, args.revision, args.download_dir)
    return found.folder.resolve() if isinstance(found, hub.Located) else None

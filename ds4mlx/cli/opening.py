"""From a command line to an open engine. Every command that runs a model comes through `open_engine`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ds4mlx
from ds4mlx import hub
from ds4mlx.cli.downloads import obtain
from ds4mlx.cli.options import load_options, model_ref
from ds4mlx.cli.remote import RemoteEngine, server_of
from ds4mlx.cli.ui.display import note, progress_bars
from ds4mlx.server.discovery import ServerRecord, running_servers, using

_POLL_SECONDS = 0.2


def open_engine(args: argparse.Namespace, **defaults: Any) -> ds4mlx.Engine:
    """Load the model that `add_model_arguments` describes. `defaults` are arguments of `load`; flags override them."""
    ref = model_ref(args)
    options = defaults | load_options(args)
    obtain(ref, yes=args.yes, memory=options.get("memory"))
    load = args.launch.load if args.launch else ds4mlx.load
    with progress_bars() as progress:
        return load(ref.source, revision=ref.revision, download_dir=ref.download_dir, progress=progress, **options)


@contextmanager
def shared_engine(
    args: argparse.Namespace, *, quiet: bool = False, has_images: bool = False, **defaults: Any
) -> Iterator[ds4mlx.Engine | RemoteEngine]:
    """This user's running server of the model, or else `open_engine`'s. Any loading flag asks for the latter.

    Of the `defaults`, only a context bears on the choice: a server with a shorter one is passed over.
    With `has_images`, a model that has no vision tower is refused before it is downloaded or loaded.
    """
    own = args.local or args.launch or load_options(args)
    server = None if own else _find_server(args)
    if server and server.context >= defaults.get("context", 0):
        with using(server.lease):
            if server in running_servers():  # one that exits with its last user may just have done so
                if not quiet:
                    note(f"Using the server at {server.url}. With --local, this would load a copy of its own.")
                yield RemoteEngine(server, is_demo=Path(server.folder) == hub.DEMO.resolve())
                return
    if has_images:
        _require_vision_tower(args)
    with open_engine(args, **defaults) as engine:
        yield engine


def _require_vision_tower(args: argparse.Namespace) -> None:
    from ds4mlx.text.attachments import no_vision_tower

    catalog = hub.catalog(model_ref(args))
    if not catalog.config.vision:
        raise no_vision_tower(catalog.config)


def _find_server(args: argparse.Namespace) -> ServerRecord | None:
    if not running_servers():
        return None
    model = hub.find(model_ref(args))
    if not (model and model.folder.exists()):
        return None
    folder = model.folder.resolve()
    if not model.is_demo and _is_undecided(folder):
        note("Waiting for a server that is loading its model, which may be this one. --local does not wait.")
        while _is_undecided(folder):
            time.sleep(_POLL_SECONDS)
    return server_of(folder)


def _is_undecided(folder: Path) -> bool:
    return not server_of(folder) and any(server.is_loading for server in running_servers())

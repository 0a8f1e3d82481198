"""From a command line to an engine: one that is loaded in this process, or a server's."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import ds4mlx
from ds4mlx import hub
from ds4mlx.background import IDLE_MINUTES, ServerSpec, is_large, using_server
from ds4mlx.checkpoint.disk import ProgressCallback
from ds4mlx.cli.downloads import obtain
from ds4mlx.cli.options import RELEASE, load_options, model_ref, named_model
from ds4mlx.cli.remote import RemoteEngine
from ds4mlx.cli.ui.display import note, progress_bars
from ds4mlx.errors import Error

if TYPE_CHECKING:
    from ds4mlx.engine.distributed.launch import DistributedRun


@dataclass(frozen=True)
class ChosenModel:
    """The model that a command will run, which is on this machine, and how the user wants it loaded."""

    ref: hub.ModelRef
    model: hub.Model
    load_options: dict[str, Any]
    is_named: bool  # by the user
    ranks: DistributedRun | None = None  # under mlx.launch

    def load(self, progress: ProgressCallback, **defaults: Any) -> ds4mlx.Engine:
        """Load the model in this process. `defaults` are arguments of `load`, which the user's options override."""
        load = self.ranks.load if self.ranks else ds4mlx.load
        ref = self.ref
        options = defaults | self.load_options
        return load(ref.source, revision=ref.revision, download_dir=ref.download_dir, progress=progress, **options)

    def server_spec(self, idle_minutes: float | None, defaults: dict[str, Any] | None = None) -> ServerSpec:
        minutes = IDLE_MINUTES if idle_minutes is None else idle_minutes
        return ServerSpec(self.ref, self.load_options, defaults or {}, minutes)

    @contextmanager
    def engine(
        self, *, local: bool, idle_minutes: float | None, quiet: bool = False, **defaults: Any
    ) -> Iterator[ds4mlx.Engine | RemoteEngine]:
        """A server's engine, unless `local`. If no server satisfies the load options, one is started for a large model.

        Otherwise the model is loaded in this process, with `defaults` as in `load`.
        """
        if not (local or self.ranks):
            spec = self.server_spec(idle_minutes)
            loading = partial(showing_load, self.model.name, quiet=quiet)
            with using_server(spec, self.model, start=is_large(self.model), loading=loading) as server:
                remote = server and RemoteEngine(server, spec, self.model, loading)
                if server and server.idle_minutes is None and not quiet:
                    note(f"Using the server at {server.url}.")
            if remote:
                yield remote
                return
        with progress_bars() as progress:
            engine = self.load(progress, **defaults)
        with engine:
            yield engine

    def remember(self) -> None:
        """Make this the model that later commands default to."""
        hub.remember_model(self.ref)

    def announce(self, *, quiet: bool = False) -> None:
        """Say which model is used if the user has named none. If it is the demo, `quiet` does not silence that."""
        if self.is_named:
            return
        if self.model.is_demo:
            note(f"This is the demo, a toy model. `ds4mlx pull {RELEASE}` downloads the real one.")
        elif not quiet:
            note(f"Using {self.model.name}.")


def choose_model(args: argparse.Namespace, earlier: hub.ModelRef | None = None) -> ChosenModel:
    """The model that the command line names, or else `earlier`, or else the default. It is downloaded if need be."""
    is_named = bool(named_model(args))
    if earlier and not is_named:
        ref = replace(earlier, revision=args.revision or earlier.revision, download_dir=args.download_dir)
    else:
        ref = model_ref(args)
    options = load_options(args)
    try:
        model = obtain(ref, yes=args.yes, memory=options.get("memory"))
        model.fingerprint()  # fails if the folder holds no model
    except Error as error:
        if not is_named:
            error.add_note(f"You used {ref.source} last. If it has moved or its disk is unplugged, name a model.")
        raise
    return ChosenModel(ref, model, options, is_named, args.launch)


def open_engine(args: argparse.Namespace, **defaults: Any) -> ds4mlx.Engine:
    """Load the model that `add_model_arguments` describes. `defaults` are arguments of `load`; flags override them."""
    chosen = choose_model(args)
    chosen.announce()
    with progress_bars() as progress:
        return chosen.load(progress, **defaults)


@contextmanager
def shared_engine(
    args: argparse.Namespace, *, quiet: bool = False, has_images: bool = False, **defaults: Any
) -> Iterator[ds4mlx.Engine | RemoteEngine]:
    """`ChosenModel.engine` for the flags of `add_model_arguments` and `add_local_argument`."""
    if has_images:
        _require_vision_tower(args)
    chosen = choose_model(args)
    chosen.announce(quiet=quiet)
    with chosen.engine(local=args.local, idle_minutes=args.idle_minutes, quiet=quiet, **defaults) as engine:
        yield engine


def _require_vision_tower(args: argparse.Namespace) -> None:
    from ds4mlx.text.attachments import no_vision_tower

    catalog = hub.catalog(model_ref(args))
    if not catalog.config.vision:
        raise no_vision_tower(catalog.config)


@contextmanager
def showing_load(name: str, *, quiet: bool = False) -> Iterator[ProgressCallback]:
    """Around the wait for a server that is loading its model."""
    if not quiet:
        note(f"Loading {name} in a background server. `ds4mlx ps` shows it, and `ds4mlx stop` ends it.")
    with progress_bars() as progress:
        yield progress

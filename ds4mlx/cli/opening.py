"""From a command line to an engine: one that is loaded in this process, or a server's."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import ds4mlx
from ds4mlx import hub
from ds4mlx.background import ServerSpec, is_large
from ds4mlx.chats import SavedChat
from ds4mlx.checkpoint.disk import ProgressCallback
from ds4mlx.cli.downloads import obtain
from ds4mlx.cli.options import DEMO, RELEASE, load_options, model_ref, named_model
from ds4mlx.cli.ui.display import note, progress_bars
from ds4mlx.client import NoServerError, RemoteEngine
from ds4mlx.engine.store import prefix_folder
from ds4mlx.errors import Error
from ds4mlx.options import LoadOptions
from ds4mlx.settings import CommandOptions, load_settings, read_settings

if TYPE_CHECKING:
    from ds4mlx.engine.distributed.launch import DistributedRun

AnyEngine: TypeAlias = "ds4mlx.Engine | RemoteEngine"

_SAVED_LOAD_OPTIONS = ("context", "memory", "dtype", "kernels", "exact")
"""The flags that are saved with a chat, since without them it may not fit or may be answered differently."""

_MODEL_ADVICE = (
    f"A model is a folder, {RELEASE}, v4, a Hub id or '{DEMO}'. To ask about a file, use /read in the chat, or "
    "`ds4mlx generate -f FILE -p TEXT`."
)


@dataclass(frozen=True)
class ChosenModel:
    """The model that a command will run, which is on this machine, and how the user wants it loaded."""

    ref: hub.ModelRef
    model: hub.Model
    load_options: dict[str, Any]  # from flags and settings
    is_named: bool  # on the command line
    ranks: DistributedRun | None = None  # under mlx.launch

    @property
    def cache_dir(self) -> Path | None:
        """Where a chat or a server keeps prompt prefixes."""
        return self.load_options.get("cache_dir", prefix_folder.default_folder())

    def load(self, progress: ProgressCallback, **defaults: Any) -> ds4mlx.Engine:
        """Load the model in this process. `defaults` are arguments of `load`, which the user's options override."""
        load = self.ranks.load if self.ranks else ds4mlx.load
        ref = self.ref
        options = defaults | self.load_options
        return load(ref.source, revision=ref.revision, download_dir=ref.download_dir, progress=progress, **options)

    def engine(self, options: CommandOptions, *, quiet: bool = False, **defaults: Any) -> AnyEngine:
        """The engine of a server that satisfies the load options. For a large model, one is started if none does.

        Otherwise, or with --local, the model is loaded in this process, with `defaults` as in `load`.
        """
        if not (options.local or self.ranks):
            spec = ServerSpec(self.ref, self.load_options, idle_minutes=options.idle_minutes)
            loading = partial(showing_load, self.model.name, quiet=quiet)
            with suppress(NoServerError):
                engine = RemoteEngine(spec, self.model, start=is_large(self.model), loading=loading)
                if engine.server.idle_minutes is None and not quiet:
                    note(f"Using the server at {engine.server.url}.")
                return engine
        with progress_bars() as progress:
            return self.load(progress, **defaults)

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
    flags = load_options(args)
    try:
        model = obtain(ref, yes=args.yes, memory=(read_settings(LoadOptions) | flags).get("memory"))
        model.fingerprint()  # fails if the folder holds no model
    except Error as error:
        if not is_named:
            error.add_note(f"No model was named, so {ref.source} was chosen. Connect its disk, or name a model.")
        elif isinstance(wanted := ref.parse(), Path) and not wanted.is_dir():
            error.add_note(_MODEL_ADVICE)
        raise
    return ChosenModel(ref, model, load_settings(is_demo=model.is_demo) | flags, is_named, args.launch)


def choose_chat_model(args: argparse.Namespace, saved: SavedChat | None) -> tuple[ChosenModel, dict[str, Any]]:
    """The model for a chat, and the note by which the chat finds it again. A saved chat is loaded as it was before."""
    chosen = choose_model(args, saved.model if saved else None)
    ref = ServerSpec(chosen.ref).plain()["ref"]
    earlier = (saved.notes.get("model") if saved else None) or {}
    loading = earlier.get("loading", {}) if earlier.get("source") == ref["source"] else {}
    loading = loading | {name: value for name, value in load_options(args).items() if name in _SAVED_LOAD_OPTIONS}
    model_note = {"source": ref["source"], "revision": ref["revision"], "loading": loading}
    return replace(chosen, load_options=chosen.load_options | loading), model_note


def open_engine(args: argparse.Namespace, **defaults: Any) -> ds4mlx.Engine:
    """Load the model that `add_model_arguments` describes. `defaults` are arguments of `load`; flags override them."""
    chosen = choose_model(args)
    chosen.announce()
    with progress_bars() as progress:
        return chosen.load(progress, **defaults)


def cache_dirs(engine: AnyEngine) -> set[Path]:
    """The folder in which an engine's server keeps prompt prefixes, if there is one."""
    name = engine.server.load_options.get("cache_dir") if isinstance(engine, RemoteEngine) else None
    return {Path(name)} if name else set()


@contextmanager
def showing_load(name: str, *, quiet: bool = False) -> Iterator[ProgressCallback]:
    """Around the wait for a server that is loading its model."""
    if not quiet:
        note(f"Loading {name} in a background server. `ds4mlx ps` shows it, and `ds4mlx stop` ends it.")
    with progress_bars() as progress:
        yield progress

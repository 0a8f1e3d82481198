"""Flags that several commands share, made from the options' declarations.

A flag that is not given stays None, so that a setting or the library's own default applies.
"""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds4mlx.errors import InputError
from ds4mlx.files import as_path
from ds4mlx.options import GenerationOptions, LoadOptions, Option, Options, parse_count
from ds4mlx.settings import CommandOptions, flags_of, read_settings

if TYPE_CHECKING:
    from ds4mlx.hub import ModelRef

DEMO = "demo"
RELEASE = "v4.1"
DEFAULT_MODEL = "the running server's, the last one used, a downloaded one, or the demo"

_MEMORY_OPTIONS = ("memory", "context", "expert_slots", "prefill_chunk")

AddArgument = Callable[..., argparse.Action]


def add_flags(add: AddArgument, kind: type[Options], names: Iterable[str] | None = None) -> None:
    """Add a flag for each of these options, or for all of the class's that can be flags."""
    for name in flags_of(kind) if names is None else names:
        declared = kind.declared()[name]
        spellings = [f"--{spelling.replace('_', '-')}" for spelling in (name, *declared.aliases)]
        summary = declared.help.replace("%", "%%")
        if declared.default not in (None, (), "auto"):
            summary += f"; default: {shown(declared.default)}"
        if declared.is_switch:
            add(*spellings, dest=name, action=argparse.BooleanOptionalAction, help=summary)
        else:
            action = "extend" if declared.is_list else "store"
            add(*spellings, dest=name, action=action, type=flag_type(declared), metavar=declared.metavar, help=summary)


def flag_type(declared: Option) -> Callable[[str], Any]:
    """argparse's `type` for an option. A flag for a list gives one item, exactly as typed."""
    return partial(_flag_value, declared.check if declared.is_list else declared.parse)


def _flag_value(read: Callable[[str], Any], text: str) -> Any:
    try:
        return read(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_model_arguments(parser: argparse.ArgumentParser, *, default: str = DEFAULT_MODEL) -> None:
    """MODEL, and all that `choose_model` reads. `default` tells the user what runs when no model is named."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help=model_help(default))
    add_loading_arguments(parser)


def model_help(default: str = DEFAULT_MODEL) -> str:
    return f"a folder, {RELEASE}, v4, a Hub id or '{DEMO}'; default: {default}"


def add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("loading").add_argument
    add("--model", dest="model_flag", metavar="MODEL", help="the same as MODEL")
    add_flags(add, LoadOptions)
    add_download_arguments(parser)


def add_memory_arguments(add: AddArgument) -> None:
    add_flags(add, LoadOptions, _MEMORY_OPTIONS)


def add_download_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("downloading").add_argument
    add("--revision", help="a branch, tag or commit of a Hub id")
    add("--download-dir", type=path, metavar="FOLDER", help="where models from the Hub are kept; remembered")
    add("-y", "--yes", action="store_true", help="download without asking")


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("generating").add_argument
    add_flags(add, GenerationOptions)
    effort = flag_type(GenerationOptions.declared()["think"])
    add("--effort", dest="think", type=effort, metavar="LEVEL", help="how hard to reason: low, high, max, or 1 to 100")


def named_model(args: argparse.Namespace) -> str | None:
    """The model that the command line names, in either spelling."""
    if args.model and args.model_flag and args.model != args.model_flag:
        raise InputError(f"Two models are named, {args.model} and {args.model_flag}. Give one.")
    return args.model or args.model_flag


def model_ref(args: argparse.Namespace, default: str | None = None) -> ModelRef:
    """The model that the command line names, or else `default`, or else the one that every command defaults to."""
    from ds4mlx.background import default_model
    from ds4mlx.hub import ModelRef

    if source := named_model(args) or default:
        return ModelRef(source, args.revision, args.download_dir)
    ref = default_model(args.download_dir)
    return replace(ref, revision=args.revision or ref.revision)


def given_flags(args: argparse.Namespace, kind: type[Options]) -> dict[str, Any]:
    """The options of one class that the command line gives."""
    values = {name: getattr(args, name, None) for name in flags_of(kind)}
    return {name: value for name, value in values.items() if value is not None}


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    """The load options that flags give. `choose_model` adds the settings, which depend on the model."""
    return given_flags(args, LoadOptions)


def generate_options(args: argparse.Namespace) -> dict[str, Any]:
    """The generation options that flags give, over those of the settings."""
    return read_settings(GenerationOptions) | given_flags(args, GenerationOptions)


def command_options(args: argparse.Namespace) -> CommandOptions:
    return CommandOptions.of(read_settings(CommandOptions) | given_flags(args, CommandOptions))


# argparse words its complaints from these functions' names: "invalid tokens value: 'many'".


def tokens(text: str) -> int:
    return parse_count(text)


def path(text: str) -> Path:
    """A file or a folder."""
    return as_path(text)


def shown(value: Any) -> str:
    """An option's value as a user would type it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:g}"
    return shlex.join(value) if isinstance(value, list | tuple) else str(value)

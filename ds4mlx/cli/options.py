"""Flags that several commands share. Each carries the name of an argument of `load` or `generate`.

A flag that is not given stays None and is not passed on, so the defaults are the library's own.
"""

import argparse
import re
import shlex
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds4mlx.errors import InputError
from ds4mlx.files import as_path

if TYPE_CHECKING:
    from ds4mlx.hub import ModelRef

DEMO = "demo"
RELEASE = "v4.1"
DEFAULT_MODEL = "the running server's, the last one used, a downloaded one, or the demo"

LOAD_OPTIONS = (
    "dtype",
    "kernels",
    "exact",
    "memory",
    "context",
    "expert_slots",
    "max_sequences",
    "prefill_chunk",
    "page_cache",
    "mirrors",
    "cache_dir",
    "cache_size",
)
GENERATE_OPTIONS = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "stop", "think", "think_budget", "draft"),
)
SETTINGS = tuple(name.replace("_", "-") for name in GENERATE_OPTIONS)
SWITCHES = {"on": True, "off": False}


def add_model_arguments(parser: argparse.ArgumentParser, *, default: str = DEFAULT_MODEL) -> None:
    """MODEL, and all that `open_engine` reads. `default` tells the user what runs when no model is named."""
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help=f"a folder, {RELEASE}, v4, a Hub id or '{DEMO}'; default: {default}"
    )
    add_loading_arguments(parser)


def add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("loading").add_argument
    add("--model", dest="model_flag", metavar="MODEL", help="the same as MODEL")
    add_memory_arguments(add)
    add(
        "--max-sequences",
        type=int,
        metavar="N",
        help="how many replies run at once, up to 8; default: 8",
    )
    add(
        "--page-cache",
        action=argparse.BooleanOptionalAction,
        help="--no-page-cache reads streamed experts past the system's file cache",
    )
    add(
        "--mirror",
        dest="mirrors",
        action="append",
        metavar="FOLDER",
        help="a copy of the model on another disk, to share the reads of streamed experts; may be repeated",
    )
    add("--dtype", choices=("bfloat16", "float32"), help="of the activations; default: bfloat16")
    add(
        "--kernels",
        choices=("auto", "metal", "ops"),
        help="auto (default): the Metal kernels that pass their self-check; metal: all, unchecked; ops: none",
    )
    add(
        "--exact",
        action=argparse.BooleanOptionalAction,
        help="--no-exact allows faster kernels, with which drafting may change a reply",
    )
    add("--cache-dir", type=path, metavar="FOLDER", help="keep prompt prefixes on disk here")
    add("--cache-size", metavar="SIZE", help="the most that those prefixes may take, or 0 for none; default: 10GB")
    add_download_arguments(parser)


def add_local_argument(parser: argparse.ArgumentParser) -> None:
    """What `shared_engine` reads besides."""
    summary = "load the model in this process, and neither use nor start a server"
    parser.add_argument("--local", action=argparse.BooleanOptionalAction, help=summary)
    add_idle_argument(parser)


def add_idle_argument(parser: argparse.ArgumentParser) -> None:
    summary = "how long a server that this starts keeps the model in memory after its last use; default: 15"
    parser.add_argument("--idle-minutes", type=minutes, metavar="N", help=summary)


def add_memory_arguments(add: Callable[..., object]) -> None:
    add("--memory", metavar="SIZE", help="a budget, such as 96GB or 96GiB; default: what the machine can give")
    add("--context", type=tokens, metavar="TOKENS", help="the longest sequence to plan for, such as 8192 or 128K")
    add("--expert-slots", type=int, metavar="N", help="stream experts through a pool of N; default: the plan decides")
    add(
        "--prefill-chunk",
        type=tokens,
        metavar="TOKENS",
        help="how much of a prompt goes through a layer at once; default: the plan decides, up to 4096",
    )


def add_download_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("downloading").add_argument
    add("--revision", help="a branch, tag or commit of a Hub id")
    add("--download-dir", type=path, metavar="FOLDER", help="where models from the Hub are kept; remembered")
    add("-y", "--yes", action="store_true", help="download without asking")


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("generating").add_argument
    add("--max-tokens", type=tokens, metavar="TOKENS", help="the longest reply, reasoning included")
    add("--temperature", "--temp", type=float, metavar="T", help="0 always takes the likeliest token; default: 1")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens that add up to P; default: 1")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens; default: all")
    add("--min-p", type=float, metavar="P", help="drop tokens below P times the likeliest; default: 0")
    add("--seed", type=int, metavar="N", help="makes a reply repeatable")
    add("--repetition-penalty", type=float, metavar="X", help="above 1 discourages repeats; default: 1")
    add("--presence-penalty", type=float, metavar="X", help="taken from each token already used; default: 0")
    add("--frequency-penalty", type=float, metavar="X", help="the same, once for each use; default: 0")
    add("--stop", action="append", metavar="TEXT", help="end the answer before this text; may be repeated")
    add("--think", action=argparse.BooleanOptionalAction, help="reason before answering; default: on")
    add("--effort", dest="think", type=effort, metavar="LEVEL", help="how hard to reason: low, high, max, or 1 to 100")
    add("--think-budget", type=tokens, metavar="TOKENS", help="close the reasoning after this many tokens")
    add(
        "--draft",
        action=argparse.BooleanOptionalAction,
        help="always or never speculate with DSpark; default: whenever it is faster",
    )


def named_model(args: argparse.Namespace) -> str | None:
    """The model that the command line names, in either spelling."""
    if args.model and args.model_flag and args.model != args.model_flag:
        raise InputError(f"Two models are named, {args.model} and {args.model_flag}. Give one.")
    return args.model or args.model_flag


def model_ref(args: argparse.Namespace, default: str | None = None) -> "ModelRef":
    """The model that the command line names, or else `default`, or else the one that every command defaults to."""
    from ds4mlx.background import default_model
    from ds4mlx.hub import ModelRef

    if source := named_model(args) or default:
        return ModelRef(source, args.revision, args.download_dir)
    ref = default_model(args.download_dir)
    return replace(ref, revision=args.revision or ref.revision)


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    return _given(args, LOAD_OPTIONS)


def generate_options(args: argparse.Namespace) -> dict[str, Any]:
    return _given(args, GENERATE_OPTIONS)


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


# argparse words its complaints from these functions' names: "invalid tokens value: 'many'".


def tokens(text: str) -> int:
    """A count such as 4096, 4,096, 32K or 0.5M. K is 1,024, as in the names of context lengths."""
    count = text.strip().upper()
    if scaled := re.fullmatch(r"(\d{1,9}\.?\d*|\.\d+) ?([KM])", count):
        return int(float(scaled[1]) * (1 << 10 if scaled[2] == "K" else 1 << 20))
    return int(re.sub(r",(?=\d{3})", "", count))  # any other comma may be a decimal one


def effort(text: str) -> bool | int:
    """A number from 1 to 100, or one of the APIs' words for it."""
    from ds4mlx.options import EFFORTS

    words: dict[str, bool | int] = {"none": False, **SWITCHES, **EFFORTS}
    if text.lower() in words:
        return words[text.lower()]
    if not (text.isdecimal() and 1 <= int(text) <= 100):
        raise argparse.ArgumentTypeError(f"takes low, high, max, none or a number from 1 to 100, not {text!r}")
    return int(text)


def minutes(text: str | float) -> float:
    """A time from 0 minutes to a year, such as 15 or 0.5."""
    if not 0 <= float(text) <= 525_600:
        raise ValueError(text)
    return float(text)


def path(text: str) -> Path:
    """A file or a folder."""
    return as_path(text)


def checked(options: dict[str, Any]) -> dict[str, Any]:
    from ds4mlx.grammar import check_think_budget
    from ds4mlx.sampling import SamplingParams

    check_think_budget(options.get("think_budget"))
    SamplingParams(**{field.name: options[field.name] for field in fields(SamplingParams) if field.name in options})
    if options.get("max_tokens", 1) < 1:
        raise InputError(f"max-tokens is {options['max_tokens']}. It must be at least 1.")
    return options


def changed(options: dict[str, Any], name: str, value: str) -> dict[str, Any]:
    """`options` with one of them set as a user typed it: a flag's name and value, on, off or default."""
    flag = name.lower().lstrip("-").replace("_", "-")
    flag = {"temp": "temperature", "effort": "think"}.get(flag, flag)
    if flag not in SETTINGS:
        raise InputError(f"There is no setting called {name}. The settings are {', '.join(SETTINGS)}.")
    key = flag.replace("-", "_")
    word = value.lower()
    if word == "default" or (key, word) == ("draft", "auto"):
        return {other: kept for other, kept in options.items() if other != key}
    if key in ("think", "draft") and word in SWITCHES:
        return options | {key: SWITCHES[word]}
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_sampling_arguments(parser)
    try:
        values = shlex.split(value) if key == "stop" else [value]
        args = parser.parse_args([f"--{'effort' if key == 'think' else flag}={each}" for each in values])
    except (argparse.ArgumentError, ValueError) as error:
        takes = {
            "think": "on, off, low, high, max or an effort from 1 to 100",
            "draft": "on, off or auto",
            "stop": "words, or phrases in quotes",
        }.get(
            key, "a whole number" if key in ("max_tokens", "top_k", "seed", "think_budget") else "a number such as 0.7"
        )
        raise InputError(f"{flag} takes {takes}, not '{value}'.") from error
    return checked(options | generate_options(args))


def shown(value: Any) -> str:
    """A setting's value as `changed` would take it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return shlex.join(value) if isinstance(value, list) else str(value)

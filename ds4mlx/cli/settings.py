"""Generation options, checked before anything slow depends on them."""

import argparse
import shlex
from dataclasses import fields
from typing import Any

from ds4mlx.cli.options import GENERATE_OPTIONS, add_sampling_arguments, generate_options
from ds4mlx.errors import InputError

SETTINGS = tuple(name.replace("_", "-") for name in GENERATE_OPTIONS)
SWITCHES = {"on": True, "off": False}


def checked(options: dict[str, Any]) -> dict[str, Any]:
    from ds4mlx.sampling import Sampler

    Sampler(**{field.name: options[field.name] for field in fields(Sampler) if field.name in options})
    if options.get("max_tokens", 1) < 1:
        raise InputError(f"max-tokens is {options['max_tokens']}. It must be at least 1.")
    return options


def changed(options: dict[str, Any], name: str, value: str) -> dict[str, Any]:
    """`options` with one of them set as a user typed it: a flag's name and value, on, off or default."""
    flag = name.lower().lstrip("-").replace("_", "-")
    flag = {"temp": "temperature", "effort": "think"}.get(flag, flag)
    if flag not in SETTINGS:
        raise InputError(f"There is no setting called {name}. The settings are {', '.join(SETTINGS)}.")
    key, word = flag.replace("-", "_"), value.lower()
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
            "think": "on, off or an effort from 1 to 100",
            "draft": "on, off or auto",
            "stop": "words, or phrases in quotes",
        }.get(key, "a whole number" if key in ("max_tokens", "top_k", "seed") else "a number such as 0.7")
        raise InputError(f"{flag} takes {takes}, not '{value}'.") from error
    return checked(options | generate_options(args))


def shown(value: Any) -> str:
    """A setting's value as `changed` would take it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return shlex.join(value) if isinstance(value, list) else str(value)

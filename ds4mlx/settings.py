"""The user's `config.toml`, which gives the commands' defaults as top-level keys with the options' Python names."""

from __future__ import annotations

import difflib
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds4mlx.errors import InputError
from ds4mlx.files import as_path
from ds4mlx.options import GenerationOptions, LoadOptions, Option, Options, option
from ds4mlx.processes import DEFAULT_PORT


def _strings(values: Any) -> tuple[Any, ...]:
    return (values,) if isinstance(values, str) else tuple(values)


@dataclass(frozen=True, kw_only=True)
class CommandOptions(Options):
    """The options that only commands have, and that can be settings."""

    model: str | None = option(None, "the same as MODEL", "MODEL")
    local: bool = option(False, "load the model in this process, and neither use nor start a server")
    idle_minutes: float = option(
        15.0, "how long a server that this starts keeps the model after its last use", "N", minimum=0, maximum=525_600
    )
    system: str | None = option(None, "a system prompt", "TEXT")
    hide_reasoning: bool = option(False, "let the model think, but show only its answers")
    host: str = option("127.0.0.1", "the address to listen on; any but loopback needs an API key", "ADDRESS")
    port: int = option(DEFAULT_PORT, "the port to listen on, or 0 for any free one", "N", minimum=0, maximum=65535)
    api_key_file: Path | None = option(
        None, "a file that holds the API key", "FILE", description="a path", normalize=as_path
    )
    allow_host: tuple[str, ...] = option(
        (),
        "a host name that clients use for this Mac, or an app's origin; may be repeated",
        "NAME",
        description="a string or a list of strings",
        normalize=_strings,
    )
    stream_tool_calls: bool = option(False, "send a call's arguments as they are written, unchecked")


def settings_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "ds4mlx" / "config.toml"


def flags_of(kind: type[Options]) -> dict[str, Option]:
    """The options of one class that can be flags and settings."""
    return {name: declared for name, declared in kind.declared().items() if declared.is_flag}


def read_settings(kind: type[Options]) -> dict[str, Any]:
    """The checked settings that belong to one class of options. A fault anywhere in the file raises InputError."""
    path = settings_path()
    known = flags_of(GenerationOptions) | flags_of(LoadOptions) | flags_of(CommandOptions)
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        settings = {name: _checked(known, name, value) for name, value in document.items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except tomllib.TOMLDecodeError as error:
        raise InputError(f'In {path}: {error}. A line looks like model = "v4.1" or max_tokens = 500.') from error
    except (OSError, ValueError) as error:
        raise InputError(f"In {path}: {error}") from error
    return {name: value for name, value in settings.items() if name in flags_of(kind)}


def load_settings(*, is_demo: bool) -> dict[str, Any]:
    """The settings that are load options. Those that describe a real model's files or sizes do not suit the demo."""
    settings = read_settings(LoadOptions)
    if is_demo:
        return {name: value for name, value in settings.items() if name not in ("mirrors", "context", "expert_slots")}
    return settings


def _checked(known: dict[str, Option], name: str, value: Any) -> Any:
    if isinstance(value, dict):
        raise InputError(f"[{name}] is a table. Write the settings at the top level, such as max_tokens = 500.")
    if name not in known:
        meanings = {spelling: each.name for each in known.values() for spelling in (each.name, *each.aliases)}
        meanings["effort"] = "think"
        hint = "".join(f" Did you mean {meanings[near]}?" for near in difflib.get_close_matches(name, meanings, 1, 0.7))
        raise InputError(f"there is no setting called {name}.{hint}")
    declared = known[name]
    if isinstance(value, str) and not declared.is_list:
        return declared.parse(value)  # so that "128K" means what it does as a flag
    return declared.check(value)

"""What the command line remembers between runs: the last model, and where models are kept."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds4mlx.files import atomic_write
from ds4mlx.folders import data_folder

_SHAPES: dict[str, Callable[[Any], object]] = {
    "model": lambda value: _is_text(value.get("source") if isinstance(value, dict) else value),
    "download_dirs": lambda value: isinstance(value, list) and all(map(_is_text, value)),
    "models": lambda value: isinstance(value, dict) and all(each is None or _is_text(each) for each in value.values()),
}


def recall(name: str) -> Any:
    """A remembered value, or None. One that an edit has given the wrong shape is named and ignored."""
    value = _read().get(name)
    if value is None or _SHAPES[name](value):
        return value
    logging.getLogger("ds4mlx").warning("In %s, %r cannot be understood and is ignored.", _file(), name)
    return None


def remember(name: str, value: Any) -> None:
    """A failure is only a notice: the command can do its work without."""
    known = _read()
    if known.get(name) == value:
        return
    try:
        data_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(_file(), mode=0o600) as file:
            file.write(json.dumps(known | {name: value}, indent=2).encode() + b"\n")
    except OSError as error:
        logging.getLogger("ds4mlx").warning("Cannot write %s: %s.", _file(), error.strerror)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _file() -> Path:
    return data_folder() / "preferences.json"


def _read() -> dict[str, Any]:
    try:
        return dict(json.loads(_file().read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        logging.getLogger("ds4mlx").warning("%s cannot be read (%s) and is ignored.", _file(), error)
        return {}

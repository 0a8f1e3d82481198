"""JSON as clients really send it: with half a character, a NaN, or null in the place of a list."""

import json
import math
import re
from typing import Any, NoReturn

Json = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_DEPTH = 100  # the renderer's JSON reader gives up at 128


def as_object(value: Any) -> Json:
    """`value` if it is an object, or else an empty one."""
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    """The items of a list but for its nulls. Any other value stands for a list of one."""
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]


def as_text(value: Any) -> str:
    """A string as valid Unicode, nothing for null, and any other value as JSON."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    return "" if value is None else json.dumps(well_formed(value), ensure_ascii=False)


def first_given(*values: Any) -> Any:
    """The first value that is neither null nor empty. Zero and false count as given."""
    return next((value for value in values if value not in (None, "", [], {})), None)


def well_formed(value: Any, depth: int = 0) -> Any:
    """The nearest value that any JSON library takes."""
    if isinstance(value, str):
        return as_text(value)
    if isinstance(value, dict | list) and depth >= _MAX_DEPTH:
        return {}
    if isinstance(value, dict):
        return {as_text(key): well_formed(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [well_formed(item, depth + 1) for item in value]
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return float(value) if value.bit_length() < 1024 else None
    return None if isinstance(value, float) and not math.isfinite(value) else value


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return False
    return True


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def whole_as_int(value: Any) -> Any:
    """A whole float as an int, and any other value as it is. Some programs write every number with a decimal point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value

"""JSON as clients really send it: with half a character, a NaN, or null in the place of a list."""

import json
import math
import re
from typing import Any, NoReturn

from ds4mlx.errors import InputError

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


def checked_schema(schema: Json, subject: str) -> Json:
    """A well-formed copy of a schema. One that `well_formed` would cut, or that is not JSON, is refused."""
    level: list[Any] = [schema]
    for _ in range(_MAX_DEPTH):
        items = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        level = list({id(item): item for item in items if isinstance(item, dict | list | tuple)}.values())
        if not level:
            break
    else:
        raise InputError(f"{subject} is nested more than {_MAX_DEPTH} levels deep. Move its inner parts to $defs.")
    try:
        return dict(well_formed(json.loads(json.dumps(schema))))
    except (TypeError, ValueError) as error:
        raise InputError(f"{subject} must hold only JSON values: {error}.") from error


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

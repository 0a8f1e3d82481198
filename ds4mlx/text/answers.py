"""The `schema` of a Python caller: a JSON schema, or a pydantic class. pydantic itself is never imported."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from typing import Any

from ds4mlx.errors import InputError

Schema = Mapping[str, Any] | type

log = logging.getLogger("ds4mlx")


def json_schema(schema: Schema | None) -> Mapping[str, Any] | None:
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        return dict(schema.model_json_schema())
    if isinstance(schema, Mapping):
        return dict(schema)
    if schema is not None:
        raise InputError(f"schema must be a JSON schema or a pydantic class, not {schema!r:.80}.")
    return None


def parse_answer(text: str, schema: Schema) -> Any:
    """The value or the instance that an answer spells. None if one of the class's own validators refuses it."""
    try:
        return getattr(schema, "model_validate_json", json.loads)(text)
    except ValueError as error:
        log.warning("The answer could not be parsed, so only its text is returned. %s", error)
        return None

"""The format that an answer must have, and the check of a finished answer against it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ds4mlx.errors import Error, InputError
from ds4mlx.text.json_values import Json, checked_schema

ASSERTIONS = {
    *("type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems", "contains"),
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames", "required"),
    *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}
"""The keywords of JSON Schema that a value can fail."""

_WRAPPER_KEYS = "response_format", "format", "json_schema", "schema", "function", "parameters", "input_schema"


class InvalidAnswer(Error):
    """The error for a finished answer that breaks a rule which could not be enforced while it was written."""


@dataclass(frozen=True)
class AnswerFormat:
    """What an answer must be: JSON that fits `schema`, a match of `regex` or `grammar`, or else any JSON object."""

    schema: Json | None = None
    regex: str | None = None
    grammar: str | None = None  # in GBNF or Lark
    strict: bool = False  # what cannot be enforced is refused, not left to `parse`
    model: Any = None  # the pydantic class that `schema` was made from

    @property
    def is_json(self) -> bool:
        return self.regex is None and self.grammar is None

    def parse(self, text: str) -> Any:
        """The JSON value, pydantic instance or text that a finished answer stands for. Raises InvalidAnswer."""
        # Imported here, since jsonschema takes a tenth of a second to load.
        from ds4mlx.text.validation import regex_error, schema_error

        if not self.is_json:
            if self.regex is not None and (reason := regex_error(text, self.regex)):
                raise InvalidAnswer(f"The answer does not fit its regular expression: {reason}.")
            return text
        try:
            value = self.model.model_validate_json(text) if self.model else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidAnswer(f"The answer does not fit its schema: {error}") from error
        if self.schema and not self.model and (reason := schema_error(value, self.schema)):
            raise InvalidAnswer(f"The answer does not fit its schema: {reason}.")
        return value


def schema_format(schema: Any, strict: bool = False) -> AnswerFormat:
    """The format for a pydantic class or a JSON schema, which may still be in the wrapper of an API's request."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        return AnswerFormat(checked_schema(schema.model_json_schema(), "The schema"), strict=strict, model=schema)
    if not isinstance(schema, Mapping):
        raise InputError(f"schema must be a JSON schema or a pydantic class, not {schema!r:.80}.")
    schema = _unwrapped(checked_schema(dict(schema), "The schema"))
    if schema == {"type": "json_object"}:
        return AnswerFormat()
    if schema and not _is_schema(schema):
        raise InputError(
            f"The schema constrains nothing: {', '.join(list(schema)[:5]):.200} would allow any value. A schema looks "
            'like {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}.'
        )
    return AnswerFormat(schema, strict=strict)


def escaped(text: str) -> str:
    """A regular expression that matches just this text. llguidance refuses some of the escapes of `re.escape`."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _unwrapped(schema: Json) -> Json:
    """The schema inside a `response_format` or a tool's declaration, or else the schema itself."""
    wrapped = [schema[key] for key in _WRAPPER_KEYS if isinstance(schema.get(key), dict)]
    return _unwrapped(wrapped[0]) if wrapped and not _is_schema(schema) else schema


def _is_schema(schema: Json) -> bool:
    """Whether an object has an assertion. Wrappers use the keys `type` and `format` too."""
    keywords = schema.keys() & ASSERTIONS
    if schema.get("type") in ("json_schema", "function"):
        keywords.discard("type")
    if not isinstance(schema.get("format"), str):
        keywords.discard("format")
    return bool(keywords)

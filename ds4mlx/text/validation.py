"""The check of a value against a whole JSON schema, by jsonschema, in bounded time and without fetching anything."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import regex
from jsonschema import ValidationError
from referencing import Registry

from ds4mlx.text.json_values import Json, as_object

MAX_SECONDS = 2.0
"""The CPU time that a check may take. Unions and patterns can need time that is exponential in their size."""

_TOO_SLOW = f"it cannot be checked within the limits of {MAX_SECONDS:g} s and of Python's recursion"

Keyword = Callable[[Any, Any, Any, Json], Iterable[ValidationError]]
"""jsonschema's check of one keyword, given the validator, the keyword's value, the instance and the schema."""


def schema_error(value: Any, schema: Json) -> str:
    """Where and why a value fails a schema, or nothing if it fits. A keyword that is itself invalid is passed over."""
    draft = jsonschema.validators.validator_for(
        {"$schema": str(schema.get("$schema"))}, default=jsonschema.Draft202012Validator
    )
    keywords = {
        # Schemas use these two whichever draft they name.
        **{name: jsonschema.Draft7Validator.VALIDATORS[name] for name in ("const", "dependencies")},
        **draft.VALIDATORS,
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
    }
    deadline = time.thread_time() + MAX_SECONDS
    validator = jsonschema.validators.extend(
        draft, {name: _guarded(check, deadline) for name, check in keywords.items()}
    )
    # With `$schema`, a reference to the root would switch to the draft's own class. An empty registry fetches nothing.
    root = {keyword: item for keyword, item in schema.items() if keyword != "$schema"}
    try:
        error = jsonschema.exceptions.best_match(validator(root, registry=Registry()).iter_errors(value))
    except (TimeoutError, RecursionError):
        return _TOO_SLOW
    return f"{error.json_path} fails {error.validator} ({error.message:.200})" if error else ""


def regex_error(text: str, pattern: str) -> str:
    """Why a whole text is no match of a pattern, or nothing if it is one."""
    try:
        return "" if regex.fullmatch(pattern, text, timeout=MAX_SECONDS, concurrent=True) else "it is no match"
    except TimeoutError:
        return _TOO_SLOW
    except regex.error as error:
        return f"the expression is invalid ({error})"


def _guarded(check: Keyword, deadline: float) -> Keyword:
    def guarded(validator: Any, argument: Any, instance: Any, schema: Json) -> Iterator[ValidationError]:
        if time.thread_time() > deadline:
            raise TimeoutError
        if instance is None and schema.get("nullable") is True:  # OpenAPI's
            return
        try:
            yield from check(validator, argument, instance, schema) or ()
        except (TimeoutError, RecursionError):
            raise
        except Exception:  # a malformed keyword raises anything, and a reference to another file is unresolvable
            return

    return guarded


def _multiple_of(validator: Any, step: Any, instance: Any, schema: Json) -> Iterator[ValidationError]:
    """Compares decimals. jsonschema divides floats, and so refuses 0.3 as a multiple of 0.1."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield ValidationError(f"{instance} is not a multiple of {step}")


# jsonschema's own versions of the next three use `re`, which has no time limit, holds the GIL and lacks \p{...}.


def _pattern(validator: Any, pattern: str, instance: Any, schema: Json) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not _search(pattern, instance):
        yield ValidationError(f"{instance!r:.80} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Json, instance: Any, schema: Json) -> Iterator[ValidationError]:
    for key, item in as_object(instance).items():
        for pattern, subschema in patterns.items():
            if _search(pattern, key):
                yield from validator.descend(item, subschema, path=key)


def _additional_properties(validator: Any, subschema: Any, instance: Any, schema: Json) -> Iterator[ValidationError]:
    patterns = schema.get("patternProperties", {})
    for key, item in as_object(instance).items():
        if key in schema.get("properties", {}) or any(_search(pattern, key) for pattern in patterns):
            continue
        if subschema is False:
            yield ValidationError(f"the key {key!r} is not allowed")
        else:
            yield from validator.descend(item, subschema, path=key)


def _search(pattern: str, text: str) -> bool:
    return bool(regex.search(pattern, text, timeout=MAX_SECONDS, concurrent=True))

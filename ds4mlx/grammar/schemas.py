"""JSON schemas, rewritten into the form that llguidance compiles."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from ds4mlx.text.json_values import Json, as_list, as_object

Rewrite = Callable[[Json], Json]
"""Changes one schema object, and leaves its subschemas to the caller."""

_SUBSCHEMAS = {"items", "additionalItems", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_SUBSCHEMAS_BY_NAME = {"properties", "patternProperties"}
_NOT_ASSERTIONS = {
    *("$schema", "$id", "$anchor", "$comment", "$defs", "definitions", "title", "description", "default", "examples"),
    *("example", "deprecated", "readOnly", "writeOnly", "contentMediaType", "contentEncoding", "discriminator"),
    "nullable",
}
_VACUOUS = {"uniqueItems": False, "propertyNames": {"type": "string"}}  # generators write them, and llguidance refuses
_FORMATS = "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"
_SHAPE = {"$ref", "type", "enum", "const", "items", "prefixItems", "anyOf", "allOf"}
_COMBINATORS = {"anyOf", "oneOf", "allOf", "$ref"}
_ABOUT_KEYS = {"properties", "required", "additionalProperties", "patternProperties", "minProperties"}
_MAX_INTEGER = 9 * 10**18  # llguidance cannot take the bounds of a 64-bit integer, which some generators spell out
_ZOD_EMAIL_DOTS = r"(?!\.)(?!.*\.\.)"  # look-aheads against misplaced dots, which the format rules out as well
_MAX_UNORDERED_KEYS = 32  # of one object, since llguidance compares each pair of them
_REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")


class Unenforceable(Exception):
    """The error for a schema that cannot be made into a grammar. Its message is the reason."""


def assertions(schema: Json) -> Json:
    """The keywords that a value can fail. A format that llguidance does not know is only a hint, as in the standard."""
    if schema.get("nullable") is True:
        return _or_null(schema)
    kept = {key: value for key, value in schema.items() if key not in _NOT_ASSERTIONS and not key.startswith("x-")}
    if kept.get("format") not in _FORMATS:
        kept.pop("format", None)
    for keyword, harmless in _VACUOUS.items():
        if kept.get(keyword) == harmless:
            del kept[keyword]
    if "discriminator" in schema and "oneOf" in kept and "anyOf" not in kept:
        kept["anyOf"] = kept.pop("oneOf")  # its branches exclude each other, though llguidance cannot prove it
    if kept.get("not") == {}:  # zod's `undefined`, which no JSON value is
        return {"enum": []}
    if kept.get("format") == "email" and isinstance(kept.get("pattern"), str):
        kept["pattern"] = kept["pattern"].replace(_ZOD_EMAIL_DOTS, "")
    if "integer" in as_list(kept.get("type")):
        for keyword, tighter, limit in ("minimum", max, -_MAX_INTEGER), ("maximum", min, _MAX_INTEGER):
            if isinstance(kept.get(keyword), int | float):
                kept[keyword] = tighter(kept[keyword], limit)
    return kept


def shape(schema: Json) -> Json:
    """Only the types, names and enums of a schema, with the keys of its objects in any order.

    This is for the arguments of a tool that is not strict. A bound would be met by cutting the value short, and a fixed
    order by leaving a key out, and either does more harm than a complaint from the tool.
    """
    if schema.get("nullable") is True:
        return _or_null(schema)
    kept = {keyword: value for keyword, value in schema.items() if keyword in _SHAPE}
    if "oneOf" in schema:
        kept.setdefault("anyOf", schema["oneOf"])
    properties = as_object(schema.get("properties"))
    if "patternProperties" not in schema and len(properties) <= _MAX_UNORDERED_KEYS:
        if properties:  # llguidance orders `properties`, but not these
            kept["patternProperties"] = {_only(name): value for name, value in properties.items()}
        if "additionalProperties" in schema:
            kept["additionalProperties"] = schema["additionalProperties"]
    return kept


def standalone(schema: Any, root: Json, rewrite: Rewrite, max_keys: float = math.inf) -> Json:
    """A part of `root` as a document of its own, with `rewrite` applied throughout and its objects closed.

    The standard allows an object other keys unless they are forbidden, but whoever lists the keys wants no more. A
    document that assembles objects from parts stays open, since no one part lists all of their keys. Once the
    objects have listed `max_keys` keys between them, the later ones may hold anything.
    """
    assembled = False

    def closed(node: Json) -> Json:
        nonlocal assembled
        assembled |= bool(node.keys() & _COMBINATORS and node.keys() & _ABOUT_KEYS)
        assembled |= len(as_list(node.get("allOf"))) > 1
        names = as_object(node.get("properties"))
        lists_all = all(isinstance(name, str) and name in names for name in as_list(node.get("required")))
        is_silent = node.keys() & _ABOUT_KEYS <= {"properties", "required"}
        return rewrite(node | {"additionalProperties": False} if names and lists_all and is_silent else node)

    document = _extracted(schema, root, closed, max_keys)
    return _extracted(schema, root, rewrite, max_keys) if assembled else document


def _extracted(schema: Any, root: Json, rewrite: Rewrite, keys_left: float) -> Json:
    """A rewritten copy of a part of `root`, with all that it refers to."""
    references: list[str] = []

    def convert(node: Any) -> Any:
        nonlocal keys_left
        if isinstance(node, list):
            return [convert(item) for item in node]
        if not isinstance(node, dict):
            return node
        node = _with_listed_keys(node, root)
        if keys_left <= 0:
            node = {keyword: value for keyword, value in node.items() if keyword not in _ABOUT_KEYS}
        keys_left -= len(as_object(node.get("properties")))
        converted = {}
        for keyword, value in rewrite(node).items():
            if keyword == "$ref":
                if value not in references:
                    references.append(value)
                value = f"#/$defs/{references.index(value)}"
            elif keyword in _SUBSCHEMAS:
                value = convert(value)
            elif keyword in _SUBSCHEMAS_BY_NAME and isinstance(value, dict):
                value = {name: convert(item) for name, item in value.items()}
            converted[keyword] = value
        return converted

    document = convert({} if schema is True else schema if isinstance(schema, dict) else {"allOf": [schema]})
    definitions = {}
    for index, reference in enumerate(references):  # the list grows as definitions refer to others
        definitions[str(index)] = convert(_resolve(reference, root))
    return document | {"$defs": definitions} if definitions else document


def _with_listed_keys(schema: Json, root: Json) -> Json:
    """A mapping whose keys come from an enum, as pydantic and zod write one, as an object that lists those keys."""
    if "propertyNames" not in schema or schema.keys() & {"properties", "patternProperties"}:
        return schema
    names = assertions(as_object(dereferenced(schema["propertyNames"], root)))
    if names.keys() - {"type"} != {"enum"}:
        return schema
    keys = [name for name in as_list(names["enum"]) if isinstance(name, str)]
    listed = {"properties": dict.fromkeys(keys, schema.get("additionalProperties", {})), "additionalProperties": False}
    return {keyword: value for keyword, value in schema.items() if keyword != "propertyNames"} | listed


def alternatives(schema: Any, root: Json) -> list[Any]:
    """The branches of a union, with those of any union among them, each once. Any other schema is its own one."""
    found = []
    seen = set()
    waiting = [schema]
    while waiting:
        branch = dereferenced(waiting.pop(), root)
        if id(branch) in seen:
            continue
        seen.add(id(branch))
        keywords = assertions(as_object(branch))
        if keywords.keys() in ({"anyOf"}, {"oneOf"}):
            waiting += as_list(keywords.popitem()[1])
        else:
            found.append(branch)
    return found


def dereferenced(schema: Any, root: Json) -> Any:
    """What a schema stands for, if it is no more than a reference, and otherwise the schema itself."""
    seen = []
    while isinstance(schema, dict) and assertions(schema).keys() == {"$ref"}:
        if schema["$ref"] in seen:
            raise Unenforceable(f"the reference {schema['$ref']} leads only to itself")
        seen.append(schema["$ref"])
        schema = _resolve(schema["$ref"], root)
    return schema


def _resolve(reference: Any, root: Json) -> Any:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise Unenforceable(f"the reference {reference!r} is not a JSON pointer into the same schema")
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise Unenforceable(f"the reference {reference!r} leads nowhere") from None
    return target


def _or_null(schema: Json) -> Json:
    """The union that OpenAPI's `nullable` stands for."""
    return {"anyOf": [schema | {"nullable": False}, {"type": "null"}]}


def _only(name: str) -> str:
    """A pattern that matches just this name."""
    return "^" + _REGEX_SYNTAX.sub(r"\\\g<0>", name) + "$"

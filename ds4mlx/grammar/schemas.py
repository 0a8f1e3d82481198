"""JSON schemas, rewritten into documents that llguidance compiles: exactly, or with as little left out as will do."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from referencing import Registry
from referencing.jsonschema import DRAFT202012, specification_with

from ds4mlx.grammar.lark import OverLimit, Unenforceable, check_pattern, compiles
from ds4mlx.text.answers import ASSERTIONS, escaped
from ds4mlx.text.json_values import Json, as_list, as_object

MAX_SUBSCHEMAS = 50_000
MAX_PATTERN_PROPERTIES = 400  # llguidance compares each pair of them
MAX_REFERENCE_DEPTH = 1000  # llguidance follows references by recursion, and overflows its stack at about 2,000 levels

_SUBSCHEMAS = {"items", "additionalItems", "additionalProperties"}
_SUBSCHEMA_LISTS = {"items", "prefixItems", "anyOf", "oneOf", "allOf"}
_SUBSCHEMAS_BY_NAME = {"properties", "patternProperties"}
_COMBINATORS = {"anyOf", "oneOf", "allOf", "$ref"}
_CONDITIONS = {"if", "dependencies", "dependentRequired", "dependentSchemas"}
_ABOUT_KEYS = {"properties", "required", "additionalProperties", "patternProperties", "minProperties"}
_SHAPE = {"type", "enum", "const", "items", "prefixItems", "properties", "required", *_COMBINATORS}
_VACUOUS = {"uniqueItems": False, "propertyNames": {"type": "string"}}  # generators write them, and llguidance refuses
_FORMATS = "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"
_MAX_INTEGER = 9 * 10**18  # llguidance cannot take the bounds of a 64-bit integer, which some generators spell out
_ZOD_EMAIL_DOTS = r"(?!\.)(?!.*\.\.)"  # look-aheads against misplaced dots, which the format rules out as well
_MAX_UNORDERED_KEYS = 32  # of one object, since they become patterns


class Form(NamedTuple):
    """One way to rewrite a schema for llguidance."""

    rewrite: Callable[[Json], Json]  # changes the assertions of one schema object, but not its subschemas
    strict: bool = False  # a part that is malformed or cannot be found is an error, and does not allow any value
    merged: bool = False  # intersections are worked out here, loosely, since llguidance's can fail or take very long
    closed: bool = True  # an object that lists its keys gets no others
    max_keys: float = math.inf  # once objects have listed this many keys between them, later ones may hold anything


class RootSchema:
    """A whole schema, against which the references of its parts are resolved. Nothing is ever fetched."""

    def __init__(self, schema: Json, check_time: Callable[[], None]) -> None:
        self.schema = schema
        self.check_time = check_time  # raises once the request's grammar has taken too long
        self.unresolved: set[str] = set()  # the references that were met and lead nowhere
        self._targets: dict[str, Any] = {}
        self._resolver: Any = None

    def standalone(self, schema: Any, form: Form) -> Json:
        """A part of the schema as a document of its own, with a copy of all that it refers to.

        The standard allows an object other keys unless they are forbidden, but whoever lists the keys wants no more. A
        document that assembles objects from parts stays open, since no one part lists all of their keys.
        """
        copy = _Copy(self, form)
        document = copy.document(schema)
        if form.closed and copy.assembles_objects:
            return _Copy(self, form._replace(closed=False)).document(schema)
        return document

    def resolve(self, reference: Any, strict: bool) -> Any:
        """The schema that a `$ref` names."""
        reference = str(reference)
        if reference not in self._targets:
            self._targets[reference] = self._look_up(reference)
        if self._targets[reference] is not None:
            return self._targets[reference]
        if strict:
            raise Unenforceable(f"the reference {reference!r} leads to nothing within the schema")
        self.unresolved.add(reference)
        return {}

    def merged(self, schema: Any, settled: Collection[int] = ()) -> Json:
        """The assertions of a schema, its `$ref` and its `allOf` as one object, which allows at least as much.

        Keys and required keys add up. Of any other keyword that occurs twice, the first stays. A union is left out
        if the id of its list of branches is in `settled`.
        """
        merged: Json = {}
        seen = set()
        waiting = [schema]
        while waiting:
            part = waiting.pop()
            if id(part) in seen:
                continue
            seen.add(id(part))
            keywords = {name: value for name, value in assertions(as_object(part)).items() if id(value) not in settled}
            waiting += reversed(as_list(keywords.pop("allOf", None)))
            if "$ref" in keywords:
                waiting.append(self.resolve(keywords.pop("$ref"), strict=False))
            for name in _SUBSCHEMAS_BY_NAME & keywords.keys():
                merged[name] = as_object(merged.get(name)) | as_object(keywords.pop(name))
            if "required" in keywords:
                merged["required"] = merged.get("required", []) + as_list(keywords.pop("required"))
            merged = keywords | merged
        return merged

    def dereferenced(self, schema: Any, strict: bool) -> Any:
        """What a schema stands for, if it is no more than a reference, and otherwise the schema itself."""
        seen = set()
        while isinstance(schema, dict) and assertions(schema).keys() == {"$ref"}:
            if id(schema) in seen:
                raise Unenforceable(f"the reference {schema['$ref']} leads only to itself")
            seen.add(id(schema))
            schema = self.resolve(schema["$ref"], strict)
        return schema

    def _look_up(self, reference: str) -> Any:
        with suppress(Exception):  # `referencing` raises many kinds for a schema that is malformed
            if self._resolver is None:
                draft = specification_with(str(self.schema.get("$schema")), default=DRAFT202012)
                self._resolver = Registry().resolver_with_root(draft.create_resource(self.schema))
            return self._resolver.lookup(reference).contents
        return None


class _Copy:
    """The making of one standalone document. Definition 0 is the document's top level."""

    def __init__(self, root: RootSchema, form: Form) -> None:
        self.assembles_objects = False
        self._root = root
        self._form = form
        self._keys_left = form.max_keys
        self._subschemas = 0
        self._patterns = 0
        self._sources: list[Any] = []  # of the definitions
        self._numbers: dict[int, int] = {}  # of the definitions, by the id of their source
        self._links: list[dict[int, int]] = []  # for each definition, those that it refers to, and from what depth
        self._settled: dict[int, set[int]] = {}  # by the id of a branch, those of the unions that have led to it

    def document(self, schema: Any) -> Json:
        self._sources.append(schema)
        definitions = {}
        for number, source in enumerate(self._sources):  # the list grows as definitions refer to others
            self._links.append({})
            definitions[str(number)] = self._converted(source, depth=1)
        if _longest_path(self._links) > MAX_REFERENCE_DEPTH:
            raise OverLimit(f"its references can lead more than {MAX_REFERENCE_DEPTH:,} levels deep")
        top = definitions.pop("0")
        if not isinstance(top, dict):
            top = {} if top is True else {"allOf": [top]}
        return top | {"$defs": definitions} if definitions else top

    def _converted(self, schema: Any, depth: int) -> Any:
        self._root.check_time()
        self._subschemas += 1
        if self._subschemas > MAX_SUBSCHEMAS:
            raise OverLimit(f"it has more than {MAX_SUBSCHEMAS:,} subschemas")
        if not isinstance(schema, dict):
            return schema if self._form.strict or isinstance(schema, bool) else {}
        keywords = assertions(schema)
        if self._form.merged and keywords.keys() & _COMBINATORS and keywords.keys() != {"$ref"}:
            if depth > 1:  # a definition is made once, so that merging a recursive schema ends
                return {"$ref": self._reference(schema, depth)}
            keywords = self._without_intersections(schema)
        converted = {}
        for keyword, value in self._form.rewrite(self._with_keys_settled(keywords)).items():
            if keyword == "$ref":
                value = self._reference(self._root.dereferenced({"$ref": value}, self._form.strict), depth)
            elif keyword in _SUBSCHEMA_LISTS and isinstance(value, list):
                value = [self._converted(item, depth + 1) for item in value]
            elif keyword in _SUBSCHEMAS:
                value = self._converted(value, depth + 1)
            elif keyword in _SUBSCHEMAS_BY_NAME and isinstance(value, dict):
                value = {name: self._converted(item, depth + 1) for name, item in value.items()}
            converted[keyword] = value
        return converted

    def _without_intersections(self, schema: Json) -> Json:
        """A schema object merged, and with the keywords that stand beside a union moved into each of its branches."""
        settled = self._settled.get(id(schema), set())
        rest = self._root.merged(schema, settled)
        unions = [rest.pop(keyword) for keyword in ("oneOf", "anyOf") if keyword in rest]
        if not unions or not isinstance(unions[0], list):
            return rest
        if not rest:
            return {"anyOf": unions[0]}
        branches = [{"allOf": [rest, branch]} for branch in unions[0]]
        for branch in branches:  # in OpenAPI's style of inheritance, each branch refers back to its union
            self._settled[id(branch)] = settled | {id(unions[0])}
        return {"anyOf": branches}

    def _reference(self, source: Any, depth: int) -> str:
        number = self._numbers.setdefault(id(source), len(self._sources))
        if number == len(self._sources):
            self._sources.append(source)
        self._links[-1][number] = max(depth, self._links[-1].get(number, 0))
        return f"#/$defs/{number}"

    def _with_keys_settled(self, schema: Json) -> Json:
        """A schema object that is closed if the form says so, or says nothing of keys once too many are listed."""
        if self._keys_left <= 0:
            return {keyword: value for keyword, value in schema.items() if keyword not in _ABOUT_KEYS}
        schema = self._with_listed_keys(schema)
        names = as_object(schema.get("properties"))
        self._keys_left -= len(names)
        self._patterns += len(as_object(schema.get("patternProperties")))
        if self._patterns > MAX_PATTERN_PROPERTIES:
            raise OverLimit(f"it has more than {MAX_PATTERN_PROPERTIES} patternProperties")
        if schema.keys() & (_COMBINATORS | _CONDITIONS) and schema.keys() & _ABOUT_KEYS:
            self.assembles_objects = True
        if len(as_list(schema.get("allOf"))) > 1:
            self.assembles_objects = True
        lists_required = all(isinstance(name, str) and name in names for name in as_list(schema.get("required")))
        is_silent_on_others = schema.keys() & _ABOUT_KEYS <= {"properties", "required"}
        if self._form.closed and names and lists_required and is_silent_on_others:
            return schema | {"additionalProperties": False}
        return schema

    def _with_listed_keys(self, schema: Json) -> Json:
        """A mapping whose keys come from an enum, as pydantic and zod write one, as an object that lists those keys."""
        if "propertyNames" not in schema or schema.keys() & _SUBSCHEMAS_BY_NAME:
            return schema
        names = assertions(as_object(self._root.dereferenced(schema["propertyNames"], self._form.strict)))
        if names.keys() - {"type"} != {"enum"}:
            return schema
        keys = [name for name in as_list(names["enum"]) if isinstance(name, str)]
        rest = {keyword: value for keyword, value in schema.items() if keyword != "propertyNames"}
        properties = dict.fromkeys(keys, schema.get("additionalProperties", {}))
        return rest | {"properties": properties, "additionalProperties": False}


def assertions(schema: Json) -> Json:
    """The keywords that a value can fail. A format that llguidance does not know is only a hint, as in the standard."""
    if schema.get("nullable") is True:  # OpenAPI's
        return {"anyOf": [schema | {"nullable": False}, {"type": "null"}]}
    kept = {keyword: value for keyword, value in schema.items() if keyword in ASSERTIONS}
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


def _exact(schema: Json) -> Json:
    check_pattern(schema.get("pattern"))
    return schema


def _enforceable(schema: Json) -> Json:
    """A schema object without each keyword that llguidance refuses by itself, such as a pattern with a look-ahead."""
    kept = {keyword: value for keyword, value in schema.items() if compiles(_alone(schema, keyword))}
    try:
        check_pattern(kept.get("pattern"))
    except Unenforceable:
        del kept["pattern"]
    if "patternProperties" in schema.keys() - kept.keys():
        kept.pop("additionalProperties", None)  # it would apply to the patterns' keys too
    return kept


def _alone(schema: Json, keyword: str) -> Json:
    """One keyword of a schema object, with nothing in its subschemas."""
    value = schema[keyword]
    if keyword in ("minProperties", "maxProperties"):  # llguidance can count keys only if few are optional
        keys = {"properties": dict.fromkeys(as_object(schema.get("properties")), True)}
        others = schema.get("additionalProperties") is not False or "patternProperties" in schema
        return keys | {"required": schema.get("required", []), "additionalProperties": others, keyword: value}
    if keyword in _SUBSCHEMAS or keyword == "$ref":
        return {}
    if keyword in _SUBSCHEMA_LISTS and isinstance(value, list):
        return {}
    if keyword in _SUBSCHEMAS_BY_NAME and isinstance(value, dict):
        return {keyword: dict.fromkeys(value, True)} if keyword == "patternProperties" else {}
    return {keyword: value}


def _shape(schema: Json) -> Json:
    """Only the types, keys and enums of a schema object."""
    kept = _SHAPE if "patternProperties" in schema else {*_SHAPE, "additionalProperties"}
    return _enforceable({keyword: value for keyword, value in schema.items() if keyword in kept})


def _unordered_shape(schema: Json) -> Json:
    """`_shape` with the keys in any order, and so none of them required: llguidance orders `properties` only."""
    kept = _shape(schema)
    kept.pop("required", None)
    properties = kept.pop("properties", {})
    if len(properties) > _MAX_UNORDERED_KEYS:
        kept.pop("additionalProperties", None)
    elif properties:
        kept["patternProperties"] = {f"^{escaped(name)}$": value for name, value in properties.items()}
    return kept


def _longest_path(links: list[dict[int, int]]) -> int:
    """An upper bound on the levels of any path through the definitions that enters none of them twice."""
    depths: dict[int, int] = {}  # of the definitions that lead to no cycle
    sorter = TopologicalSorter(dict(enumerate(links)))
    with suppress(CycleError):
        sorter.prepare()
    while ready := sorter.get_ready():
        for number in ready:
            depths[number] = max((depth + depths[target] for target, depth in links[number].items()), default=0)
        sorter.done(*ready)
    recursive = (max(targets.values()) for number, targets in enumerate(links) if number not in depths)
    return sum(recursive) + max(depths.values(), default=0)


EXACT = Form(_exact, strict=True)

COARSE_FORMS = Form(_shape, merged=True, max_keys=1000), Form(_shape, merged=True, max_keys=1)

ANSWER_FORMS = (
    Form(_enforceable),
    Form(_enforceable, merged=True),
    Form(_shape, merged=True),
    *COARSE_FORMS,
)
"""For an answer that is not strict, from the tightest form to the loosest. The first that compiles is used."""

ARGUMENT_FORM = Form(_unordered_shape, merged=True, closed=False, max_keys=128)
"""For an argument of a tool that is not strict.

A bound would be met by cutting the value short, and a fixed order by leaving a key out. Either does more harm than a
complaint from the tool. Each argument has its own copy of the definitions that it uses, so it may list few keys.
"""

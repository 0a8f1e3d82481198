"""Grammars in llguidance's dialect of Lark, written a rule at a time."""

from __future__ import annotations

import json
import logging
import re
import time

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from ds4mlx.errors import InputError
from ds4mlx.grammar.matcher import compile_error, exhausts_lexer
from ds4mlx.memo import caller_cache
from ds4mlx.text.json_values import Json

MAX_SECONDS = 10.0
"""The CPU time that the grammar of one request may take to write."""

MAX_NESTING = 1000
"""The rules and brackets of a grammar that a caller gives, all together. llguidance follows both by recursion."""

TEXT = "/(?s:.*)/"
"""Any text. It cannot hold a control token."""

_JSON_OPTIONS = {
    # Enough for indented JSON. A model that may write blanks for ever sometimes does.
    "whitespace_pattern": r"[ \t]|[ \t]?\r?\n[ \t]{0,48}",
    "json_allow_general_unicode_escapes": True,
}

_TOO_COMPLEX = "the repetitions can match one text in too many ways"

log = logging.getLogger("ds4mlx")


class Unenforceable(Exception):
    """The error for a schema that cannot be made into a grammar. Its message is the reason."""


class OverLimit(Unenforceable):
    """The error for a schema that is past one of the stated limits."""


class Lark:
    """The definitions of one grammar. Each method adds one, unless it is there already, and returns its name."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # by body
        self._deadline = time.thread_time() + MAX_SECONDS

    def check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise InputError(f"The tools and the schema take over {MAX_SECONDS:g} s to compile. Simplify them.")

    def rule(self, body: str) -> str:
        return self._names.setdefault(body, f"rule{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(body, f"TERMINAL{len(self._names)}")

    def permutation(self, once: list[str], required: int, repeatable: list[str], end: str) -> str:
        """Rules in any order, and then `end`. Each of `once`, up to 64, may come once; the first `required` must."""
        if not once:
            return f"{one_of(repeatable)}* {end}" if repeatable else end
        name = f"rule{len(self._names)}"  # its parameter has a bit for each of `once` that has come
        choices = [f"{end} %if is_ones([0:{required}])" if required else end]
        choices += [f"{rule} {name}::set_bit({bit}) %if bit_clear({bit})" for bit, rule in enumerate(once)]
        choices += [f"{rule} {name}::_" for rule in repeatable]
        self._names[" | ".join(choices)] = f"{name}::_ "
        return f"{name}::0"

    def text(self, start: str) -> str:
        options = '%llguidance {"no_forcing": true}'  # the model chooses how to split a fixed text into tokens
        return "\n".join([options, f"start: {start}", *(f"{name}: {body}" for body, name in self._names.items())])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # JSON allows DEL as it is, and Lark not


def one_of(choices: list[str]) -> str:
    return f"({' | '.join(choices)})"


def json_value(schema: Json, strict: bool = True) -> str:
    """The body of a rule for the JSON that fits a schema. Unless `strict`, `oneOf` is read as `anyOf`."""
    return checked(f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS | {'coerce_one_of': not strict}})}")


def compiles(schema: Json) -> bool:
    """Whether llguidance takes a schema, though it may allow no value."""
    return not schema or not _error_in(f"%json {json.dumps({'anyOf': [schema, {'type': 'null'}]})}")


def regex(pattern: str) -> str:
    """A terminal for the texts that match a regular expression as a whole."""
    terminal = checked(f"/{llguidance.regex_to_lark(pattern, 'dw')}/")
    if _is_too_complex(terminal):
        raise Unenforceable(_TOO_COMPLEX)
    return terminal


def check_pattern(pattern: object) -> None:
    """Raise Unenforceable for the `pattern` of a schema if it is too complex, which compiling does not show."""
    if isinstance(pattern, str) and _is_too_complex(f"%json {json.dumps({'type': 'string', 'pattern': pattern})}"):
        raise Unenforceable(f"in the pattern {pattern!r:.80}, {_TOO_COMPLEX}")


def nested_grammar(source: str) -> str:
    """The body of a rule for a caller's grammar, in Lark or in llama.cpp's GBNF."""
    try:
        lark = any_to_lark(source)
    except Exception as error:  # the converter raises nothing narrower
        raise Unenforceable(f"it is neither Lark nor GBNF ({error!s:.200})") from None
    lark = re.sub(r"^\s*%llguidance.*", "", lark, flags=re.MULTILINE)
    if "%json" in lark:
        raise Unenforceable("it embeds a JSON schema, which has to be given as a schema")
    if len(re.findall(r"[(\[{]|^[^:\n]*:", lark, re.MULTILINE)) > MAX_NESTING:
        raise OverLimit(f"it has more than {MAX_NESTING:,} rules and brackets")
    return checked(f"%lark {{\n{lark}\n}}")


def checked(body: str) -> str:
    """The body of a rule, if llguidance can compile it. Otherwise Unenforceable is raised."""
    if reason := _error_in(body):
        raise Unenforceable(reason)
    return body


def refuse_or_log(subject: str, reason: Unenforceable, strict: bool) -> None:
    """Report a schema that cannot be enforced. If this returns, the caller loosens it."""
    if strict:
        raise InputError(f"{subject} cannot be enforced: {reason}. Simplify it.") from None
    log_once(f"{subject} is not enforced: {reason}.")


# An agent sends the same tools with every request.


@caller_cache(maxsize=1024)
def _error_in(body: str) -> str:
    return compile_error(f"start: {body}")


@caller_cache(maxsize=1024)
def _is_too_complex(body: str) -> bool:
    return bool(re.search(r"\d,?}", body)) and exhausts_lexer(f"start: {body}")


@caller_cache(maxsize=1024)
def log_once(line: str) -> None:
    log.warning("%s", line)

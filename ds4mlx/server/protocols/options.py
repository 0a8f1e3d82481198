"""A request's options, in the spellings of OpenAI, Anthropic, OpenRouter, vLLM, llama.cpp and Ollama alike.

An option that is null or empty counts as left out.
"""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import fields
from itertools import count
from typing import Any

from ds4mlx.errors import ContextError, InputError
from ds4mlx.options import EFFORTS
from ds4mlx.sampling import SamplingParams
from ds4mlx.server.model_names import NO_THINK_SUFFIX
from ds4mlx.text.conversation import AnswerFormat
from ds4mlx.text.json_values import Json, as_list, as_object, as_text, first_given, is_json, well_formed, whole_as_int
from ds4mlx.text.prompt import stop_strings

MAX_CHOICES = 128

_MAX_OBJECTS = 100_000  # each costs some kilobytes and tens of microseconds on its way into a prompt
_UNSUPPORTED = {
    "audio": "Leave it out.",
    **dict.fromkeys(("previous_response_id", "conversation"), "No response is stored: send the whole conversation."),
    "background": "Stream the response instead.",
    "functions": "Use tools.",
}
_IGNORED = {
    "prompt_logprobs": "Use echo and logprobs in Completions.",
    **dict.fromkeys(
        ("grammar", "guided_grammar", "structured_outputs.grammar", "structured_outputs.structural_tag"),
        "Give a JSON schema or a regular expression in response_format.",
    ),
}
_SWITCHES = {
    **dict.fromkeys(("enabled", "adaptive", "auto", "on", "true"), True),
    **dict.fromkeys(("disabled", "between_tools", "none", "off", "false"), False),
}

log = logging.getLogger("ds4mlx.server")


def option(body: Json, *paths: str) -> Any:
    """The value of the first of the dotted `paths` that is given."""
    for path in paths:
        value: Any = body
        for key in path.split("."):
            value = as_object(value).get(key)
        if first_given(value) is not None:
            return value
    return None


def read_body(data: bytes) -> Json:
    """The request's JSON object. Bytes that were cut inside a character are read as U+FFFD."""
    objects = count(1)

    def counted(value: Json) -> Json:
        if next(objects) > _MAX_OBJECTS:  # in the words that make agents compact their history
            raise ContextError(f"prompt is too long: the request has over {_MAX_OBJECTS:,} JSON objects. Shorten it.")
        return value

    try:
        body = json.loads(data.decode("utf-8-sig", "replace"), strict=False, object_hook=counted)
    except ContextError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request's body is not JSON: {error}.") from error
    if not isinstance(body, dict):
        raise InputError("The request's body must be a JSON object.")
    return as_object(body.get("options")) | as_object(body.get("extra_body")) | body


def report_unsupported(body: Json) -> None:
    """Refuse the options of the official APIs that ds4mlx lacks, and log those of other servers."""
    for name, remedy in _UNSUPPORTED.items():
        if option(body, name):
            raise InputError(f"ds4mlx does not support {name}. {remedy}")
    for name, remedy in _IGNORED.items():
        if option(body, name):
            log.warning("%s is ignored. %s", name, remedy)


def read_choice_count(body: Json) -> int:
    n = whole_as_int(first_given(body.get("n"), 1))
    if type(n) is not int or not 1 <= n <= MAX_CHOICES:
        raise InputError(f"n must be a whole number from 1 to {MAX_CHOICES}, not {n!r}.")
    if option(body, "best_of") not in (None, 1, n):
        raise InputError("ds4mlx does not support best_of. Ask for n replies, and choose among them.")
    return n


def read_flag(body: Json, name: str, default: bool = False) -> bool:
    if (value := option(body, name)) not in (None, False, True):  # 0 and 1 equal these
        raise InputError(f"{name} must be true or false.")
    return default if value is None else bool(value)


def read_sampling_params(body: Json, defaults: Mapping[str, Any]) -> SamplingParams:
    names = [field.name for field in fields(SamplingParams) if not field.name.endswith("logprobs")]
    given = {name: whole_as_int(option(body, name)) for name in names}
    # Other servers turn these two off with -1 or with 0.
    given["top_k"] = 0 if given["top_k"] == -1 else given["top_k"]
    penalty = option(body, "repetition_penalty", "repeat_penalty")
    given["repetition_penalty"] = 1.0 if penalty == 0 else penalty
    given["logit_bias"] = _logit_bias(given["logit_bias"] or None)
    values = {name: source[name] for source in (defaults, given) for name in names if source.get(name) is not None}
    try:
        return SamplingParams(**values)
    except OverflowError as error:
        raise InputError("A sampling value is too large to be a number.") from error


def read_chat_logprobs(body: Json) -> int | None:
    """How many alternatives each token's log probability is to come with, or None if none is asked for."""
    switch = option(body, "logprobs")
    alternatives = option(body, "top_logprobs") or (0 if switch is True else switch) or 0
    included = "message.output_text.logprobs" in as_list(body.get("include"))
    return whole_as_int(alternatives) if switch or included or (alternatives and switch is None) else None


def read_completion_logprobs(body: Json) -> int | None:
    """Here, 0 asks for log probabilities without alternatives."""
    given = option(body, "logprobs")
    return read_chat_logprobs(body) if isinstance(given, bool) else whole_as_int(given)


def read_think_budget(body: Json, default: int | None) -> int | None:
    """The most tokens of reasoning. A negative number is how other servers' clients ask for no limit."""
    spellings = (
        *("thinking.budget_tokens", "reasoning.max_tokens", "think_budget", "thinking_budget", "thinking_token_budget"),
        *("reasoning_budget", "max_thinking_tokens", "chat_template_kwargs.thinking_budget"),
    )
    budget = whole_as_int(first_given(option(body, *spellings), default))
    if budget is not None and type(budget) is not int:
        raise InputError(f"A thinking budget must be a whole number of tokens, not {budget!r}.")
    return None if budget is None or budget < 0 else budget


def read_max_tokens(body: Json, own_name: str) -> int | None:
    """The request's limit, first by its API's own name for it. Zero and below ask for none, as in other servers."""
    spellings = "max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict"
    limit = whole_as_int(option(body, own_name, *spellings))
    if limit is not None and type(limit) is not int:
        raise InputError(f"max_tokens must be a whole number, not {limit!r}.")
    return limit if limit and limit > 0 else None


def read_stop(body: Json) -> tuple[str, ...]:
    return stop_strings([stop for stop in as_list(option(body, "stop_sequences", "stop")) if stop != ""])


def read_think(body: Json, default: bool | int) -> bool | int:
    """False, True, or an effort. A switch comes before an effort, and both before the chat template's arguments."""
    if body["model"].endswith(NO_THINK_SUFFIX):
        return False
    switch = _thinking(body, "thinking.type", "reasoning.enabled", "enable_thinking", "think")
    if switch is None and not isinstance(body.get("thinking"), dict):
        switch = _thinking(body, "thinking")
    efforts = "reasoning_effort", "reasoning.effort", "output_config.effort", "chat_template_kwargs.reasoning_effort"
    effort = _thinking(body, *efforts)
    template = _thinking(body, "chat_template_kwargs.enable_thinking", "chat_template_kwargs.thinking")
    if not first_given(switch, effort, template, default):
        return False
    return next((value for value in (effort, switch, default) if type(value) is int), True)


def read_parallel_tool_calls(body: Json) -> bool:
    return read_flag(body, "parallel_tool_calls", True) and not read_flag(body, "tool_choice.disable_parallel_tool_use")


def read_answer_format(body: Json) -> AnswerFormat | None:
    given = option(body, "response_format", "text.format", "output_config.format")
    if given is None:  # as a string, such as "markdown", it is some other program's option
        given = as_object(body.get("output_format"))
    if isinstance(given, str):
        given = {"type": given}
    details = as_object(given) | as_object(as_object(given).get("json_schema"))
    kind = as_object(given).get("type")
    strict = details.get("strict") is True
    if regex := details.get("regex") or option(body, "guided_regex", "structured_outputs.regex"):
        return AnswerFormat(regex=as_text(regex), strict=strict)
    if choices := as_list(option(body, "guided_choice", "structured_outputs.choice")):
        literals = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", as_text(choice)) for choice in choices)
        return AnswerFormat(regex="|".join(literals), strict=strict)
    schema = details.get("schema")
    if schema is None:
        schema = option(body, "guided_json", "structured_outputs.json", "json_schema", "format")
    if isinstance(schema, str) and is_json(schema):
        schema = json.loads(schema)
    if isinstance(schema, dict):
        return AnswerFormat(well_formed(schema), strict=strict)
    if (
        kind in ("json_object", "json_schema", "json")
        or schema == "json"
        or option(body, "structured_outputs.json_object")
    ):
        return AnswerFormat()
    if kind not in (None, "text"):
        raise InputError(f"response_format must be text, json_object, json_schema or regex, not {kind!r}.")
    return None


def _thinking(body: Json, *paths: str) -> bool | int | None:
    """The first of `paths` that is given, as a switch or an effort."""
    path = next((path for path in paths if option(body, path) is not None), None)
    if path is None:
        return None
    value = whole_as_int(option(body, path))
    if isinstance(value, str):
        value = (_SWITCHES | EFFORTS).get(value.lower(), value)
    elif type(value) is int and value in (0, 1) and "effort" not in path:
        value = bool(value)
    if not (isinstance(value, bool) or (isinstance(value, int) and 1 <= value <= 100)):
        raise InputError(f"{path} must be true, false, a name such as high or a number from 1 to 100, not {value!r}.")
    return value


def _logit_bias(given: Any) -> Any:
    """llama.cpp's clients send pairs, in which false bans a token."""
    is_pairs = isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given)
    return {as_text(token): -1e4 if bias is False else bias for token, bias in given} if is_pairs else given

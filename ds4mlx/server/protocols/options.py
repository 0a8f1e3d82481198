"""A request's options, in the spellings of OpenAI, Anthropic, OpenRouter, vLLM, llama.cpp and Ollama alike.

This module only translates. `GenerationOptions` checks the values, so a refusal has the same words as in Python.
An option that is null or empty counts as left out.
"""

from __future__ import annotations

import json
import logging
from itertools import count
from typing import Any

from ds4mlx.errors import ContextError, InputError
from ds4mlx.options import EFFORTS, GenerationOptions
from ds4mlx.text.answers import AnswerFormat, escaped, schema_format
from ds4mlx.text.json_values import Json, as_list, as_object, as_text, first_given, is_json, whole_as_int

MAX_CHOICES = 128

_MAX_OBJECTS = 100_000  # each costs some kilobytes and tens of microseconds on its way into a prompt

# Every field of GenerationOptions is read under its own name, and then under these.
_SPELLINGS = {
    "max_tokens": ("max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict"),
    "min_tokens": ("min_new_tokens",),
    "stop": ("stop_sequences",),
    "repetition_penalty": ("repeat_penalty",),
    "repetition_context_size": ("repeat_last_n", "repetition_penalty_range"),
    "think_budget": (
        *("thinking.budget_tokens", "reasoning.max_tokens", "thinking_budget", "thinking_token_budget"),
        *("reasoning_budget", "max_thinking_tokens", "chat_template_kwargs.thinking_budget"),
    ),
}
# The exceptions: the APIs give these another shape or meaning, or only the owner may set them.
_NOT_READ_BY_NAME = {
    *("system", "images", "files", "tools", "tool_choice", "parallel_tool_calls", "schema", "think"),
    *("logprobs", "prompt_logprobs", "draft", "cache_salt", "cache_tag"),
}

# Fields whose promise ds4mlx cannot keep, each with a remedy.
_REFUSED = {
    **dict.fromkeys(("audio", "moderation", "container", "web_search_options"), "Leave it out."),
    **dict.fromkeys(("conversation", "thread.previous_message_id", "resumption.token"), "Send the whole conversation."),
    **dict.fromkeys(("functions", "mcp_servers"), "Use tools, and run them in the client."),
    **dict.fromkeys(
        ("allowed_token_ids", "bad_words", "structured_outputs.structural_tag"), "Use logit_bias or a grammar."
    ),
    **dict.fromkeys(("background", "background_options"), "Stream the response instead."),
    "prompt.id": "No prompt template is stored: send its text as instructions.",
    **dict.fromkeys(("documents", "prompt_embeds"), "Put the text into the prompt."),
    "compaction": "Ask for a summary in a message.",
}
# Fields that many clients send whatever their user has chosen, each with the value that turns it off.
_IGNORED = {
    **dict.fromkeys(("typical_p", "tfs_z"), 1),
    **dict.fromkeys(("mirostat", "top_a", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
    **dict.fromkeys(("presence_context_size", "frequency_context_size", "truncate_prompt_tokens"), None),
    **dict.fromkeys(("prompt_logprobs", "stop_token_ids", "chat_template", "logits_processors", "lora"), None),
    **dict.fromkeys(("include_stop_str_in_output", "use_beam_search", "return_token_ids", "n_probs"), False),
}
_THINKING_SWITCHES = {
    **dict.fromkeys(("enabled", "adaptive", "auto", "on", "true"), True),
    **dict.fromkeys(("disabled", "between_tools", "none", "off", "false"), False),
}

log = logging.getLogger("ds4mlx.server")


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
        raise InputError(f"The request's body is not JSON in UTF-8: {error}.") from error
    if not isinstance(body, dict):
        raise InputError("The request's body must be a JSON object.")
    return as_object(body.get("options")) | as_object(body.get("extra_body")) | body


def option(body: Json, *paths: str) -> Any:
    """The value of the first of the dotted `paths` that is given."""
    for path in paths:
        value: Any = body
        for key in path.split("."):
            value = as_object(value).get(key)
        if first_given(value) is not None:
            return value
    return None


def read_flag(body: Json, name: str, default: bool = False) -> bool:
    value = option(body, name)
    if value not in (None, False, True):  # 0 and 1 equal these
        raise InputError(f"{name} must be true or false, not {value!r:.80}.")
    return default if value is None else bool(value)


def report_unsupported(body: Json) -> None:
    """Refuse a request that relies on a feature which ds4mlx lacks, and log the fields that it ignores."""
    for name, remedy in _REFUSED.items():
        if option(body, name):
            raise InputError(f"ds4mlx does not support {name}. {remedy}")
    if "audio" in as_list(body.get("modalities")):
        raise InputError("ds4mlx does not support audio in modalities. The model writes only text.")
    for name, off in _IGNORED.items():
        if option(body, name) not in (None, off):
            log.warning("%s is ignored, as ds4mlx does not support it.", name)


def read_generation_options(body: Json, limit_name: str) -> dict[str, Any]:
    """The keywords of GenerationOptions that a request sets. `limit_name` is its API's own name for max_tokens."""
    values = {}
    for name in GenerationOptions.declared().keys() - _NOT_READ_BY_NAME:
        first = limit_name if name == "max_tokens" else name
        value = option(body, first, name, *_SPELLINGS.get(name, ()))
        if value is not None:
            values[name] = whole_as_int(value)

    # Other servers' clients turn an option off with a number that is out of its range.
    def is_number_below(name: str, bound: int) -> bool:
        return type(values.get(name)) is int and values[name] < bound

    if is_number_below("max_tokens", 1):
        del values["max_tokens"]
    if is_number_below("think_budget", 0):
        values["think_budget"] = None
    if values.get("top_k") == -1:
        values["top_k"] = 0
    if values.get("seed") == -1:
        values["seed"] = None
    if values.get("repetition_penalty") == 0 or body.get("repeat_last_n") == 0:
        values["repetition_penalty"] = 1.0
    if is_number_below("repetition_context_size", 1):
        values["repetition_context_size"] = None
    if "stop" in values:
        values["stop"] = [stop for stop in as_list(values["stop"]) if stop != ""]
    if "logit_bias" in values:
        values["logit_bias"] = _logit_bias(values["logit_bias"] or None)
    return values


def _logit_bias(given: Any) -> Any:
    """llama.cpp's clients send pairs, in which false bans a token."""
    if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        return {as_text(token): -1e4 if bias is False else bias for token, bias in given}
    return given


def read_choice_count(body: Json) -> int:
    n = whole_as_int(first_given(body.get("n"), 1))
    if type(n) is not int or not 1 <= n <= MAX_CHOICES:
        raise InputError(f"n must be a whole number from 1 to {MAX_CHOICES}, not {n!r}.")
    if option(body, "best_of") not in (None, 1, n):
        raise InputError("ds4mlx does not support best_of. Ask for n replies, and choose among them.")
    return n


def read_chat_logprobs(body: Json) -> int | None:
    """How many alternatives each token's log probability is to come with, or None if none is asked for."""
    switch = option(body, "logprobs")
    alternatives = option(body, "top_logprobs")
    is_included = "message.output_text.logprobs" in as_list(body.get("include"))
    if not (switch or is_included or (alternatives and switch is None)):
        return None
    if not alternatives and switch is not True:  # some clients put the number in `logprobs`, as in Completions
        alternatives = switch
    return whole_as_int(alternatives or 0)


def read_completion_logprobs(body: Json) -> int | None:
    """In Completions, 0 asks for log probabilities without alternatives."""
    given = option(body, "logprobs")
    return read_chat_logprobs(body) if isinstance(given, bool) else whole_as_int(given)


def read_think(body: Json, default: bool | int) -> bool | int | None:
    """False, True or an effort; or None if the request says nothing of thinking.

    A switch comes before an effort, and both before the chat template's arguments. To switch thinking on keeps the
    effort of `default`.
    """
    switch = _thinking(body, "thinking.type", "reasoning.enabled", "enable_thinking", "think")
    if switch is None and not isinstance(body.get("thinking"), dict):
        switch = _thinking(body, "thinking")
    efforts = "reasoning_effort", "reasoning.effort", "output_config.effort", "chat_template_kwargs.reasoning_effort"
    effort = _thinking(body, *efforts)
    template = _thinking(body, "chat_template_kwargs.enable_thinking", "chat_template_kwargs.thinking")
    thinks = first_given(switch, effort, template)
    if not thinks:
        return thinks
    return next((value for value in (effort, switch, default) if type(value) is int), True)


def _thinking(body: Json, *paths: str) -> bool | int | None:
    """The first of `paths` that is given, as a switch or an effort."""
    path = next((path for path in paths if option(body, path) is not None), None)
    if path is None:
        return None
    value = whole_as_int(option(body, path))
    if isinstance(value, str):
        value = (_THINKING_SWITCHES | EFFORTS).get(value.lower(), value)
    elif type(value) is int and value in (0, 1) and "effort" not in path:
        value = bool(value)
    if not (isinstance(value, bool) or (isinstance(value, int) and 1 <= value <= 100)):
        raise InputError(f"{path} must be {GenerationOptions.declared()['think'].takes}, not {value!r:.80}.")
    return value


def read_parallel_tool_calls(body: Json) -> bool:
    return read_flag(body, "parallel_tool_calls", True) and not read_flag(body, "tool_choice.disable_parallel_tool_use")


def read_continuation(body: Json) -> bool | None:
    """Whether a request says that its last message is to be continued, or None if it does not say."""
    if option(body, "continue_final_message") is not None:
        return read_flag(body, "continue_final_message")
    last = as_object(next(reversed(as_list(body.get("input", body.get("messages")))), None))
    if read_flag(body, "add_generation_prompt") or last.get("prefix") is False or last.get("status") == "completed":
        return False
    return None


def read_answer_format(body: Json) -> AnswerFormat | None:
    given = option(body, "response_format", "text.format", "output_config.format")
    if given is None:  # as a string, such as "markdown", it is some other program's option
        given = as_object(body.get("output_format"))
    fields = {"type": given} if isinstance(given, str) else as_object(given)
    kind = fields.get("type")
    details = fields | as_object(fields.get("json_schema"))
    strict = details.get("strict") is True
    if grammar := option(body, "grammar", "guided_grammar", "structured_outputs.grammar"):
        return AnswerFormat(grammar=as_text(grammar))
    if regex := details.get("regex") or option(body, "guided_regex", "structured_outputs.regex"):
        return AnswerFormat(regex=as_text(regex), strict=strict)
    if choices := as_list(option(body, "guided_choice", "structured_outputs.choice")):
        return AnswerFormat(regex="|".join(escaped(as_text(choice)) for choice in choices), strict=strict)
    schema = first_given(
        details.get("schema"), option(body, "guided_json", "structured_outputs.json", "json_schema", "format")
    )
    if isinstance(schema, str) and is_json(schema):
        schema = json.loads(schema)
    if isinstance(schema, dict):
        if description := details.get("description"):  # the model is shown only the schema
            schema = schema | {"description": schema.get("description") or description}
        return schema_format(schema, strict)
    wants_json = kind in ("json_object", "json_schema", "json") or schema == "json"
    if wants_json or option(body, "structured_outputs.json_object"):
        return AnswerFormat()
    if kind not in (None, "text"):
        raise InputError(f"response_format must be text, json_object, json_schema or regex, not {kind!r}.")
    return None

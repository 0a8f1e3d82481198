"""Every field of the official SDKs' requests is obeyed, refused by name, or known to be harmless.

A new release of an SDK that adds a field fails this, until the field is put in one of the three tables.
"""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Literal, Union, get_args, get_origin

import anthropic.types.beta.message_create_params
import anthropic.types.message_create_params
import openai.types.chat.completion_create_params
import openai.types.completion_create_params
import openai.types.responses.response_create_params
import pytest
from anthropic.types.beta import BetaContentBlockParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

from tests.text.scripted import END

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
REQUESTS = [
    (CHAT, openai.types.chat.completion_create_params.CompletionCreateParamsStreaming),
    (COMPLETIONS, openai.types.completion_create_params.CompletionCreateParamsStreaming),
    (RESPONSES, openai.types.responses.response_create_params.ResponseCreateParamsStreaming),
    (MESSAGES, anthropic.types.message_create_params.MessageCreateParamsStreaming),
    (MESSAGES, anthropic.types.beta.message_create_params.MessageCreateParamsStreaming),
]
BYE = [{"role": "user", "content": "Bye"}]
NULL = {"type": "json_schema", "name": "a", "schema": {"type": "null"}}

# With each of these values, the engine gets another request or the client another response.
OBEYED = {
    "model": "any-nothink",
    "messages": BYE,
    "input": BYE,
    "prompt": "Bye",
    "suffix": "Bye",
    "system": "Be brief.",
    "instructions": "Be brief.",
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), 3),
    **dict.fromkeys(("temperature", "top_p", "frequency_penalty", "presence_penalty"), 0.5),
    **dict.fromkeys(("seed", "n", "logprobs", "top_logprobs"), 2),
    **dict.fromkeys(("stop", "stop_sequences"), "l"),
    "logit_bias": {"5": 1},
    "echo": True,
    "store": False,
    "stream": False,
    "stream_options.include_usage": True,
    "include": ["message.output_text.logprobs"],
    "prompt_cache_options.prewarm": True,
    **dict.fromkeys(("reasoning_effort", "reasoning.effort", "output_config.effort"), "low"),
    **dict.fromkeys(("reasoning.summary", "reasoning.generate_summary"), "auto"),
    "thinking.type": "between_tools",
    "thinking.budget_tokens": 1024,
    **dict.fromkeys(("response_format", "text.format", "output_config.format"), NULL),
    "tools": [{"name": "other"}],
    "tool_choice": {"type": "none"},
    "parallel_tool_calls": False,
}
REFUSED = {
    "audio": {"format": "wav"},
    "modalities": ["text", "audio"],
    "background": True,
    "background_options": {"completion_window": "2h"},
    "best_of": 3,
    "compaction": {"type": "summarize"},
    "container": "container_1",
    "conversation": "conv_1",
    "functions": [{"name": "a"}],
    "mcp_servers": [{"type": "url", "name": "a"}],
    "moderation": {"model": "a"},
    "previous_response_id": "resp_1",
    "prompt.id": "pmpt_1",
    "resumption.token": "a",
    "thread.previous_message_id": "msg_1",
    "web_search_options": {"search_context_size": "low"},
}
HARMLESS = {
    "It is about accounts, billing or routing at the provider": """
        user user_profile_id workspace_id metadata* safety_identifier service_tier speed inference_geo access_programs*
        billing_policy* storage_routing* fallback* betas server_timeout_minutes diagnostics* resumption.type thread.type
        stream_options.include_obfuscation""",
    "It is for speed": "cache_control* prompt_cache_key prompt_cache_retention prompt_cache_options.* prediction*",
    "It is a hint for which this model was not trained": """
        verbosity text.verbosity reasoning.mode reasoning.context reasoning.experimental* output_config.task_budget*""",
    "It lets the server drop input, and a prompt that is too long is refused": "truncation context_management* image*",
    "It lets the server hide or check reasoning, which is always sent": "thinking.display thinking.block_binding*",
    "It only qualifies a field that is refused, or hosted tools": "function_call* max_tool_calls prompt.*",
}
HARMLESS_IN_ONE_API = {
    (CHAT, "store"),
    (COMPLETIONS, "model"),
}  # for a dashboard; a raw prompt has no thinking to switch
# The bookkeeping of tools that the provider ran, and of its limits
HARMLESS_ITEMS = {"mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "reasoning_deadline"}


def fields_of(kind, path, prefix=""):
    """The dotted names of a request type's fields. It goes no deeper than a field that a table has whole."""
    for name, annotation in get_type_hints(kind).items():
        name = prefix + name
        inner = list(typed_dicts(annotation))
        is_whole = (name in OBEYED or name in REFUSED) and (path, name) != (RESPONSES, "prompt")
        if is_whole or not inner:
            yield name
        else:
            for each in inner:
                yield from fields_of(each, path, f"{name}.")


def typed_dicts(annotation):
    if is_typeddict(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from typed_dicts(argument)


def nested(name, value):
    first, _, rest = name.partition(".")
    return {first: nested(rest, value) if rest else value}


@pytest.mark.parametrize(("path", "kind"), REQUESTS, ids=[kind.__module__ for _, kind in REQUESTS])
def test_each_field_is_obeyed_refused_or_harmless(served, path, kind):
    served.engine.script = f"null{END}"
    hi = [{"role": "user", "content": "Hi"}]
    plain = {"messages": hi, "input": hi, "prompt": "Hi", "tools": [{"name": "read"}], "stream": True}
    patterns = " ".join(HARMLESS.values()).split()

    def effect(name=None):
        """What the engine was asked, and what was sent but for its ids, times and counts."""
        served.engine.calls.clear()
        response = served.open(path, plain | (nested(name, OBEYED[name]) if name else {})).getresponse()
        text = response.read().decode()
        assert response.status == 200, (name, text)
        return served.requests, re.sub(r"[0-9a-f]{32}|\d[\d.e+-]*", "", text)

    baseline = effect()
    assert effect() == baseline
    for name in sorted(set(fields_of(kind, path))):
        if name in REFUSED:
            status, reply = served.ask(path, plain | nested(name, REFUSED[name]))
            assert status == 400 and name in reply["error"]["message"], name
        elif (path, name) in HARMLESS_IN_ONE_API:
            continue
        elif name in OBEYED:
            assert effect(name) != baseline, name
        else:
            assert any(fnmatchcase(name, pattern) for pattern in patterns), name


def example(annotation):
    """A value of a type, with every field filled in and the first member of each union."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if is_typeddict(annotation):
        return {name: example(each) for name, each in get_type_hints(annotation).items()}
    if origin is Literal:
        return arguments[0]
    if origin is Union:
        return example(arguments[0])
    if origin in (list, Iterable, Sequence):
        return [example(arguments[0])]
    return {int: 1, float: 1.0, bool: False, str: "word"}.get(annotation, {"a": "word"})


@pytest.mark.parametrize("kind", get_args(ResponseInputItemParam), ids=lambda kind: kind.__name__)
def test_each_kind_of_responses_item_reaches_the_model_or_is_refused_or_harmless(served, kind):
    item = example(kind)
    plain = {"input": [*BYE, *BYE], "tools": [{"type": "function", "name": "read"}]}
    served.ask(RESPONSES, plain)
    baseline = served.prompt
    status, reply = served.ask(RESPONSES, plain | {"input": [*BYE, item, *BYE]})
    if status == 400:
        assert item["type"] in reply["error"]["message"]
    else:
        assert status == 200 and (served.prompt == baseline) == (item["type"] in HARMLESS_ITEMS)


@pytest.mark.parametrize(
    "kind", [*filter(is_typeddict, get_args(BetaContentBlockParam))], ids=lambda kind: kind.__name__
)
def test_each_kind_of_anthropic_block_reaches_the_model(served, kind):
    block = example(kind)
    words = [{"type": "text", "text": "Hi"}]
    prompts = []
    for content in words, [*words, block]:
        role = "assistant" if block["type"].endswith(("tool_use", "thinking")) else "user"
        messages = [*BYE, {"role": role, "content": content}, {"role": "assistant", "content": "Yes."}, *BYE]
        assert served.ask(MESSAGES, {"messages": messages, "tools": [{"name": "read"}]})[0] == 200
        prompts.append(served.prompt)
    assert (prompts[0] == prompts[1]) == (block["type"] == "redacted_thinking")  # which only its maker can read

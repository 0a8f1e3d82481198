"""Schemas, tool choices, budgets and biases reach the sampler. The model's weights are random."""

import json
import threading

import pytest

from tests.server.clients import APIS, Chat, Messages, Responses
from tests.text.scripted import END

SCHEMA = {"type": "object", "properties": {"a": {"enum": ["é", 7]}}, "required": ["a"], "additionalProperties": False}
ANSWERS = [{"a": "é"}, {"a": 7}]
HI = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}


def formatted(api, schema, strict=True):
    details = {"name": "a", "schema": schema, "strict": strict}
    return {
        Chat: {"response_format": {"type": "json_schema", "json_schema": details}},
        Responses: {"text": {"format": {"type": "json_schema", **details}}},
        Messages: {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
    }[api]


BUDGETS = {
    Chat: {"thinking_budget": 3},
    Responses: {"reasoning": {"max_tokens": 3}},
    Messages: {"thinking": {"type": "enabled", "budget_tokens": 3}},
}


@pytest.mark.parametrize("api", [Messages, *(pytest.param(api, marks=pytest.mark.slow) for api in (Chat, Responses))])
def test_a_thought_ends_at_its_budget_and_the_answer_fits_its_schema(real, api):
    (letter,) = real.engine.tokenizer.encode("x")
    options = formatted(api, SCHEMA) | BUDGETS[api] | {"logit_bias": {str(letter): 100}, "seed": 0}
    answer = api(real.client(api), stream=True).say("Hi", **options)
    assert (answer.reasoning, answer.reason) == ("xxx", api.stop) and json.loads(answer.text) in ANSWERS


@pytest.mark.parametrize(
    ("api", "choice"),
    [
        (Chat, {"tool_choice": "required", "parallel_tool_calls": False}),
        (Messages, {"tool_choice": {"type": "tool", "name": "pick", "disable_parallel_tool_use": True}}),
    ],
)
@pytest.mark.slow
def test_a_forced_call_is_made_once_with_arguments_that_fit(real, api, choice):
    tools = [{"name": "pick", "parameters": SCHEMA, "strict": True}]
    answer = api(real.client(api)).say("Hi", tools=tools, think_budget=2, seed=0, **choice)
    ((_, name, arguments),) = answer.calls
    assert (name, answer.reason) == ("pick", api.called) and arguments in ANSWERS


def test_a_choice_among_texts_with_a_token_banned_in_llama_cpps_way(real):
    (banned,) = real.engine.tokenizer.encode("x")
    options = {"guided_choice": ["x.1", "q(2)"], "logit_bias": [[banned, False]], "think": False, "n": 3}
    choices = real.ask(Chat.path, HI | options)[1]["choices"]
    assert [choice["message"]["content"] for choice in choices] == ["q(2)"] * 3


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_it_is_strict(served):
    odd = {"type": "array", "uniqueItems": True}
    status, reply = served.ask(Chat.path, HI | formatted(Chat, odd) | {"stream": True})
    assert status == 400 and "uniqueItems" in reply["error"]["message"]
    served.engine.script = f"</think>[1, 2]{END}"
    assert served.ask(Chat.path, HI | formatted(Chat, odd, strict=False))[0] == 200


@pytest.mark.parametrize("api", APIS)
def test_an_answer_that_breaks_the_part_which_was_not_enforced_is_an_error(served, api):
    served.engine.script = f"</think>[1, 1]{END}"
    body = HI | formatted(api, {"type": "array", "uniqueItems": True}, strict=False)
    status, reply = served.ask(api.path, body)
    assert status == 422 and "uniqueItems" in reply["error"]["message"]
    assert served.events(api.path, body)[-1]["error"] == reply["error"]


def test_an_answer_that_is_slow_to_check_holds_up_no_other_request(served, monkeypatch):
    checking, release = threading.Event(), threading.Event()

    def check(value, schema):
        checking.set()
        return "" if release.wait(10) else "it was never released"

    monkeypatch.setattr("ds4mlx.text.validation.schema_error", check)
    served.engine.script = f"</think>[1]{END}"
    slow = served.open(Chat.path, HI | formatted(Chat, {"type": "array"}))
    assert checking.wait(10) and served.ask(Chat.path, HI)[0] == 200
    release.set()
    assert json.load(slow.getresponse())["choices"][0]["message"]["content"] == "[1]"


@pytest.mark.parametrize("api", APIS)
def test_a_schemas_descriptions_reach_the_model(served, api):
    served.ask(api.path, HI | formatted(api, SCHEMA | {"description": "In French."}))
    assert "In French." in served.prompt
    wrapped = {"type": "json_schema", "json_schema": {"description": "In Dutch.", "schema": SCHEMA}}
    served.ask(api.path, HI | {"response_format": wrapped})
    assert "In Dutch." in served.prompt


def test_the_servers_budget_yields_to_the_requests(serve):
    served = serve(defaults={"think_budget": 9})
    for options in {}, {"think_budget": 0}, {"reasoning_budget": -1}:
        served.ask(Chat.path, HI | options)
    assert [call["grammar"].think_budget for call in served.engine.calls] == [9, 0, None]


@pytest.mark.parametrize("api", APIS)
def test_a_loop_ends_early_with_its_cause(served, api):
    served.engine.script = "</think>" + "Again. " * 500 + END
    reply = json.dumps(served.ask(api.path, HI)[1])
    assert f'"{api.cut}"' in reply and '"finish_detail": "loop"' in reply and reply.count("Again") < 500


def test_completions_may_repeat_themselves(served):
    served.engine.script = "a" * 3000 + END
    body = {"prompt": "a", "max_tokens": 4000, "think_budget": 1}
    assert served.ask("/v1/completions", body)[1]["choices"][0]["finish_reason"] == "stop"
    assert served.engine.calls[0]["grammar"] is None


@pytest.mark.parametrize(
    "option", [{"guided_choice": ["yes"]}, {"guided_regex": "y[e]s"}, {"grammar": 'root ::= "yes"'}], ids=str
)
@pytest.mark.parametrize("path", ["/v1/completions", Chat.path])
def test_formats_are_enforced_in_completions_too(real, path, option):
    (choice,) = real.ask(path, HI | {"prompt": "Well?", "think": False, "seed": 0} | option)[1]["choices"]
    assert (choice.get("text") or choice["message"]["content"]) == "yes"


@pytest.mark.parametrize("api", APIS)
def test_a_small_limit_leaves_half_for_the_answer(real, api):
    (letter,) = real.engine.tokenizer.encode("x")
    answer = api(real.client(api)).say("Hi", logit_bias={str(letter): 100}, **{api.limit: 6})
    assert (answer.reasoning, answer.text) == ("xx", "xxx")


@pytest.mark.parametrize(
    ("options", "budget"),
    [
        ({"max_tokens": 12}, 5),
        ({"max_tokens": 1}, 0),
        ({"n_predict": 10_000}, 10_000 - 2048 - 1),
        ({}, None),
        ({"max_tokens": 12, "reasoning_effort": "high"}, None),
        ({"max_tokens": 12, "thinking": {"type": "adaptive"}}, None),
        ({"max_tokens": 12, "reasoning_budget": -1}, None),
        ({"max_tokens": 12, "think_budget": 11}, 11),
    ],
    ids=str,
)
def test_only_a_limit_with_no_word_on_thinking_sets_a_budget(serve, options, budget):
    served = serve(context=16384)
    served.ask(Chat.path, HI | options)
    assert served.options.think_budget == budget


@pytest.mark.parametrize("option", [{"ignore_eos": True}, {"min_tokens": 5}], ids=str)
def test_a_benchmark_gets_the_length_that_it_asks_for(real, option):
    body = {"prompt": "Hi", "max_tokens": 5, "logit_bias": {str(real.engine.tokenizer.eos_id): 100}}
    lengths = [real.ask("/v1/completions", body | more)[1]["usage"]["completion_tokens"] for more in ({}, option)]
    assert lengths == [1, 5]

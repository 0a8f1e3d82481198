"""Every common spelling of an option is honoured, and one that is empty is ignored."""

import pytest

from ds4mlx.sampling import SamplingParams
from tests.server.clients import APIS, Chat, Messages, Responses
from tests.text.scripted import END, TOOLS

HI = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}
NULL = {"type": "null"}


@pytest.mark.parametrize(
    "switch",
    [
        {"reasoning_effort": "none"},
        {"reasoning": {"enabled": False}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"thinking": False}},
        {"extra_body": {"enable_thinking": False}},
        {"enable_thinking": False},
        {"think": False},
        {"thinking": False},
        {"model": "any-nothink", "reasoning_effort": "high"},
    ],
    ids=str,
)
def test_each_way_to_turn_thinking_off(served, switch):
    assert served.ask(Chat.path, HI | switch)[0] == 200
    assert served.prompt.endswith("</think>")


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("empty", [None, "", [], {}], ids=repr)
def test_empty_options_change_nothing(served, api, empty):
    names = """tools tool_choice stop thinking reasoning output_config response_format text logit_bias grammar functions
        previous_response_id temperature seed max_tokens n stream parallel_tool_calls model logprobs top_logprobs"""
    assert served.ask(api.path, HI)[0] == served.ask(api.path, HI | dict.fromkeys(names.split(), empty))[0] == 200
    plain, given = ({key: call[key] for key in ("prompt", "sampler", "max_tokens")} for call in served.engine.calls)
    assert plain == given


def test_other_servers_ways_to_say_no_limit(served):
    off = {"top_k": -1, "max_tokens": -1, "repeat_penalty": 0, "output_config": [None]}
    usage = served.ask(Chat.path, HI | off)[1]["usage"]
    (call,) = served.engine.calls
    assert (call["sampler"], call["max_tokens"]) == (SamplingParams(), 4096 - usage["prompt_tokens"])


def test_twenty_stop_strings_or_one(served):
    served.engine.script = f"</think>one two{END}"
    for stop in "two", [*map(str, range(19)), "two"]:
        assert served.ask(Chat.path, HI | {"stop": stop})[1]["choices"][0]["message"]["content"] == "one "


@pytest.mark.parametrize(
    ("api", "option"),
    [
        (Chat, {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": NULL}}}),
        (Chat, {"response_format": {"type": "json_object", "schema": NULL}, "tools": TOOLS}),
        (Chat, {"guided_json": '{"type": "null"}'}),
        (Chat, {"structured_outputs": {"json": NULL}}),
        (Chat, {"format": NULL}),
        (Responses, {"text": {"format": {"type": "json_schema", "name": "a", "schema": NULL}}, "tools": TOOLS}),
        (Messages, {"output_format": {"type": "json_schema", "schema": NULL}}),
    ],
)
def test_each_way_to_give_a_schema(served, api, option):
    assert served.ask(api.path, HI | option)[0] == 200
    assert '{"type": "null"}' in served.prompt


def test_json_mode_needs_no_word_in_the_prompt(served):
    assert served.ask(Chat.path, HI | {"response_format": {"type": "json_object"}})[0] == 200


def test_allowed_tools(served):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert served.ask(Chat.path, HI | {"tools": TOOLS, "tool_choice": choice})[0] == 200
    assert '"run"' in served.prompt and '"read"' not in served.prompt


@pytest.mark.parametrize(
    ("option", "name"), [({"background": True}, "background"), ({"temperature": float("nan")}, "temperature")]
)
def test_what_cannot_be_honoured_is_refused_by_name(served, option, name):
    status, reply = served.ask(Chat.path, HI | option)
    assert status == 400 and name in reply["error"]["message"]


@pytest.mark.parametrize(
    ("option", "logged"),
    [
        ({"grammar": 'root ::= "a"'}, "grammar is ignored"),
        ({"prompt_logprobs": 1}, "prompt_logprobs is ignored"),
        ({"response_format": {"type": "regex", "regex": "(?!b)a+"}}, "regular expression is not enforced"),
        ({"logit_bias": False, "echo": 0, "parallel_tool_calls": 0, "output_format": "markdown"}, ""),
    ],
    ids=str,
)
def test_what_the_first_release_answered_is_still_answered(served, caplog, option, logged):
    assert served.ask(Chat.path, HI | option)[0] == 200
    assert logged in caplog.text
    assert served.ask("/v1/completions", {"prompt": "Hi", "suffix": False} | option)[0] == 200


def test_a_negative_seed_is_a_seed(served):
    served.ask(Chat.path, HI | {"seed": -1})
    assert served.engine.calls[-1]["sampler"].seed == -1


@pytest.mark.parametrize(("api", "limit"), [(Chat, 3), (Responses, 4), (Messages, 5)])
def test_an_apis_own_limit_comes_before_the_others(served, api, limit):
    served.ask(api.path, HI | {"max_completion_tokens": 3, "max_output_tokens": 4, "max_tokens": 5})
    assert served.engine.calls[-1]["max_tokens"] == limit


def test_a_refusal_is_one_short_line_whatever_it_quotes(served, caplog):
    caplog.set_level("INFO", "ds4mlx.server")
    message = served.ask(Chat.path, HI | {"tools": TOOLS, "tool_choice": "a\vforged\u2028line" * 10**5})[1]["error"]
    for line in message["message"], *caplog.messages:
        assert len(line) < 1000 and len(line.splitlines()) == 1


def test_a_suffix_fills_in_the_middle(served):
    served.engine.script = f"x{END}"
    reply = served.ask("/v1/completions", {"prompt": "f(<｜fim▁end｜>", "suffix": ")"})[1]
    tokenizer = served.engine.tokenizer
    assert served.prompt == "<｜begin▁of▁sentence｜><｜fim▁begin｜>f(<｜fim▁end｜><｜fim▁hole｜>)<｜fim▁end｜>"
    assert served.engine.held.count(tokenizer.control("<｜fim▁end｜>")) == 1
    assert reply["choices"][0]["text"] == "x"


def test_a_suffix_is_refused_if_the_tokenizer_lacks_its_tokens(served, monkeypatch):
    monkeypatch.setattr(served.engine.tokenizer, "has_control", lambda spelling: False)
    status, reply = served.ask("/v1/completions", {"prompt": "f(", "suffix": ")"})
    assert status == 400 and "suffix" in reply["error"]["message"]
    assert served.ask("/v1/completions", {"prompt": "f(", "suffix": ""})[0] == 200


def test_tokenize_and_detokenize(served):
    tokenizer = served.engine.tokenizer
    text = "中🙂 <｜User｜>"
    ids = served.ask("/tokenize", {"content": text})[1]["tokens"]
    assert ids == tokenizer.encode(text)
    assert served.ask("/tokenize", {"prompt": text})[1]["tokens"] == [tokenizer.bos_id, *ids]
    assert served.ask("/detokenize", {"tokens": ids})[1] == {"prompt": text, "content": text}
    assert served.ask("/tokenize", HI)[1]["count"] == served.ask(Chat.path, HI)[1]["usage"]["prompt_tokens"]
    assert served.ask("/detokenize", {"tokens": [-1]})[0] == served.ask("/tokenize", {})[0] == 400

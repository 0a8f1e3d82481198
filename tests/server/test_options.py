"""Every common spelling of an option is honoured, and one that is empty is ignored."""

import pytest

import ds4mlx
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
    plain, given = served.requests
    assert plain == given


def test_other_servers_ways_to_say_no_limit(served):
    off = {"top_k": -1, "max_tokens": -1, "repeat_penalty": 0, "repeat_last_n": -1, "output_config": [None]}
    usage = served.ask(Chat.path, HI | off)[1]["usage"]
    assert served.options.given().keys() == {"max_tokens", "cache_salt"}
    assert served.options.max_tokens == 4096 - usage["prompt_tokens"]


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
    served.engine.script = f"</think>null{END}"
    assert served.ask(api.path, HI | option)[0] == 200
    assert '{"type": "null"}' in served.prompt


def test_json_mode_needs_no_word_in_the_prompt(served):
    served.engine.script = f"</think>{{}}{END}"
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
        ({"mirostat": 2, "typical_p": 1.0}, "mirostat is ignored"),
        ({"use_beam_search": True}, "use_beam_search is ignored"),
        ({"prompt_logprobs": 1}, "prompt_logprobs is ignored"),
        ({"response_format": {"type": "regex", "regex": "(?!b).+"}}, "regular expression is not enforced"),
        ({"logit_bias": False, "echo": 0, "parallel_tool_calls": 0, "output_format": "markdown"}, ""),
    ],
    ids=str,
)
def test_what_only_other_servers_have_is_logged_and_answered(served, caplog, option, logged):
    assert served.ask(Chat.path, HI | option)[0] == 200
    assert logged in caplog.text
    assert served.ask("/v1/completions", {"prompt": "Hi", "suffix": False} | option)[0] == 200


@pytest.mark.parametrize(("given", "seed"), [(-1, None), (-2, -2)])
def test_a_seed_of_minus_one_is_random_as_in_vllm_and_llama_cpp(served, given, seed):
    served.ask(Chat.path, HI | {"seed": given})
    assert served.options.seed == seed


def test_a_benchmark_can_bypass_the_prefix_cache(served):
    replies = [served.ask(Chat.path, HI | {"cache_prompt": flag})[1] for flag in (True, True, False)]
    assert [reply["timings"]["cache_n"] > 0 for reply in replies] == [False, True, False]


@pytest.mark.parametrize(("api", "limit"), [(Chat, 3), (Responses, 4), (Messages, 5)])
def test_an_apis_own_limit_comes_before_the_others(served, api, limit):
    served.ask(api.path, HI | {"max_completion_tokens": 3, "max_output_tokens": 4, "max_tokens": 5})
    assert served.engine.calls[-1]["options"].max_tokens == limit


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
    assert served.requests[-1][0].ids.count(tokenizer.control("<｜fim▁end｜>")) == 1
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
    assert ids == [*tokenizer.encode("中🙂 "), tokenizer.user_id]
    assert served.ask("/tokenize", {"content": text, "parse_special": False})[1]["tokens"] == tokenizer.encode(text)
    assert served.ask("/tokenize", {"prompt": text})[1]["tokens"] == [tokenizer.bos_id, *ids]
    assert served.ask("/detokenize", {"tokens": ids})[1] == {"prompt": text, "content": text}
    assert served.ask("/tokenize", HI)[1]["count"] == served.ask(Chat.path, HI)[1]["usage"]["prompt_tokens"]
    assert served.ask("/detokenize", {"tokens": [-1]})[0] == served.ask("/tokenize", {})[0] == 400


@pytest.mark.parametrize(
    "wrong",
    [{"temperature": -1}, {"top_k": "many"}, {"max_tokens": True}, {"parallel_tool_calls": "no"}, {"think": 101}],
)
def test_a_refusal_has_the_same_words_as_in_python(served, wrong):
    with pytest.raises(ds4mlx.InputError) as refusal:
        ds4mlx.generate(served.engine, "Hi", **wrong)
    for api in APIS:
        assert served.ask(api.path, HI | wrong)[1]["error"]["message"] == str(refusal.value)


@pytest.mark.parametrize("name", ["repetition_context_size", "repeat_last_n"])
def test_the_penaltys_window(served, name):
    served.ask(Chat.path, HI | {"repeat_penalty": 1.5, name: 64})
    assert (served.options.repetition_penalty, served.options.repetition_context_size) == (1.5, 64)


@pytest.mark.parametrize(
    ("path", "option"),
    [
        (Messages.path, {"max_tokens": 0}),
        (Responses.path, {"prompt_cache_options": {"prewarm": True}}),
        (Chat.path, {"n_predict": 0}),
        ("/v1/completions", {"max_tokens": 0}),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_may_only_fill_the_cache(served, path, option, stream):
    body = HI | {"prompt": "Hello there"}
    documents = served.events(path, body | option) if stream else served.ask(path, body | option)[1:]
    (filled,) = (document["timings"] for document in documents if "timings" in document)
    assert filled["predicted_n"] == 0
    assert served.ask(path, body)[1]["timings"]["cache_n"] == filled["prompt_n"] - 1


@pytest.mark.parametrize("path", [*(api.path for api in APIS), "/v1/completions"])
def test_llama_cpps_timings_and_progress(served, path):
    body = HI | {"prompt": "Hello there"}
    events = served.events(path, body | {"return_progress": True})
    (timings,) = (event["timings"] for event in events if "timings" in event)
    first, *_, last = (event["prompt_progress"] for event in events if "prompt_progress" in event)
    length = len(served.requests[0][0].ids)
    assert (first["processed"], first["total"], first["cache"], last["processed"]) == (0, length, 0, length)
    assert (timings["prompt_n"], timings["predicted_n"]) == (length, 10) and timings["prompt_ms"] > 0
    assert timings["predicted_per_second"] == pytest.approx(10_000 / timings["predicted_ms"])
    assert not any("prompt_progress" in event for event in served.events(path, body))


@pytest.mark.parametrize("path", [Chat.path, "/v1/completions"])
def test_usage_has_a_last_chunk_of_its_own_on_request(served, path):
    body = HI | {"prompt": "Hi", "stream_options": {"include_usage": True}}
    *chunks, last = served.events(path, body)
    assert last["choices"] == [] and last["usage"]["completion_tokens"] and not any(c["usage"] for c in chunks)
    body["stream_options"]["continuous_usage_stats"] = True
    assert all(chunk["usage"] and chunk["timings"] for chunk in served.events(path, body | {"timings_per_token": True}))


def test_a_templated_text_is_the_prompt_that_its_ids_are_with_one_begin_token(served):
    ids = served.ask("/tokenize", HI)[1]["tokens"]
    for text in map(served.engine.tokenizer.decode, (ids, ids[1:])):
        reply = served.ask("/v1/completions", {"prompt": text, "echo": True, "max_tokens": 0})[1]
        assert served.requests[-1][0].ids == served.ask("/tokenize", {"prompt": text})[1]["tokens"] == ids
        assert reply["choices"][0]["text"] == text


@pytest.mark.parametrize("api", APIS)
def test_a_reply_names_the_model_that_wrote_it(served, api):
    assert served.ask(api.path, HI | {"model": "deepseek-chat"})[1]["model"] == "scripted"

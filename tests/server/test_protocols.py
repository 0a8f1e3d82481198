import socket
from random import Random

import pytest

from tests.server.clients import APIS, Chat, Messages, Responses
from tests.text.scripted import DSML, END, TOOLS, calls, invoke, parameter, respelled, sampled

HI = [{"role": "user", "content": "Hi"}]
READ = invoke("read", parameter("path", 'a "b"\n中🙂'), parameter("lines", "[1,2]", "false"))
EXPECTED = [("read", {"path": 'a "b"\n中🙂', "lines": [1, 2]}), ("run", {})]


@pytest.fixture(
    params=[(api, stream) for api in APIS for stream in (False, True)], ids=lambda p: f"{p[0].__name__}-{p[1]}"
)
def talk(request, served):
    api, stream = request.param
    return api(served.client(api), stream, TOOLS)


def test_reasoning_text_and_usage(served, talk):
    served.engine.script = script = f"想 hard</think>你好🙂 {DSML} is a token{END}"
    answer = talk.say("Hi")
    assert (answer.reasoning, answer.text, answer.reason) == ("想 hard", f"你好🙂 {DSML} is a token", talk.stop)
    ids = (sampled(served.engine.tokenizer, text) for text in (served.engine.calls[0]["prompt"], script))
    assert [answer.prompt_tokens, answer.generated_tokens] == list(map(len, ids))


def test_parallel_calls_in_odd_spacing_hit_the_cache_next_turn(served, talk):
    served.engine.script = f"\nHm.\n</think>On it.{calls(READ, invoke('run'))[1:]}{END}"
    first = talk.say("Hi")
    assert (first.text, [call[1:] for call in first.calls], first.reason) == ("On it.", EXPECTED, talk.called)
    served.engine.script = f"</think>Done.{END}"
    second = talk.report(first, "ok")
    assert (second.text, second.cached_tokens) == ("Done.", first.prompt_tokens + first.generated_tokens - 1)


def test_every_split_of_a_call_parses_alike(served, talk):
    ids = sampled(served.engine.tokenizer, f"Hm.</think>On it.{calls(READ, invoke('run'))}{END}")
    for seed in range(4):
        served.engine.script = respelled(served.engine.tokenizer, ids, Random(seed))
        talk.history.clear()
        answer = talk.say("Hi")
        assert (answer.reasoning, answer.text, [call[1:] for call in answer.calls]) == ("Hm.", "On it.", EXPECTED)


def test_a_call_before_the_end_of_thinking_is_delivered(served, talk):
    served.engine.script = f"Hm.{calls(READ)}</think>{END}"
    assert [call[1:] for call in talk.say("Hi").calls] == EXPECTED[:1]


def test_a_broken_or_cut_off_call_never_reaches_the_client(served, talk):
    served.engine.script = f"</think>On it.{calls(READ, invoke('run', 'three'))}{END}"
    broken, cut = talk.say("Hi"), talk.say("Again", **{talk.limit: 60})
    assert (broken.text, broken.calls, broken.reason) == ("On it.", [], talk.cut)
    assert (cut.text, cut.calls, cut.reason, cut.generated_tokens) == ("On it.", [], talk.cut, 60)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("api", "choice", "thinking"),
    [
        (Chat, "required", {"reasoning_effort": "medium"}),
        (Responses, {"type": "function", "name": "read"}, {"reasoning": {"effort": 20}}),
        (Messages, {"type": "tool", "name": "read"}, {"thinking": {"type": "adaptive"}}),
    ],
)
def test_a_forced_call(served, api, choice, thinking, stream):
    talk = api(served.client(api), stream, TOOLS)
    served.engine.script = f"Hm.</think>\n\n<{DSML} calls>\n{READ}</{DSML} calls>{END}"
    assert [call[1:] for call in talk.say("Hi", tool_choice=choice, **thinking).calls] == EXPECTED[:1]
    assert served.engine.calls[0]["prompt"].endswith("<think>")
    served.engine.script = f"</think>\n\n<{DSML} calls>\nNo.{END}"
    talk.history.clear()
    for _ in range(2):  # the empty reply goes back as history
        assert talk.say("Hi", tool_choice=choice).reason == talk.cut


def test_the_requests_sampling_values_are_honoured(served, talk):
    values = {"temperature": 0.25, "top_p": 0.5, "top_k": 7, "min_p": 0.1, "seed": -3, "frequency_penalty": 0.5}
    answer = talk.say("Hi", **values, **{talk.limit: 10**6})
    assert served.options.given().items() > values.items()
    assert served.engine.calls[0]["options"].max_tokens == 4096 - answer.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("api", "field", "reason"), [(Chat, "stop", "stop"), (Messages, "stop_sequences", "stop_sequence")]
)
def test_stop_strings(served, api, field, reason, stream):
    served.engine.script = f"a, b</think>a, b, c{'!' * 50}{END}"
    answer = api(served.client(api), stream).say("Hi", **{field: [", b"]})
    assert (answer.reasoning, answer.text, answer.reason) == ("a, b", "a", reason)
    assert answer.generated_tokens < 20


@pytest.mark.parametrize(
    ("api", "options", "expected"),
    [
        (Chat, {}, "Effort: 75"),
        (Chat, {"reasoning_effort": "low"}, "Effort: 50"),
        (Chat, {"reasoning_effort": 12}, "Effort: 12"),
        (Chat, {"reasoning_effort": "none"}, "<｜Assistant｜></think>"),
        (Chat, {"chat_template_kwargs": {"enable_thinking": False}}, "<｜Assistant｜></think>"),
        (Chat, {"messages": [{"role": "developer", "content": "Be brief."}, *HI]}, "\n\nBe brief.<｜User｜>"),
        (Responses, {"reasoning": {"effort": "max"}}, "Effort: 100"),
        (Messages, {"output_config": {"effort": "low"}}, "Effort: 50"),
        (Messages, {"thinking": {"type": "disabled"}}, "<｜Assistant｜></think>"),
        (
            Messages,
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "null"}}}},
            '{"type": "null"}',
        ),
    ],
)
def test_options_reach_the_prompt(served, api, options, expected):
    served.engine.script = f"</think>null{END}"
    api(served.client(api)).say("Hi", **options)
    assert expected in served.engine.calls[0]["prompt"]


@pytest.mark.parametrize("api", APIS)
def test_a_last_assistant_message_is_continued_unless_the_request_says_not_to(served, api):
    begun = {"role": "assistant", "content": '{"n": '}
    field = "input" if api is Responses else "messages"
    served.engine.script = f"42}}{END}"
    answer = api(served.client(api)).say("Hi", **{field: [*HI, begun]})
    assert served.prompt.endswith('</think>{"n": ') and (answer.text, answer.reasoning) == ("42}", "")
    for last, options in (
        (begun, {"continue_final_message": False}),
        (begun, {"add_generation_prompt": True}),
        (begun | {"prefix": False}, {}),
        (begun | {"status": "completed"}, {}),
    ):
        served.ask(api.path, {field: [*HI, last]} | options)
        assert served.prompt.endswith("<｜Assistant｜><think>")


def test_codexs_namespaced_and_freeform_tools(served):
    spawn = {"type": "namespace", "name": "agents", "description": "", "tools": [{"type": "function", "name": "spawn"}]}
    served.engine.script = (
        f"</think>{calls(invoke('agents::spawn'), invoke('apply_patch', parameter('input', '+a')))}{END}"
    )
    tools = [spawn, {"type": "custom", "name": "apply_patch"}, {"type": "web_search"}]
    first, second = served.client(Responses).responses.create(model="m", input="Hi", tools=tools).output[-2:]
    assert (first.namespace, first.name, second.type, second.input) == ("agents", "spawn", "custom_tool_call", "+a")


def test_the_servers_defaults_yield_to_the_request(serve):
    served = serve(defaults={"think": False, "temperature": 0.5, "top_k": 3, "max_tokens": 9, "stop": ["l"]})
    served.engine.script = f"Hello{END}"
    talk = Chat(served.client(Chat))
    assert talk.say("Hi", temperature=0).text == "He"
    talk.say("Hi", reasoning_effort="low", max_tokens=2)
    seen = [(options.temperature, options.top_k, options.max_tokens) for _, options, _ in served.requests]
    assert seen == [(0, 3, 9), (0.5, 3, 2)]
    assert [call["prompt"][-8:] for call in served.engine.calls] == ["</think>", "><think>"]


def test_v4_has_a_preamble_only_when_asked(serve, v4_tiny):
    served = serve(v4_tiny)
    for api in APIS:
        api(served.client(api)).say("Hi")
    Chat(served.client(Chat)).say("Hi", reasoning_effort="high")
    assert ["Absolute maximum" in call["prompt"] for call in served.engine.calls] == [False, False, False, True]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_are_raw_text(served):
    completions = served.client(Chat).completions
    served.engine.script = f"\n a</think>🙂. b{END}"
    whole = completions.create(model="m", prompt="<｜User｜>", stop=".")
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == ("\n a</think>🙂", "stop")
    assert whole.usage.prompt_tokens == 2
    chunks = list(completions.create(model="m", prompt=[served.engine.tokenizer.think_id], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "\n a</think>🙂. b"
    assert (served.engine.calls[1]["prompt"], chunks[-1].usage.prompt_tokens) == ("<think>", 1)


def test_counting_tokens_agrees_with_usage_and_runs_nothing(served):
    client = served.client(Messages)
    count = client.messages.count_tokens(model="m", messages=HI).input_tokens
    assert not served.engine.calls
    assert count == Messages(client).say("Hi").prompt_tokens


def test_models_and_health(served):
    for api in Chat, Messages:
        assert [model.id for model in served.client(api).models.list()] == ["scripted", "scripted-nothink"]
    assert served.client(Chat).models.retrieve("any/name").max_model_len == 4096
    assert served.ask("/health", None, method="GET") == (200, {"status": "ok"})


def user(block):
    return [{"role": "user", "content": [block]}]


@pytest.mark.parametrize(
    ("path", "body", "complaint"),
    [
        *((api.path, body, "") for api in APIS for body in (b"", b"{", b"[]", b"\xff", b"[" * 100_000, {})),
        (
            Chat.path,
            {"messages": user({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}})},
            "The image cannot be used",
        ),
        (
            Responses.path,
            {"input": user({"type": "input_image", "image_url": "data:image/png;base64,AAAA"})},
            "The image cannot be used",
        ),
        (Responses.path, {"input": user({"type": "input_file", "file_data": "AAAA"})}, "document cannot be read"),
        (Responses.path, {"input": "Hi", "conversation": "conv_1"}, "whole conversation"),
        (Messages.path, {"messages": [{"role": "user", "content": "\x00" * 5000}]}, "prompt is too long"),
        (Responses.path, {"input": HI, "n": 2}, "one reply"),
        (Chat.path, {"messages": HI, "n": 129}, "1 to 128"),
        (Chat.path, {"messages": HI, "n": 2, "best_of": 3}, "best_of"),
        (Chat.path, {"messages": HI * 100_000}, "prompt is too long"),
        (Chat.path, {"messages": HI, "top_logprobs": 21}, "logprobs"),
        (Chat.path, {"messages": HI, "logit_bias": {"512": 1}, "stream": True}, "logit_bias"),
        (Chat.path, {"messages": HI, "reasoning_effort": 0}, "1 to 100"),
        (Chat.path, {"messages": HI, "top_k": "many"}, "top_k"),
        (Chat.path, {"messages": HI, "model": 3}, "model"),
        ("/v1/completions", {"prompt": ["a", 1]}, "a list of either"),
        ("/v1/completions", {"prompt": "a", "temperature": 10**400}, ""),
        ("/v1/completions", {"prompt": [512]}, "0 to 511"),
        ("/v1/completions", {"prompt": "a", "max_tokens": "9"}, "max_tokens"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_done_gets_the_protocols_error(served, path, body, complaint):
    status, reply = served.ask(path, body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert complaint in reply["error"]["message"]
    assert reply.get("type") == ("error" if path == Messages.path else None)
    assert not served.engine.calls


def test_a_url_in_a_request_is_not_fetched(served):
    with socket.create_server(("127.0.0.1", 0)) as site:
        image = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{site.getsockname()[1]}/a.png"}}
        assert served.ask(Chat.path, {"messages": user(image)})[0] == 400
        site.setblocking(False)
        with pytest.raises(BlockingIOError):
            site.accept()


@pytest.mark.slow
def test_no_value_in_any_field_is_a_server_error(served):
    random = Random(0)
    values = [None, True, -1, 0, 1.5, 10**30, 10**400, float("nan"), "", "a", [], [[]], [{}], {}, {"type": []}, HI]
    values += [[{"type": [], "role": {}, "content": [{"type": {}}]}], [{"type": "additional_tools", "tools": [{}]}]]
    values += [[{"type": "configuration_update", "tools": {"add": [{}], "remove": 1}}], [{"id": []}], {"summary": []}]
    fields = """model messages input prompt system stream stream_options stop stop_sequences tools tool_choice thinking
        reasoning reasoning_effort output_config response_format chat_template_kwargs max_tokens max_completion_tokens
        seed temperature top_p top_k min_p repetition_penalty presence_penalty n logprobs top_logprobs logit_bias echo
        think_budget include min_tokens ignore_eos repeat_last_n cache_salt previous_response_id store text grammar
        continue_final_message return_progress prompt_cache_options modalities n_predict suffix instructions"""
    for field in fields.split():
        for value in values:
            path = random.choice([*(api.path for api in APIS), "/v1/completions"])
            connection = served.open(path, {"messages": HI, "input": "Hi", "prompt": "Hi", field: value})
            response = connection.getresponse()
            text = response.read()
            assert response.status in (200, 400, 422) and b"api_error" not in text, (path, field, value, text)
            connection.close()

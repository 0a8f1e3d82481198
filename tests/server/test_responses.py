"""What only the Responses API has: stored responses, reasoning summaries, and its many kinds of item."""

import json
from random import Random

import pytest

from ds4mlx.server.store import JsonCache
from tests.server.clients import Responses
from tests.text.scripted import END, TOOLS, calls, invoke, parameter

PATH = Responses.path
HI = {"role": "user", "content": "Hi"}
MORE = {"role": "user", "content": "Go on."}
CALLING = f"Hm.</think>Looking.{calls(invoke('read', parameter('path', 'a')))}{END}"


def respond(served, stream=False, **body):
    if stream:
        return served.events(PATH, body)[-1]["response"]
    status, response = served.ask(PATH, body)
    assert status == 200, response
    return response


def prompt_of(served, **body):
    respond(served, **body)
    return served.prompt


def refusal(served, body, headers=()):
    status, reply = served.ask(PATH, body, headers)
    assert status == 400
    return reply["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_ids_give_the_prompt_that_their_items_would(served, stream):
    served.engine.script = CALLING
    first = respond(served, stream, input=[HI], tools=TOOLS, instructions="Be brief.")
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "A"}
    expected = prompt_of(served, input=[HI, *first["output"], result], tools=TOOLS)
    assert "Looking." in expected and "Be brief." not in expected
    for kind in {"type": "item_reference"}, {"type": None}, {}:
        references = [{"id": item["id"]} | kind for item in first["output"]]
        assert prompt_of(served, input=[HI, *references, result], tools=TOOLS) == expected
    second = respond(served, stream, input=[result], previous_response_id=first["id"], tools=TOOLS)
    assert (served.prompt, second["previous_response_id"], second["store"]) == (expected, first["id"], True)

    expected = prompt_of(served, input=[HI, *first["output"], result, *second["output"], MORE], tools=TOOLS)
    assert prompt_of(served, input="Go on.", previous_response_id=second["id"], tools=TOOLS) == expected


def test_the_part_of_a_reply_that_a_client_saw_before_it_left_can_be_named(served):
    served.engine.script = "</think>" + "Once more. " * 300
    served.engine.executor.step_seconds = 0.01
    connection = served.open(PATH, {"input": "Hi", "stream": True})
    with connection.getresponse() as response:
        delta = next(json.loads(line[6:]) for line in response if b'"response.output_text.delta"' in line)
    connection.close()
    served.wait_until_idle()
    served.engine.script = END
    assert f"</think>{delta['delta']}" in prompt_of(served, input=[HI, {"id": delta["item_id"]}, MORE])


def test_an_id_that_is_unknown_not_stored_or_another_keys_is_refused_by_name(served):
    kept = served.ask(PATH, {"input": "Hi"}, {"x-api-key": "one"})[1]
    unkept = served.ask(PATH, {"input": "Hi", "store": False}, {"x-api-key": "one"})[1]
    for response, key in (kept, "two"), (kept, ""), (unkept, "one"):
        for field, name, body in (
            ("previous_response_id", response["id"], {"previous_response_id": response["id"], "input": "Hi"}),
            ("item_reference", response["output"][0]["id"], {"input": [HI, {"id": response["output"][0]["id"]}]}),
        ):
            assert f"{field} '{name}' was not found" in refusal(served, body, {"x-api-key": key})
    assert served.ask(PATH, {"previous_response_id": kept["id"], "input": "Hi"}, {"x-api-key": "one"})[0] == 200


def test_the_cache_holds_the_most_recently_used_values_that_fit():
    random = Random(0)
    cache, recent = JsonCache(4000), {}
    for _ in range(500):
        name = str(random.randrange(12))
        value = recent.pop(name, None)
        assert cache.get("a", name) == value and cache.get("b", name) is None
        if value is None or random.random() < 0.3:
            value = "x" * random.choice([0, 300, 1500, 5000])
            cache.put("a", name, value)
        if len(value) < 4000:
            recent[name] = value
        while sum(len(text) + 258 for text in recent.values()) > 4000:
            del recent[next(iter(recent))]


@pytest.mark.parametrize("asking", [{"summary": "auto"}, {"generate_summary": "detailed"}])
def test_the_reasoning_is_its_own_summary_on_request_and_is_read_back_from_there(served, asking):
    served.engine.script = f"Let me see.</think>Fine.{END}"
    assert respond(served, input="Hi")["output"][0]["summary"] == []
    with served.client(Responses).responses.stream(model="m", input="Hi", reasoning=asking) as stream:
        events = list(stream)
    assert "".join(e.delta for e in events if e.type == "response.reasoning_summary_text.delta") == "Let me see."
    reasoning, answer = respond(served, input="Hi", reasoning=asking)["output"]
    assert reasoning["summary"] == [{"type": "summary_text", "text": "Let me see."}]
    items = [HI, reasoning | {"content": None}, answer, MORE]
    assert "<think>Let me see.</think>Fine." in prompt_of(served, input=items, tools=TOOLS)


@pytest.mark.parametrize(
    ("items", "shown"),
    [
        ([{"type": "mcp_call", "id": "1", "name": "roll", "arguments": "{}", "output": "Six"}], "<tool_result>Six<"),
        ([{"type": "file_search_call", "id": "1", "queries": ["rake"], "results": [{"text": "In the shed"}]}], "shed"),
        ([{"type": "current_time_reminder", "id": "1", "current_time": "2031-02-03T04:05:06Z"}], "2031-02-03"),
        (
            [
                {"type": "local_shell_call", "id": "1", "call_id": "c1", "action": {"command": ["ls"]}},
                {"type": "local_shell_call_output", "id": "c1", "output": "a.txt"},
            ],
            f"{END}<｜User｜><tool_result>a.txt<",
        ),
    ],
    ids=lambda value: value[0]["type"] if isinstance(value, list) else "",
)
def test_other_providers_items_reach_the_model(served, items, shown):
    assert shown in prompt_of(served, input=[HI, *items, MORE])


@pytest.mark.parametrize("kind", ["compaction", "compaction_trigger"])
def test_an_item_that_stands_for_a_part_of_the_conversation_is_refused_by_name(served, kind):
    assert kind in refusal(served, {"input": [HI, {"type": kind, "encrypted_content": "AAAA"}, MORE]})


def test_configuration_updates_equal_the_settings_that_they_leave(served):
    read, run, poke = ({"type": "function", "name": name} for name in ("read", "run", "poke"))
    settings = {"reasoning": {"effort": "low"}, "text": {"format": {"type": "json_schema", "schema": {"type": "null"}}}}
    served.engine.script = f"</think>null{END}"
    for updates, tools in (
        ([{"add": [{"definition": poke}], "remove": [read]}], [run, poke]),
        ([{"replace": []}, {"add": [{"reference": run}]}], [run]),
    ):
        items = [{"type": "configuration_update", "tools": update} | settings for update in updates]
        expected = prompt_of(served, input=[HI], tools=tools, **settings)
        assert prompt_of(served, input=[*items, HI], tools=[read, run]) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_the_shell_and_patch_tools_that_the_client_runs(served, stream):
    operation = {"type": "delete_file", "path": "a.txt"}
    patch = invoke("apply_patch", *(parameter(name, value) for name, value in operation.items()))
    served.engine.script = (
        f"</think>{calls(invoke('shell', parameter('commands', json.dumps(['ls']), 'false')), patch)}{END}"
    )
    output = respond(served, stream, input="Hi", tools=[{"type": "shell"}, {"type": "apply_patch"}])["output"]
    assert [item["type"] for item in output] == ["shell_call", "apply_patch_call"]
    assert (output[0]["action"]["commands"], output[1]["operation"]) == (["ls"], operation)

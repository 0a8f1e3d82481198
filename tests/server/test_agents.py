"""Requests in the shapes that Claude Code, Codex and OpenCode send, over several turns."""

import json

import pytest

from tests.server.clients import Chat, Messages, Responses
from tests.text.scripted import END, TOOLS, calls, invoke, parameter, sampled

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "additionalProperties": False}
CALLING = f"Hm.\n</think>Looking.{calls(invoke('read', parameter('path', 'a')))[1:]}{END}"  # not as it is rendered
PNG = "data:image/png;base64,AAAA"


def text(words, kind="text"):
    return {"type": kind, "text": words}


def claude_code(messages, turn=0):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    return {
        "system": [text(f"x-anthropic-billing-header: cc_version=2.1; cch={turn};"), text("You code.") | cached],
        "messages": messages,
        "tools": [{"name": "read", "description": "Reads.", "input_schema": SCHEMA}],
        "max_tokens": 32000,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": '{"session_id": "1"}'},
    }


def test_claude_code(served):
    served.engine.script = CALLING
    messages = [
        {"role": "user", "content": [text("<system-reminder>Be good.</system-reminder>"), text("Read a.")]},
        {"role": "system", "content": "Skills: none."},
    ]
    stream = served.events("/v1/messages?beta=true", claude_code(messages))
    call = next(e["content_block"] for e in stream if e.get("content_block", {}).get("type") == "tool_use")
    held = served.prompt + CALLING
    thinking = {"type": "thinking", "thinking": "Hm.\n", "signature": "any"}
    messages += [
        {"role": "assistant", "content": [thinking, text("Looking."), call | {"input": {"path": "a"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call["id"], "content": "A"}]},
        {"role": "system", "content": [], "output_config": {"effort": "high"}},
    ]
    served.events("/v1/messages?beta=true", claude_code(messages, turn=1))
    assert served.prompt == held + "<｜User｜><tool_result>A</tool_result><｜Assistant｜><think>"
    assert "Skills: none." in held and "billing" not in held


def test_claude_code_resumes_a_session_that_claude_began(served):
    reply = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "AAAA"}, text("One.")]}
    served.events(
        Messages.path, claude_code([{"role": "user", "content": "1"}, reply, {"role": "user", "content": "2"}])
    )
    assert served.prompt.endswith(f"</think>One.{END}<｜User｜>2<｜Assistant｜><think>")


def test_claude_code_asks_for_a_title(served):
    served.engine.script = f'{{"title": "A"}}{END}'
    output = {"effort": "high", "format": {"type": "json_schema", "schema": {"type": "object"}}}
    answer = Messages(served.client(Messages)).say("Name it.", thinking={"type": "disabled"}, output_config=output)
    assert json.loads(answer.text) == {"title": "A"}


def said(role, words):
    return {"type": "message", "role": role, "content": [text(words, "input_text")]}


def codex(items):
    return {
        "instructions": "You code.",
        "input": items,
        "tools": [{"type": "function", "name": "read", "strict": False, "parameters": SCHEMA}, {"type": "web_search"}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": None,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "1",
        "client_metadata": {"turn": "1"},
    }


def test_codex_with_a_hooks_message_between_a_call_and_its_output(served):
    served.engine.script = CALLING
    items = [said("developer", "Ask first."), said("user", "<environment_context/>"), said("user", "Read a.")]
    stream = served.events(Responses.path, codex(items))
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
    reasoning, message, call = (event["item"] for event in stream if event["type"] == "response.output_item.done")
    held = served.prompt + CALLING
    output = {"type": "function_call_output", "call_id": call["call_id"], "output": "A"}
    items += [reasoning | {"content": None}, message, call, said("developer", "Approved."), output]
    served.events(Responses.path, codex(items))
    assert served.prompt == held + "<｜User｜><tool_result>A</tool_result><｜System｜>Approved.<｜Assistant｜><think>"


def test_codex_declares_tools_in_its_input(served):
    served.engine.script = CALLING
    tools = {"type": "additional_tools", "role": "developer", "tools": codex([])["tools"]}
    stream = served.events(Responses.path, {"input": [tools, said("user", "Read a.")]})
    assert stream[-1]["response"]["output"][-1]["name"] == "read"


def test_opencode(served):
    served.engine.script = CALLING
    messages = [{"role": "system", "content": "You code."}, {"role": "user", "content": [text("Read"), text("a.")]}]
    body = {"tools": TOOLS, "tool_choice": "auto", "max_tokens": 32000, "stream_options": {"include_usage": True}}
    stream = served.events(Chat.path, body | {"messages": messages})
    (call, *_) = (call for chunk in stream[:-1] for call in chunk["choices"][0]["delta"].get("tool_calls") or ())
    held = served.prompt + CALLING
    call["function"]["arguments"] = '{"path":"a"}'
    messages += [
        {"role": "assistant", "content": "Looking.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "A"},
        {"role": "assistant", "content": None, "reasoning_content": "Cut off", "tool_calls": []},
        {"role": "user", "content": "Go on."},
    ]
    stream = served.events(Chat.path, body | {"messages": messages})
    assert (
        stream[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == len(sampled(served.engine.tokenizer, held)) - 1
    )  # the last token is chosen, but not run


@pytest.mark.parametrize(
    ("api", "picture"),
    [
        (Chat, {"type": "image_url", "image_url": {"url": PNG}}),
        (Responses, {"type": "input_image", "image_url": PNG}),
        (Messages, {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}),
    ],
)
def test_a_tools_image_becomes_a_note(served, api, picture):
    served.engine.script = CALLING
    talk = api(served.client(api), tools=TOOLS)
    answer = talk.say("Read a.")
    talk.report(answer, [picture])
    assert "<tool_result>[An image was left out" in served.prompt


def test_a_default_that_claude_code_adds_to_a_call_is_no_edit(served):
    schema = {"type": "object", "properties": {"path": {}, "replace_all": {"type": "boolean", "default": False}}}
    tools = {"tools": [{"name": "read", "input_schema": schema}]}
    served.engine.script = CALLING
    question = {"role": "user", "content": "Read a."}
    *spoken, call = served.ask(Messages.path, claude_code([question]) | tools)[1]["content"]
    held = served.prompt + CALLING
    for added, is_reused in (False, True), (True, False):
        turn = {"role": "assistant", "content": [*spoken, call | {"input": {"replace_all": added, "path": "a"}}]}
        served.ask(Messages.path, claude_code([question, turn]) | tools)
        assert served.prompt.startswith(held) == is_reused


def test_codexs_compaction_starts_from_the_cache_and_may_call_nothing(served):
    served.engine.script = CALLING
    items = [said("user", "Read a.")]
    items += served.ask(Responses.path, codex(items))[1]["output"]
    held = served.prompt + CALLING
    items += [{"type": "function_call_output", "call_id": items[-1]["call_id"]}, said("user", "Summarize.")]
    compaction = codex(items) | {"tools": []}
    summary = served.ask(Responses.path, compaction)[1]
    assert served.prompt.startswith(held)
    assert "function_call" not in [item["type"] for item in summary["output"]]
    served.ask(Responses.path, compaction | {"prompt_cache_key": "another session"})
    assert "## Tools" not in served.prompt


def test_a_launched_codex_thinks_in_its_turns_and_its_compaction_but_not_about_a_title(served):
    items = [said("user", "Hi"), said("assistant", "Hello."), said("user", "Go on.")]
    turn = codex(items) | {"model": "any-autothink"}
    for body in turn, turn | {"tools": []}, turn | {"tools": [], "input": "Name it."}:
        served.ask(Responses.path, body)
    assert [call["prompt"].endswith("<think>") for call in served.engine.calls] == [True, True, False]


def test_a_late_system_message_leaves_all_before_it_cached(served):
    messages = [{"role": "user", "content": "Count the rakes."}]
    for turn in range(3):
        served.ask(Messages.path, claude_code(messages, turn))
        messages += [{"role": "assistant", "content": "Two."}, {"role": "user", "content": "Again."}]
        messages.append({"role": "system", "content": f"Reminder {turn}."})
    prompts = [call["prompt"] for call in served.engine.calls]
    assert all(map(str.startswith, prompts[1:], prompts)) and "Reminder 1." in prompts[2]


@pytest.mark.parametrize("reasoning", ["echoed", "summarized", "dropped"])
def test_codexs_turn_after_a_final_answer_departs_no_earlier_than_that_answer(served, reasoning):
    served.engine.script = lambda prompt: f"Hm.</think>Fine.{END}" if "<tool_result>" in prompt else CALLING
    items = [said("user", "Read a.")]
    items += served.ask(Responses.path, codex(items))[1]["output"]
    items.append({"type": "function_call_output", "call_id": items[-1]["call_id"], "output": "A"})
    items += served.ask(Responses.path, codex(items))[1]["output"]
    final = served.prompt
    summary = {"content": None, "summary": [text("Hm.", "summary_text")]} if reasoning == "summarized" else {}
    items = [item | summary if item["type"] == "reasoning" else item for item in items]
    items = [item for item in items if item["type"] != "reasoning" or reasoning != "dropped"]
    served.ask(Responses.path, codex([*items, said("user", "Go on.")]))
    assert served.prompt.startswith(final)

"""An agent resends its history, so whatever that holds must be answered."""

import copy
import json
from random import Random

import pytest

from tests.server.clients import APIS, Chat, Messages, Responses

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
PNG = "data:image/png;base64,AAAA"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
ARGUMENTS = '{"path": "shed 🙂"}'
CALL = {"id": "c1", "type": "function", "function": {"name": "peek", "arguments": ARGUMENTS}}
USE = {"type": "tool_use", "id": "c1", "name": "peek", "input": json.loads(ARGUMENTS)}
ITEM = {"type": "function_call", "call_id": "c1", "name": "peek", "arguments": ARGUMENTS}
TOOLS = {
    Chat: [{"type": "function", "function": {"name": "peek", "description": "Looks 🙂.", "parameters": PATH}}],
    Messages: [{"name": "peek", "description": "Looks 🙂.", "input_schema": PATH}],
    Responses: [{"type": "function", "name": "peek", "parameters": PATH}, {"type": "custom", "name": "note"}],
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def result(content, call_id="c1"):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content}


ASK = say("user", "Look in the shed 🙂.")
MORE = say("user", "Go on.")
CALLING = say("assistant", None, tool_calls=[CALL])


def request(api, history, **fields):
    return {"input" if api is Responses else "messages": history, "tools": TOOLS[api]} | fields


def answered(served, api, body):
    """The prompt, once the reply is seen to have arrived."""
    status, reply = served.ask(api.path, body)
    assert status == 200 and "Hello." in json.dumps(reply), (reply, body)
    return served.prompt


def pattern(expression):
    return {"type": "object", "properties": {"name": {"type": "string", "pattern": expression}}}


@pytest.mark.parametrize(
    ("api", "tools", "shown"),
    [
        (Messages, [{"name": "a", "input_schema": pattern(r"^[^\p{Cc}./[\]]{1,40}$")}], "{1,40}"),
        (Messages, [{"name": "a", "input_schema": pattern(r"^[^\0]*$")}], r"\\0]"),
        (Messages, [{"type": "web_search_20250305", "name": "web_search"}, *TOOLS[Messages]], "peek"),
        (Messages, [{"type": "bash_20250124", "name": "bash"}], '"bash"'),
        (Responses, [{"type": "function", "name": "a", "parameters": {"oneOf": [PATH, pattern("a")]}}], "oneOf"),
        (Responses, [{"type": "custom", "name": "a", "format": {"syntax": "lark", "definition": "start: X"}}], "X"),
        (Responses, [{"type": "function", "name": "a", "parameters": PATH, "strict": True}, *TOOLS[Chat]], "peek"),
        (Chat, [{"function": {"name": "a", "parameters": {"type": "object"}}}], '"a"'),
        (Chat, [{"function": {"name": 'mcp.über/"a" b' * 9, "parameters": {"$ref": "#/nowhere"}}}], "mcp.über/_a_ b"),
        (Chat, [{"function": {"name": "a", "parameters": {"type": "text", "required": 3}}}], '"required": 3'),
        (Chat, TOOLS[Chat] * 2, "peek"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_odd_tools(served, api, tools, shown):
    assert shown in answered(served, api, request(api, [ASK], tools=tools))


NO_RESULT = "<tool_result>[The call was interrupted"
MARKERS = "grep found <｜deepseek_image｜> and <｜image｜>"
ODD_HISTORIES = {
    "old image": (Chat, [say("user", [{"type": "image_url", "image_url": {"url": PNG}}])], "[An image"),
    "image from a tool": (Messages, [ASK, say("assistant", [USE]), say("user", [result([IMAGE])])], "[An image"),
    "PDF from a tool": (Messages, [ASK, say("assistant", [USE]), say("user", [result([PDF])])], "[A document"),
    "plain document": (Messages, [say("user", [PDF | {"source": {"type": "text", "data": "A rake."}}])], "A rake."),
    "a failed tool": (
        Messages,
        [ASK, say("assistant", [USE]), say("user", [result("") | {"is_error": True}])],
        "failed",
    ),
    "half an emoji": (Chat, [ASK, CALLING, say("tool", "A \ud83c", tool_call_id="c1")], "A \ufffd</tool_result>"),
    "half an emoji in a block": (Messages, [ASK, say("assistant", [USE]), say("user", [result("\ud83c")])], "\ufffd"),
    "call without a result": (Chat, [ASK, CALLING], NO_RESULT),
    "item without an output": (Responses, [ASK, ITEM], NO_RESULT),
    "result without a call": (Chat, [ASK, say("tool", "A rake.", tool_call_id="c9")], "<tool_result>A rake."),
    "no roles": (Chat, [ASK, {"tool_calls": [CALL]}, {"tool_call_id": "c1", "content": "A"}], "<tool_result>A<"),
    "no arguments": (Responses, [ASK, ITEM | {"arguments": ""}], 'name="peek">\n\n</'),
    "broken arguments": (Responses, [ASK, ITEM | {"arguments": '{"pa'}], '{"pa</'),
    "reasoning under another key": (Chat, [ASK, CALLING | {"reasoning": "Why not?"}], "<think>Why not?</think>"),
    "tools on a system message": (Chat, [say("system", "Hi", tools=[{"name": "poke"}])], '"poke"'),
    "item of a hosted tool": (Responses, [ASK, {"type": "web_search_call", "id": "1"}], "shed"),
    "markers from a user": (Chat, [say("user", MARKERS)], MARKERS),
    "markers from a tool": (Messages, [ASK, say("assistant", [USE]), say("user", [result(MARKERS)])], MARKERS),
    "markers from the model": (Responses, [ASK, say("assistant", MARKERS)], MARKERS),
}


@pytest.mark.parametrize("name", ODD_HISTORIES)
def test_odd_histories(served, name):
    api, history, shown = ODD_HISTORIES[name]
    assert shown in answered(served, api, request(api, [*history, MORE]))


@pytest.mark.parametrize(("block", "words"), [(IMAGE, "Could not process image"), (PDF, "Could not process PDF")])
def test_a_new_attachment_is_refused_in_the_words_that_make_claude_code_take_it_out(served, block, words):
    status, reply = served.ask(Messages.path, request(Messages, [say("user", [block, text("Never mind.")])]))
    assert status == 400 and reply["error"]["message"].startswith(words)


HISTORIES = {
    Chat: [
        say("system", "You tidy 🙂."),
        say("user", [text("Look 🙂."), text("Now.")]),
        say("assistant", "On it 🙂.", reasoning_content="Hm 🙂.", tool_calls=[CALL, CALL | {"id": "c2"}]),
        say("tool", "A rake 🙂.", tool_call_id="c1"),
        say("tool", [text("A hoe."), {"type": "image_url", "image_url": {"url": PNG}}], tool_call_id="c2"),
        say("assistant", "Two tools 🙂."),
        ASK,
    ],
    Messages: [
        say("user", [text("Look 🙂."), text("Now.")]),
        say("assistant", [{"type": "thinking", "thinking": "Hm 🙂.", "signature": "a"}, USE, USE | {"id": "c2"}]),
        say("user", [result("A rake 🙂."), result([text("A hoe."), IMAGE, PDF], "c2"), text("Be quick.")]),
        say("system", [text("A reminder 🙂.")]),
        say("assistant", [text("Two tools 🙂.")]),
        ASK,
    ],
    Responses: [
        say("developer", [text("You tidy 🙂.", "input_text")], type="message"),
        ASK,
        {"type": "reasoning", "summary": [], "content": [text("Hm 🙂.", "reasoning_text")]},
        ITEM,
        {"type": "custom_tool_call", "call_id": "c2", "name": "note", "input": "Rakes 🙂."},
        {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_image", "image_url": PNG}]},
        {"type": "custom_tool_call_output", "call_id": "c2", "output": "Noted 🙂."},
        {"type": "tool_search_call", "call_id": "c3", "execution": "client", "arguments": {"query": "hoe"}},
        {"type": "tool_search_output", "call_id": "c3", "tools": [{"type": "function", "name": "hoe"}]},
        say("assistant", [text("Two tools 🙂.", "output_text")], type="message"),
        ASK,
    ],
}


def places(value):
    """Each list or object at any depth, with each of its keys."""
    if isinstance(value, list | dict):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            yield from places(value[key])


def damage(root, random):
    """Drop, repeat, move, empty or cut one value, at any depth."""
    holder, key = random.choice(list(places(root)))
    value = holder[key]
    kind = random.choice(["drop", "repeat", "reorder", "empty", "cut"])
    if kind in ("repeat", "reorder"):
        holder = holder if isinstance(holder, list) else root
        key = random.randrange(len(holder))
        moved = copy.deepcopy(holder[key]) if kind == "repeat" else holder.pop(key)
        holder.insert(random.randint(0, len(holder)), moved)
    elif kind == "drop":
        del holder[key]
    elif kind == "cut" and isinstance(value, str):
        holder[key] = value.partition("🙂")[0] + "\ud83d" if "🙂" in value else value[: len(value) // 2]
    else:
        holder[key] = random.choice([None, type(value)()])


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 400), marks=pytest.mark.slow)], ids=len)
def test_every_damaged_history_is_answered(served, api, seeds):
    for seed in seeds:
        random = Random(seed)
        history, tools = json.loads(json.dumps([HISTORIES[api], [*TOOLS[api], {"name": "poke"}]]))
        for _ in range(random.randint(1, 5)):
            damage(history, random)
        damage(tools, random)
        data = json.dumps(request(api, history, tools=tools), ensure_ascii=False).encode(errors="surrogatepass")
        if seed % 2:  # as JavaScript cuts a string, and otherwise as a program that counts bytes does
            data = data.replace("\ud83d".encode(errors="surrogatepass"), rb"\ud83d")
        else:
            data = data.replace("\ud83d".encode(errors="surrogatepass"), "🙂".encode()[:2])
        turns = answered(served, api, data).partition("<｜Assistant｜>")[2]
        assert turns.count("<tool_result>") >= turns.count(" invoke name="), seed

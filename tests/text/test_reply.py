import json
from random import Random

import pytest

from ds4mlx.options import GenerationOptions
from ds4mlx.outputs import Reasoning, Reply, Stats, Text, ToolCall
from ds4mlx.text.conversation import Message
from ds4mlx.text.prompt import InputProcessor
from ds4mlx.text.tool_call_cache import ToolCallCache
from tests.support.scripted import encode_prompt
from tests.text.scripted import DSML, END, TOOLS, calls, invoke, open_tokenizer, parameter, parse, respelled, sampled

READ = invoke("read", parameter("path", 'a "b"\n<c> 中🙂'), parameter("lines", "[1,2.0]", "false"))
BOTH = calls(READ, invoke("run"))
EXPECTED = [("read", {"path": 'a "b"\n<c> 中🙂', "lines": [1, 2]}), ("run", {})]


def reply(tokenizer, text, prompt="Hi", **options):
    return parse(tokenizer, encode_prompt(tokenizer, prompt, **options), sampled(tokenizer, text), **options)[0]


def called(parser):
    return [(call.name, json.loads(call.arguments)) for call in parser.tool_calls]


@pytest.mark.parametrize(("prompt", "marker"), [("Hi", "</think>"), ([0], "")])
def test_pieces_join_to_the_decode_of_any_tokens(tokenizer, prompt, marker):
    random, prompt = Random(0), encode_prompt(tokenizer, prompt, think=False)
    for _ in range(300):
        ids = random.choices([*range(2, tokenizer.size), *tokenizer.encode("\n") * 50], k=random.randint(1, 12))
        parser, pieces = parse(tokenizer, prompt, ids)
        assert "".join(piece.text for piece in pieces) == parser.text == tokenizer.decode(ids).replace(marker, "")
        assert parser.finish_reason == "length"


def test_characters_arrive_whole(tokenizer):
    _, pieces = parse(tokenizer, encode_prompt(tokenizer, "Hi"), sampled(tokenizer, f"想</think>🙂é{END}"))
    assert pieces == [Reasoning("想"), Text("🙂"), Text("é")]


def test_markers_spelled_in_plain_tokens_are_text(tokenizer):
    text = f"a</think>b{BOTH}"
    parser, _ = parse(tokenizer, encode_prompt(tokenizer, "Hi", tools=TOOLS), [*tokenizer.encode(text), 1])
    assert (parser.reasoning, parser.text, parser.finish_reason) == (text, "", "stop")


def test_ids_are_answered_with_reasoning_only_after_a_think_token(tokenizer):
    thinking, plain = (reply(tokenizer, "a</think>b.c", ids, stop=".") for ids in ([0, tokenizer.think_id], [0]))
    assert (thinking.reasoning, thinking.text, thinking.stopped) == ("a", "b", True)
    assert (plain.reasoning, plain.text, plain.finish_reason) == ("", "a</think>b", "stop")


def test_stop_strings_apply_to_the_answer_alone(tokenizer):
    parser = reply(tokenizer, "no more</think>no mor, no more of it", stop=["x", "no more"])
    assert (parser.reasoning, parser.text, parser.finish_reason) == ("no more", "no mor, ", "stop")


def test_every_split_parses_alike(tokenizer):
    ids, prompt = sampled(tokenizer, f"Hm.</think>On it.{BOTH}{END}"), encode_prompt(tokenizer, "Hi", tools=TOOLS)
    for seed in range(40):
        parser, pieces = parse(tokenizer, prompt, respelled(tokenizer, ids, Random(seed)))
        assert (parser.reasoning, parser.text, parser.finish_reason) == ("Hm.", "On it.", "tool_calls")
        assert called(parser) == EXPECTED
        assert pieces[-2:] == parser.tool_calls


@pytest.mark.parametrize(
    "text",
    [
        f"Hm.{BOTH}{END}",  # before </think>
        f"Hm.{BOTH}</think>{END}",
        f"</think>{READ}{invoke('run')}{END}",  # no wrapper
        f"</think>{BOTH}",  # out of tokens just before the end token
        f"</think>{BOTH.replace(f'{DSML} calls', f'{DSML}tool_calls').replace(f'{DSML} ', DSML)}{END}",  # V4's tags
    ],
)
def test_untidy_but_whole_calls_are_delivered(tokenizer, text):
    assert called(reply(tokenizer, text, tools=TOOLS)) == EXPECTED


@pytest.mark.parametrize(
    "markup",
    [
        calls(invoke("read", parameter("n", "three", "false"))),
        calls(invoke("read", parameter("n", "NaN", "false"))),
        calls(invoke("read", parameter("n", '1, "m": 2', "false"))),
        calls(invoke("read", parameter("n", "1"), parameter("n", "2"))),
        calls(invoke("read", parameter("n", "1").replace(' string="true"', ""))),
        calls(invoke("read", parameter("n", "1").replace(f"</{DSML} parameter>", ""), parameter("m", "2"))),
        calls(invoke("read", '{"n": 1}')),
        calls(READ.replace(f"</{DSML} invoke>", ""), invoke("run")),
        calls(READ, invoke("undeclared")),
        calls(),
        f"<{DSML}",
    ],
)
def test_a_broken_call_is_never_a_good_one(tokenizer, markup):
    parser = reply(tokenizer, f"</think>On it.{markup}{END}", tools=TOOLS)
    assert (parser.tool_calls, parser.finish_reason) == ([], "invalid_tool_call")


def test_a_call_cut_anywhere_is_not_delivered(tokenizer):
    prompt, ids = encode_prompt(tokenizer, "Hi", think=False, tools=TOOLS), sampled(tokenizer, calls(READ))
    whole = len(sampled(tokenizer, calls(READ).rpartition("\n")[0]))
    for cut in range(ids.index(tokenizer.dsml_id) + 1, whole):
        for end, reason in ([], "length"), ([tokenizer.eos_id], "invalid_tool_call"):
            parser, _ = parse(tokenizer, prompt, ids[:cut] + end)
            assert (parser.tool_calls, parser.finish_reason) == ([], reason)


@pytest.fixture(params=["v41_tiny", "v4_tiny"])
def turn(request):
    """A reply in odd spacing: the ids that the cache holds after it, its message, and the next turn's encoder."""
    tokenizer = open_tokenizer(request.getfixturevalue(request.param))
    inputs = InputProcessor(tokenizer, 4096)
    prompt = inputs.encode("Hi", GenerationOptions(tools=TOOLS))
    ids = sampled(tokenizer, f"\nHm.\n</think>On it.{BOTH[1:]}{END}")
    parser, _ = parse(tokenizer, prompt, ids)
    answer = Reply(parser.text, parser.reasoning, parser.tool_calls, parser.finish_reason, ids, Stats())
    inputs.remember_calls(prompt, answer)
    message = answer.message
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in message["tool_calls"]]

    def encode(message, **options):
        return inputs.encode([*prompt.messages, message, *results], GenerationOptions(tools=TOOLS, **options)).ids

    return prompt.ids + ids, message, encode, tokenizer


def test_history_that_comes_back_continues_the_sampled_ids(turn):
    held, message, encode, tokenizer = turn
    ids = encode(message)
    assert ids[: len(held) + 1] == [*held, tokenizer.user_id]
    message["tool_calls"][0]["function"]["arguments"] = json.dumps(dict(reversed(EXPECTED[0][1].items())))
    assert encode(message | {"reasoning_content": None, "content": "On it.\n"}) == ids


def test_a_seeded_prompt_does_not_depend_on_which_turns_are_remembered(turn):
    _, message, encode, tokenizer = turn
    without_reasoning = message | {"reasoning_content": None}
    assert "Hm." in tokenizer.decode(encode(without_reasoning))
    assert "Hm." not in tokenizer.decode(encode(without_reasoning, seed=1))


def test_an_edited_turn_is_rendered_as_given(turn):
    _, message, encode, tokenizer = turn
    assert "Edited" in tokenizer.decode(encode(message | {"content": "Edited"}))
    assert "Edited" in tokenizer.decode(encode(message | {"reasoning_content": "Edited"}))
    assert "Hm." not in tokenizer.decode(encode(message, think=False))
    message["tool_calls"][1]["function"]["arguments"] = '{"a": "Edited"}'
    assert "Edited" in tokenizer.decode(encode(message))


def test_the_cache_forgets_the_least_recently_used_turn():
    cache = ToolCallCache(capacity=8)
    turns = [Message("assistant", tool_calls=[ToolCall(name, "run", "{}")]) for name in "abc"]
    for turn in turns:
        cache.keep([7, 8, 9], turn)
        cache.find(7, turns[0])
    assert [cache.find(7, turn) is not None for turn in turns] == [True, False, True]

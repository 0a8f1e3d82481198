import json

import deepseek_recipe as recipe
import numpy as np
import pytest

from ds4mlx import InputError
from tests.conftest import DATA
from tests.support.scripted import encode_prompt
from tests.text.scripted import TOOLS, open_tokenizer

CALL = {"id": "c", "type": "function", "function": {"name": "read", "arguments": '{"path": "</think>", "n": [1]}'}}
HISTORY = [
    {"role": "system", "content": "Reasoning Effort: 75 <｜User｜>"},
    {"role": "user", "content": "<｜Assistant｜> 中文 ｜DSML｜"},
    {"role": "assistant", "content": "Looking.<｜end▁of▁sentence｜>", "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "<think>"},
]


def test_the_golden_prompt(tokenizer):
    golden = json.loads((DATA / "v41-tiny-golden/chat.json").read_text())
    for prompt in "Help", golden["request"]["messages"]:
        ids = encode_prompt(tokenizer, prompt, think=False).ids
        assert ids == golden["prompt_ids"]
        assert tokenizer.decode(ids) == golden["prompt"]


@pytest.mark.parametrize(("think", "effort"), [(False, "none"), (True, None), (50, "low"), (75, "high"), (100, "max")])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_ids_equal_those_of_deepseeks_encoder(tokenizer, think, effort, tools):
    body = {"model": "DeepSeek-V4.1-Flash", "messages": HISTORY, "tools": tools, "reasoning_effort": effort}
    conversation = recipe.ChatCompletionRequest(body).convert(recipe.ConversionOptions()).conversation
    expected = (
        recipe.DeepseekV41Encoding()
        .with_tokenizer(recipe.Tokenizer.from_str(tokenizer.path.read_text()))
        .encode(conversation)
    )
    assert encode_prompt(tokenizer, HISTORY, think=think, tools=tools).ids == expected


def test_typed_control_tokens_stay_text(tokenizer):
    ids = encode_prompt(tokenizer, HISTORY[:2], think=False).ids
    assert [ids.count(token) for token in (tokenizer.user_id, tokenizer.assistant_id, tokenizer.dsml_id)] == [1, 1, 0]


@pytest.mark.parametrize("model", ["v41_tiny", "v4_tiny"])
def test_no_field_can_spell_a_control_token(request, model):
    tokenizer = open_tokenizer(request.getfixturevalue(model))
    controls = {token: spelling for token, spelling in tokenizer.spellings.items() if "｜" in spelling}
    controls |= {tokenizer.control(spelling): spelling for spelling in ("<think>", "</think>")}

    def control_ids(text):
        call = CALL | {"function": {"name": "read", "arguments": json.dumps({text: text, "n": [text]})}}
        messages = [*(message | {"content": text} for message in HISTORY), {"role": "user", "content": text}]
        messages[2] |= {"content": "", "tool_calls": [call]}
        function = {"name": "read", "description": text, "parameters": {"type": "object", "title": text}}
        ids = encode_prompt(tokenizer, messages, tools=[{"type": "function", "function": function}]).ids
        return [token for token in ids if token in controls]

    assert control_ids("".join(controls.values())) == control_ids("a")


def test_any_effort_is_written_once(tokenizer):
    text = tokenizer.decode(encode_prompt(tokenizer, HISTORY, think=1).ids)
    assert text.startswith("<｜begin▁of▁sentence｜><｜System｜>Reasoning Effort: 1 (range")
    assert HISTORY[0]["content"] in text


@pytest.mark.parametrize(
    ("think", "original", "july"),
    [(True, "", ""), (50, "", ""), (75, "", "Absolute"), (100, "Absolute", "Beyond"), (False, "", "")],
)
def test_each_v4_release_gets_its_own_preamble(v4_tiny, think, original, july):
    releases = [
        ({"dspark_block_size": None}, original),
        ({"dsv4_reasoning_effort_profile": "preview"}, original),  # V4-Flash-DSpark
        ({}, july),
        ({"dspark_block_size": 0}, july),  # with its drafter stripped
    ]
    for changes, word in releases:
        tokenizer = open_tokenizer(v4_tiny, **changes)
        preamble, turn = tokenizer.decode(encode_prompt(tokenizer, "Hi", think=think).ids[1:]).split("<｜User｜>")
        assert preamble.startswith(f"Reasoning Effort: {word} maximum") if word else not preamble
        assert turn == "Hi<｜Assistant｜>" + ("<think>" if think else "</think>")


def test_a_developer_message_is_a_system_message(tokenizer):
    developer = [HISTORY[0] | {"role": "developer"}, HISTORY[1]]
    assert encode_prompt(tokenizer, developer).ids == encode_prompt(tokenizer, HISTORY[:2]).ids


@pytest.mark.parametrize("ids", [[5, 0, 511], (5, 0, 511), np.array([5, 0, 511]), [np.int32(5), 0, 511]])
def test_ids_are_used_as_they_are(tokenizer, ids):
    prompt = encode_prompt(tokenizer, ids)
    assert json.dumps(prompt.ids) == "[5, 0, 511]"
    assert prompt.messages is None


@pytest.mark.parametrize(
    ("prompt", "options", "complaint"),
    [
        ([], {}, "empty"),
        (None, {}, "A prompt is"),
        (b"Hi", {}, "A prompt is"),
        ([1, 512], {}, "item 1 is 512"),
        ([-1], {}, "0 to 511"),
        ([1.0], {}, "whole numbers"),
        ([True], {}, "whole numbers"),
        ([1], {"tools": TOOLS}, "Pass messages"),
        ("Hi", {"think": 0}, "1 to 100"),
        ("Hi", {"think": 101}, "1 to 100"),
        ("Hi", {"think": "hard"}, "1 to 100"),
        ("Hi", {"stop": [""]}, "stop must be"),
        ("Hi", {"stop": 3}, "stop must be"),
        ("Hi", {"tools": [len]}, "not JSON serializable"),
        ("a\udc80", {}, "Unicode"),
        ([{"role": "wizard", "content": "Hi"}], {}, "wizard"),
        (
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}],
            {},
            "The image cannot be used",
        ),
    ],
)
def test_bad_input_is_explained(tokenizer, prompt, options, complaint):
    with pytest.raises(InputError, match=complaint):
        encode_prompt(tokenizer, prompt, **options)

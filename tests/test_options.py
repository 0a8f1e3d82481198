"""Every option is checked against its one declaration, however it arrives."""

import numpy as np
import pytest

import ds4mlx
from ds4mlx.options import GenerationOptions, LoadOptions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": True}, "max_tokens must be a whole number from 1 up, not True"),
        ({"max_tokens": 0}, "max_tokens must be a whole number from 1 up, not 0"),
        ({"parallel_tool_calls": "false"}, "parallel_tool_calls must be true or false, not 'false'"),
        ({"temperature": -1}, "temperature must be a number from 0 up"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temperature": float("inf")}, "temperature must be"),
        ({"temperature": 10**400}, "temperature must be"),
        ({"temperature": True}, "temperature must be"),
        ({"top_p": 2}, "top_p must be a number from 0 to 1, not 2"),
        ({"top_k": 1.5}, "top_k must be a whole number"),
        ({"seed": "x"}, "seed must be a whole number, not 'x'"),
        ({"repetition_penalty": 0}, "above 0"),
        ({"stop": ["a", ""]}, "none of them empty"),
        ({"stop": [1]}, "stop must be"),
        ({"stop": 5}, "stop must be"),
        ({"logit_bias": {"a": 1}}, "token ids to numbers"),
        ({"logprobs": 21}, "from 0 to 20"),
        ({"draft": "yes"}, "auto, true or false"),
        ({"draft": 1}, "auto, true or false"),
        ({"temprature": 1}, "no option called 'temprature'. Did you mean temperature?"),
    ],
)
def test_a_wrong_option_is_refused_by_name(options, message):
    with pytest.raises(ds4mlx.InputError) as refusal:
        GenerationOptions.of(options)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "options",
    [*({"max_sequences": count} for count in (0, 9, 2.0, True, "4")), {"dtype": "float16"}, {"contxt": 1}],
    ids=str,
)
def test_load_refuses_a_wrong_option_before_it_looks_for_the_model(options):
    with pytest.raises(ds4mlx.InputError, match=next(iter(options))):
        ds4mlx.load("/no/such/folder", **options)


def test_numpys_numbers_become_pythons():
    given = {"max_tokens": np.int64(5), "temperature": np.float32(0.5), "think": np.False_, "top_p": 0}
    options = GenerationOptions.of(given | {"logit_bias": {np.int32(7): np.float32(-np.inf)}}).given()
    assert options == {"max_tokens": 5, "temperature": 0.5, "top_p": 0.0, "logit_bias": {7: -1e4}, "think": False}
    assert [type(value) for value in options.values()] == [int, float, float, dict, bool]


def test_only_what_means_something_else_than_its_default_is_passed_on():
    assert GenerationOptions(think=1, temperature=1, images=[], files=iter([])).given() == {"think": 1}


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("max_tokens", "4,096", 4096),
        ("max_tokens", "0.5m", 1 << 19),
        ("temperature", "0.7", 0.7),
        ("think", "low", 50),
        ("think", "Off", False),
        ("think", "1", 1),
        ("draft", "auto", "auto"),
        ("draft", "on", True),
        ("stop", 'END "two words"', ("END", "two words")),
    ],
)
def test_typed_text_is_read_by_the_options_type(name, text, value):
    parsed = GenerationOptions.declared()[name].parse(text)
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(("name", "text"), [("max_tokens", "1,5"), ("top_p", "2"), ("ignore_eos", "maybe")])
def test_typed_text_is_refused_in_the_same_words(name, text):
    with pytest.raises(ds4mlx.InputError, match=f"{name} must be .*, not '{text}'"):
        GenerationOptions.declared()[name].parse(text)


@pytest.mark.parametrize("kind", [GenerationOptions, LoadOptions])
def test_every_default_passes_its_own_check(kind):
    assert all(option.check(option.default) == option.default for option in kind.declared().values())

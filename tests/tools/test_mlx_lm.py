"""Converted models under the real mlx-lm."""

import copy
import logging

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache, save_prompt_cache, trim_prompt_cache
from mlx_lm.perplexity import eval_ppl

import ds4mlx
from ds4mlx.hub import DEMO
from ds4mlx.tools.evaluate import evaluate
from tests.support.scripted import encode_prompt

CONVERSATIONS = [
    [("user", "Hello")],
    [
        ("system", "Be brief."),
        ("user", "A"),
        ("user", "B"),
        ("assistant", "C"),
        ("system", "Now long."),
        ("user", "中"),
    ],
    [("developer", "Be brief."), ("system", "Very."), ("user", " {{ x }}\n")],
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return ds4mlx.convert(DEMO, tmp_path_factory.mktemp("converted"), "q8").out


@pytest.fixture(scope="module")
def loaded(folder):
    model, tokenizer = mlx_lm.load(str(folder), trust_remote_code=True, model_config={"ds4mlx_dtype": "float32"})
    with model.engine:
        yield model, tokenizer


def chat(tokenizer, text):
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)


@pytest.mark.slow
def test_its_generation_is_ours(loaded):
    model, tokenizer = loaded
    reply = ds4mlx.generate(model.engine, "What is ds4mlx?", temperature=0)
    text = mlx_lm.generate(model, tokenizer, chat(tokenizer, "What is ds4mlx?"))
    assert text == f"{reply.reasoning}</think>{reply.text}" and "DeepSeek" in reply.text
    assert not model.parameters()  # mlx-lm holds no copy of the weights


@pytest.mark.parametrize("v4", [False, True])
def test_the_chat_template_gives_our_prompt(loaded, v4, v4_tiny, tmp_path):
    model, tokenizer = mlx_lm.load(ds4mlx.convert(v4_tiny, tmp_path).out, trust_remote_code=True) if v4 else loaded
    for turns in CONVERSATIONS:
        messages = [{"role": role, "content": content} for role, content in turns]
        for think in True, False:
            theirs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=think)
            assert theirs == encode_prompt(model.engine.tokenizer, messages, think=think).ids
    with pytest.raises(Exception, match="ds4mlx serve"):
        tokenizer.apply_chat_template(messages, tools=[{"type": "function", "function": {"name": "f"}}])


@pytest.mark.slow
def test_a_batch_of_unequal_prompts_gives_each_its_own_reply(loaded):
    model, tokenizer = loaded
    prompts = [chat(tokenizer, text) for text in ("Hi", "Describe ds4mlx in one sentence.", "Who are you?")]
    limits = [4, 9, 6]
    batch = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=limits, prefill_step_size=9)
    for prompt, limit, text in zip(prompts, limits, batch.texts, strict=True):
        assert text == tokenizer.decode(
            [token for token, _ in generate_step(mx.array(prompt), model, max_tokens=limit)]
        )


def test_its_perplexity_is_ours(loaded, folder):
    model, tokenizer = loaded
    text = "ds4mlx runs DeepSeek-V4.1-Flash on an Apple Silicon Mac."
    ids = [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]
    assert eval_ppl(model, mx.array([ids, ids]))[0] == pytest.approx(
        evaluate(folder, text, dtype="float32").perplexity, rel=1e-4
    )


def test_a_cache_can_be_copied_and_trimmed(loaded):
    model, tokenizer = loaded
    cache, ending = make_prompt_cache(model), mx.array([[7, 8, 9]])
    assert cache[0].empty()
    model(mx.array([prompt := chat(tokenizer, "Hello")]), cache=cache)
    expected = model(ending, cache=copy.deepcopy(cache))
    model(mx.array([[20, 21]]), cache=cache)
    assert trim_prompt_cache(cache, 2) == 2 and cache[0].size() == len(prompt) and cache[0].nbytes > 0
    assert mx.array_equal(model(ending, cache=cache), expected)


def test_saving_a_cache_is_refused_with_a_remedy(loaded, tmp_path):
    with pytest.raises(ValueError, match="ds4mlx serve"):
        save_prompt_cache(str(tmp_path / "cache.safetensors"), make_prompt_cache(loaded[0]))
    assert not list(tmp_path.iterdir())


def test_loading_warns_of_nothing(folder, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    mlx_lm.load(str(folder), trust_remote_code=True)[0].engine.close()
    assert not caplog.messages

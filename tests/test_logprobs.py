"""Log probabilities of prompts and replies."""

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.outputs import PromptLogprobs
from tests.checkpoint.small import small_config
from tests.goldens import V41, V41_IDS
from tests.support.make_checkpoint import make_checkpoint
from tests.support.synthetic.tokenizer import build_tokenizer

GOLDEN = np.array(V41["logits"] - mx.logsumexp(V41["logits"], axis=1, keepdims=True))
EXPECTED = np.array([0, *GOLDEN[np.arange(199), V41_IDS[1:]]])
CLOSE = {"atol": 2e-4, "rtol": 0}


@pytest.fixture(scope="module")
def engine(v41_tiny):
    with ds4mlx.load(v41_tiny, dtype="float32", kernels="ops") as engine:
        yield engine


def echo(engine, ids):
    *events, done = ds4mlx.stream_generate(engine, ids, temperature=0, prompt_logprobs=3, max_tokens=1)
    (scored,) = (event for event in events if isinstance(event, PromptLogprobs))
    assert done.reply.token_ids == [GOLDEN[len(ids) - 1].argmax()]
    return scored.entries


@pytest.mark.slow
def test_a_session_scores_what_it_appends(engine):
    session = engine.session()
    scores = [session.logprobs(V41_IDS[a:b]) for a, b in [(0, 1), (1, 140), (140, 141), (141, 146)]]
    np.testing.assert_allclose(mx.concatenate(scores), EXPECTED[:146], **CLOSE)
    session.prefill(V41_IDS[146:170])
    np.testing.assert_allclose(session.logprobs(V41_IDS[170:190]), EXPECTED[170:190], **CLOSE)
    np.testing.assert_allclose(session.logits(V41_IDS[190:192]), V41["logits"][190:192], **CLOSE)
    assert session.tokens == V41_IDS[:192]


def test_a_prompt_has_the_same_scores_whatever_is_cached(engine):
    for length in 12, 12, 20, 12, 1:
        entries = echo(engine, V41_IDS[:length])
        assert [entry.id for entry in entries] == V41_IDS[1:length]
        np.testing.assert_allclose([entry.logprob for entry in entries], EXPECTED[1:length], **CLOSE)
        assert [[other.id for other in entry.top] for entry in entries] == (-GOLDEN[: length - 1]).argsort()[
            :, :3
        ].tolist()


def test_a_reply_is_scored_before_any_bias_or_filter(engine):
    forced = V41_IDS[10]
    options = {"logit_bias": {forced: 100}, "top_k": 1, "temperature": 0.3, "repetition_penalty": 2, "max_tokens": 1}
    (entry,) = ds4mlx.generate(engine, V41_IDS[:10], logprobs=20, **options).logprobs
    assert entry.id == forced
    np.testing.assert_allclose(entry.logprob, EXPECTED[10], **CLOSE)
    np.testing.assert_allclose([other.logprob for other in entry.top], np.sort(GOLDEN[9])[:-21:-1], **CLOSE)
    assert ds4mlx.generate(engine, V41_IDS[:10], **options).logprobs is None


def test_parts_of_characters_keep_their_own_bytes(engine):
    halves = dict.fromkeys(engine.tokenizer.character_endings, 100)
    reply = ds4mlx.generate(engine, [5], logit_bias=halves, logprobs=20, max_tokens=4, seed=0)
    assert all(0x80 <= byte < 0xC0 for entry in reply.logprobs for byte in entry.bytes)
    assert b"".join(entry.bytes for entry in reply.logprobs).decode(errors="replace") == reply.text
    assert all(len({other.bytes for other in entry.top}) == 20 for entry in reply.logprobs)


@pytest.mark.slow
def test_scoring_holds_the_logits_of_only_a_few_tokens(tmp_path):
    vocab = 129_280
    tokenizer = build_tokenizer(512)
    tokenizer["model"]["vocab"] |= {f"word{token}": token for token in range(512, vocab)}
    make_checkpoint(small_config(vocab_size=vocab), tmp_path, tokenizer=tokenizer)
    ids = list(range(1000, 2024))
    peaks = []
    with ds4mlx.load(tmp_path) as engine:
        for method in ds4mlx.Session.prefill, ds4mlx.Session.logprobs:
            mx.reset_peak_memory()
            method(engine.session(shared=False), ids)
            peaks.append(mx.get_peak_memory())
    assert peaks[1] - peaks[0] < 4 * vocab * len(ids) / 2

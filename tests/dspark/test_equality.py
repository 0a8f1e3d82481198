"""Drafted = plain: the ids, and all of the state, for both generations."""

from itertools import cycle

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.dspark.drafter import Draft
from ds4mlx.engine.runner import ModelRunner
from tests.variants import build, v4, v41

slow = pytest.mark.slow
PROMPT = np.random.default_rng(0).integers(3, 280, 116).tolist()  # so that replies cross a ratio-128 boundary
SAMPLERS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 1.3, "seed": 1},
    "filtered": {"seed": 2, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
    "penalized": {"seed": 3, "repetition_penalty": 1.5, "presence_penalty": 0.7, "frequency_penalty": 2},
}


@pytest.fixture(scope="module", params=["v41", "v4"])
def folder(request, tmp_path_factory):
    return build({"v41": v41, "v4": v4}[request.param](), tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module", params=["bfloat16", pytest.param("float32", marks=slow)])
def prompted(request, folder):
    with ds4mlx.load(folder, dtype=request.param) as engine:
        engine.tokenizer.eos_id, engine.tokenizer.spellings[-1] = -1, "<never>"
        (session := engine.session(shared=False)).prefill(PROMPT)
        yield session


def foretell(monkeypatch, truth, kept):
    """Make the drafter right for just so many tokens of each block."""

    def draft(runner, cache, noise=None):
        block, right = [*truth[cache.length + 1 :], *[0] * 5][:5], next(kept)
        return Draft(mx.array([t if i < right else (t + 1) % 280 for i, t in enumerate(block)]), None, mx.zeros(5))

    monkeypatch.setattr(ModelRunner, "draft", draft)


def state(session):
    """All that a later step may read. A ring's spare rows may hold rejected drafts."""
    cache = session._sequence.cache
    reach = [range(max(0, cache.length - len(ring.data) + 16), cache.length) for ring in cache.rings]
    rings = [np.array(ring.data)[np.array(r) % len(ring.data)] for ring, r in zip(cache.rings, reach, strict=True)]
    return [cache.length, *rings, *(np.array(table.data)[: cache.length // table.ratio] for table in cache.tables)]


@pytest.mark.slow
def test_every_kept_count_leaves_the_state_of_plain_decoding(prompted, monkeypatch):
    plain = prompted.fork()
    expected = plain.generate(PROMPT, seed=0, max_tokens=26, draft=False)
    for pattern in [0], [1], [2], [3], [4], [5], [5, 0, 3, 1, 4, 2]:
        foretell(monkeypatch, plain.tokens, cycle(pattern))
        reply = (drafted := prompted.fork()).generate(PROMPT, seed=0, max_tokens=26, draft=True)
        assert reply.token_ids == expected.token_ids
        assert reply.stats.steps == (-(-26 // (pattern[0] + 1)) if len(pattern) == 1 else 7)
        assert all(np.array_equal(a, b) for a, b in zip(state(drafted), state(plain), strict=True))


@pytest.mark.parametrize("params", SAMPLERS.values(), ids=SAMPLERS)
def test_any_sampler_gives_the_same_ids(prompted, monkeypatch, params):
    plain = prompted.fork()
    expected = plain.generate(PROMPT, max_tokens=14, draft=False, **params).token_ids
    assert prompted.fork().generate(PROMPT, max_tokens=5, draft=True, **params).token_ids == expected[:5]
    foretell(monkeypatch, plain.tokens, cycle([5, 2]))
    for draft in True, "auto":
        assert prompted.fork().generate(PROMPT, max_tokens=14, draft=draft, **params).token_ids == expected


@slow
def test_long_appends_between_drafted_turns(small):
    """Each append is several chunks, and passes over all of the drafter's window."""

    def conversation(draft):
        session = engine.session(shared=False)
        drafted = []
        for turn in range(4):
            appended = np.random.default_rng(turn).integers(20, 250, 700 + turn).tolist()
            stats = session.generate([*session.tokens, *appended], max_tokens=9, seed=turn, draft=draft).stats
            assert stats.prompt_tokens - stats.cached_tokens <= 1 + 9 + len(appended)  # the last reply is run again
            drafted.append(stats.drafted)
        return session.tokens, drafted

    with ds4mlx.load(small, prefill_chunk=256, context=4096) as engine:
        engine.tokenizer.eos_id = -1
        tokens, drafted = conversation(True)
        assert all(drafted)
        assert tokens == conversation(False)[0] == conversation("auto")[0]


def test_the_drafter_draws_the_same_noise_as_the_model(prompted):
    """At this temperature the noise alone decides, so even a random drafter is right if it shares it."""
    stats = prompted.fork().generate(PROMPT, temperature=1e5, seed=0, max_tokens=12, draft=True).stats
    assert stats.accepted == stats.drafted == 10


def test_the_end_token_or_the_limit_inside_a_block(prompted, monkeypatch):
    plain = prompted.fork()
    whole = plain.generate(PROMPT, seed=0, max_tokens=12, draft=False).token_ids
    foretell(monkeypatch, plain.tokens, cycle([5]))
    for count in 1, 3, 6, 8:
        reply = (session := prompted.fork()).generate(PROMPT, seed=0, max_tokens=count, draft=True)
        assert (reply.token_ids, reply.finish_reason, session.tokens) == (
            whole[:count],
            "length",
            PROMPT + whole[:count],
        )
    monkeypatch.setattr(prompted._inputs.tokenizer, "eos_id", whole[8])
    reply = (session := prompted.fork()).generate(PROMPT, seed=0, draft=True)
    assert reply.token_ids == whole[: whole.index(whole[8]) + 1] == session.tokens[len(PROMPT) :]


@slow
def test_a_stop_string_inside_a_block():
    with ds4mlx.load() as engine:
        options = {"temperature": 0, "think": False}
        text = ds4mlx.generate(engine, "What is ds4mlx?", **options).text
        for stop in text.split()[5:9]:
            sessions = [engine.session(), engine.session()]
            replies = [
                s.generate("What is ds4mlx?", stop=stop, draft=bool(i), **options) for i, s in enumerate(sessions)
            ]
            assert replies[0] == replies[1] and replies[1].text == text[: text.index(stop)]
            assert sessions[0].tokens == sessions[1].tokens

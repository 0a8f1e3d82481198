"""What DeepSeek's reference computes on v41-tiny. Only these ids are far enough from every rounding boundary."""

import json

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.quant.rows import attention_formats, unpack
from tests.goldens import DATA, V41, V41_IDS, feed, worst


@pytest.fixture(scope="module")
def engine(v41_tiny):
    with ds4mlx.load(v41_tiny, dtype="float32", kernels="ops") as engine:
        yield engine


@pytest.mark.parametrize(
    "sizes",
    [[200], *(pytest.param(sizes, marks=pytest.mark.slow) for sizes in ([37, 1, 7, 2, 9, 8, 45, 3, 88], [1] * 200))],
    ids=["one shot", "chunks that split pairs", "token by token"],
)
def test_logits(engine, sizes):
    assert worst(feed(engine.session(), V41_IDS, sizes), V41["logits"]) <= 1e-4


@pytest.mark.parametrize("chunk", [pytest.param(512, marks=pytest.mark.slow), 23])
def test_prefill_that_skips_the_decoder_leaves_the_same_state(engine, monkeypatch, chunk):
    monkeypatch.setattr(engine._executor.runner, "chunk", chunk)
    session = engine.session()
    assert worst(session.prefill(V41_IDS[:131]), V41["logits"][130]) <= 1e-4
    assert worst(session.prefill(V41_IDS[131:180]), V41["logits"][179]) <= 1e-4
    assert worst(feed(session, V41_IDS[180:], [1, 6, 13]), V41["logits"][180:]) <= 1e-4


def test_cache_contents(engine):
    session = engine.session()
    session.prefill(V41_IDS)
    layers, window = session._sequence.cache.layers, engine.checkpoint.config.sliding_window
    for layer in (2, 4, 6):
        for table, name in (layers[layer].rows, "compressed_kv"), (layers[layer].keys, "index_k"):
            expected = V41[f"{name}.{layer}"]
            assert worst(unpack(table.data[: len(expected)], table.format), expected) <= 1e-4
    format = attention_formats(engine.checkpoint.config).window
    for cache, expected in zip(layers, [*V41["window_kv"], *V41["dspark.context_kv"]], strict=True):
        places = mx.arange(200 - window, 200) % len(cache.window.data)
        assert worst(unpack(cache.window.data[places], format), expected[-window:]) <= 3e-4


def check_drafts(engine, count):
    session = engine.session()
    for i, position in enumerate(V41["dspark.positions"].tolist()[:count]):
        session.prefill(V41_IDS[len(session.tokens) : position + 1])
        cache = session._sequence.cache
        cache.tokens.append([*V41_IDS, V41["greedy.tokens"][0].item()][position + 1])
        draft = engine._executor.runner.draft(cache)
        cache.tokens.pop()
        assert draft.tokens.tolist() == V41["dspark.tokens"][i].tolist()
        assert worst(draft.logits, V41["dspark.logits"][i]) <= 1e-4
        assert worst(draft.confidence, V41["dspark.confidence"][i]) <= 1e-4


@pytest.mark.parametrize("count", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_drafts(engine, count):
    check_drafts(engine, count)


@pytest.mark.parametrize("draft", [pytest.param(False, marks=pytest.mark.slow), True])
def test_greedy_continuation(engine, draft):
    reply = ds4mlx.generate(engine, V41_IDS, temperature=0, max_tokens=24, draft=draft)
    assert reply.token_ids == V41["greedy.tokens"].tolist()
    assert (reply.stats.accepted > 0) == draft


def test_chat(engine):
    chat = json.loads((DATA / "v41-tiny-golden" / "chat.json").read_text())
    session = engine.session()
    reply = session.generate(chat["request"]["messages"], think=False, temperature=0, max_tokens=8)
    assert reply.token_ids == chat["greedy_tokens"]
    assert session.tokens == chat["prompt_ids"] + chat["greedy_tokens"]


def test_engram_rows(engine):
    golden = mx.load(str(DATA / "v41-tiny-golden" / "engram.safetensors"))
    for place, engram in enumerate(engine._executor.runner.model.engrams.values()):
        rows = np.concatenate([engram.hash(V41_IDS[:a], V41_IDS[a:b]) for a, b in [(0, 1), (1, 3), (3, 200)]])
        assert np.array_equal(rows, golden["hash_ids"][:, place])


def check_bfloat16(logits):
    for golden in V41["logits"], mx.load(str(DATA / "v41-tiny-golden" / "bf16.safetensors"))["logits"]:
        assert mx.sqrt(mx.mean((logits - golden) ** 2)) <= 0.5
        assert mx.mean(logits.argmax(1) == golden.argmax(1)) >= 0.75


def test_bfloat16(v41_tiny):
    with ds4mlx.load(v41_tiny, kernels="ops") as engine:
        check_bfloat16(engine.session().logits(V41_IDS))


@pytest.mark.slow
def test_bfloat16_with_the_goldens_choices_imposed(v41_tiny, monkeypatch):
    with ds4mlx.load(v41_tiny, kernels="ops") as engine:
        ops, experts = engine._executor.runner.model.ops, iter(V41["experts"].astype(mx.int32))
        choices = ["index_topk.2", "index_topk.4", "index_topk.6", "candidate_blocks", "index_topk.8", "index_topk.10"]
        route, picks = ops.route, (V41[name].astype(mx.int32) for name in choices)
        monkeypatch.setattr(ops, "route", lambda logits, _, *rest: route(logits, next(experts), *rest))
        monkeypatch.setattr(ops, "top_k", lambda *_: next(picks))
        assert mx.sqrt(mx.mean((engine.session().logits(V41_IDS) - V41["logits"]) ** 2)) <= 0.065

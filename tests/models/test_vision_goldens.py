"""What DeepSeek's reference computes on v41-vision-tiny, for a prompt with two images."""

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.engine.forward import Forward
from ds4mlx.layers import vision
from tests.goldens import worst
from tests.images.pictures import CHAT, GREEDY, SPEC, STAGES, VISION
from tests.support.mslsim.runtime import Order
from tests.support.scripted import encode_prompt

IDS = VISION["input_ids"].tolist()  # position 52 has the image token's id, and is text
PROMPT = 45
IS_IMAGE = np.array(VISION["token_types"]) >= 0


@pytest.fixture(scope="module")
def engine(v41_vision):
    with ds4mlx.load(v41_vision, dtype="float32", kernels="ops") as engine:
        yield engine


def finished(work):
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value


def golden_sequence(engine):
    """A sequence with all of the goldens' tokens and images, and nothing run."""
    prompt = encode_prompt(engine.tokenizer, CHAT, think=False)
    sequence = engine.session()._sequence
    sequence.tokens.extend(prompt.ids + IDS[PROMPT:])
    sequence.images = prompt.images
    return sequence


def logits_in_pieces(engine, sizes):
    def run():
        sequence = golden_sequence(engine)
        tokens = list(sequence.tokens)
        sequence.tokens.clear()
        parts = []
        for size in sizes:
            start = len(sequence.tokens)
            sequence.tokens.extend(tokens[start : start + size])
            parts.append(finished(engine._executor.forward(sequence, Forward(start, "logits"))))
        mx.eval(joined := mx.concatenate(parts))
        return joined

    return engine._thread.call(run)


def test_the_prompt_has_the_references_layout(engine):
    prompt = encode_prompt(engine.tokenizer, CHAT, think=False)
    assert [token if token >= 0 else SPEC.image_token_id for token in prompt.ids] == IDS[:PROMPT]
    assert [token < 0 for token in prompt.ids] == IS_IMAGE[:PROMPT].tolist() and list(prompt.images) == [6, 21]


@pytest.mark.parametrize("band", [512, 16])
def test_embeddings(engine, monkeypatch, band):
    monkeypatch.setattr(vision, "QUERY_BAND", band)
    model = engine._executor.runner.image_encoder.model
    embeddings = [engine._thread.call(finished, model(np.array(STAGES[f"{name}.pixels"]))) for name in "ab"]
    assert worst(mx.concatenate(embeddings), VISION["embeddings"][np.flatnonzero(IS_IMAGE).tolist()]) <= 5e-5


@pytest.mark.parametrize(
    "sizes",
    [[57], [9, 1, 7, 9, 2, 11, 18], [4, 4, 8, 3, 3, 35], pytest.param([1] * 57, marks=pytest.mark.slow)],
    ids=["one shot", "cut inside and after images", "short pieces that run into an image", "position by position"],
)
def test_logits(engine, sizes):
    assert worst(logits_in_pieces(engine, sizes), VISION["logits"]) <= 1e-4


@pytest.mark.parametrize(("chunk", "layerwise"), [(512, 512), pytest.param(7, 7, marks=pytest.mark.slow), (10, 512)])
def test_a_prefill_that_skips_the_decoder(engine, monkeypatch, chunk, layerwise):
    monkeypatch.setattr(engine._executor.runner, "chunk", chunk)
    monkeypatch.setattr(engine._executor.runner, "_layerwise", layerwise)
    session = engine.session(shared=False)
    session.generate(CHAT, think=False, max_tokens=1)
    session.rewind(PROMPT)
    assert worst(session.logits(IDS[PROMPT:]), VISION["logits"][PROMPT:]) <= 1e-4


def test_drafts(engine):
    def draft(position):
        sequence = golden_sequence(engine)
        finished(engine._executor.forward(sequence, Forward(position + 1)))
        mx.eval(*(block := engine._executor.runner.draft(sequence.cache)))
        return block

    for index, position in enumerate(VISION["dspark.positions"].tolist()):
        block = engine._thread.call(draft, position)
        assert block.tokens.tolist() == VISION["dspark.tokens"][index].tolist()
        assert worst(block.logits, VISION["dspark.logits"][index]) <= 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_chat(v41_vision, dtype):
    with ds4mlx.load(v41_vision, dtype=dtype, kernels="ops") as engine:
        reply = ds4mlx.generate(engine, CHAT, think=False, temperature=0, max_tokens=8)
    assert reply.token_ids == GREEDY and reply.stats.prompt_tokens == PROMPT


@pytest.mark.slow
def test_logits_on_the_kernels(v41_vision, gpu, monkeypatch):
    if gpu:
        monkeypatch.setattr(gpu, "orders", [Order.SHUFFLED])
    with ds4mlx.load(v41_vision, dtype="float32", kernels="metal") as engine:
        assert worst(logits_in_pieces(engine, [9, 1, 7, 9, 2, 11, 18]), VISION["logits"]) <= 1e-4
        session = engine.session()
        session.generate(CHAT, think=False, max_tokens=1)
        session.rewind(PROMPT)
        assert worst(session.logits(IDS[PROMPT:][:1]), VISION["logits"][PROMPT:][:1]) <= 1e-4

"""The goldens, and the promise that drafting and streaming change no token, on the path that a Mac takes."""

import mlx.core as mx
import pytest

import ds4mlx
from tests.goldens import V4_IDS, V41, V41_IDS, feed, worst
from tests.models.test_v4_goldens import check_logits

pytestmark = pytest.mark.slow

QUESTION = "What is ds4mlx?"


def test_v41_goldens(load, v41_tiny):
    sizes = [37, 1, 1, 1]
    engine = load(v41_tiny, dtype="float32", kernels="metal")
    assert worst(feed(engine.session(), V41_IDS, sizes), V41["logits"][: sum(sizes)]) <= 1e-4


def test_v4_goldens(load, v4_tiny):
    check_logits(feed(load(v4_tiny, dtype="float32", kernels="metal").session(), V4_IDS, [126, 1, 1]))


@pytest.mark.parametrize("temperature", [0, 1])
def test_drafted_equals_plain(load, temperature):
    engine = load()
    options = {"temperature": temperature, "seed": 3, "max_tokens": 16}
    plain = engine.session().generate(QUESTION, draft=False, **options)
    drafted = engine.session().generate(QUESTION, draft=True, **options)
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.accepted > 0


def test_streamed_equals_resident(load):
    resident = load()
    streamed = load(expert_slots=6)
    ids = list(range(20, 60))
    assert mx.array_equal(*(feed(engine.session(), ids, [20, 1, 6, 1]) for engine in (resident, streamed)))
    options = {"temperature": 0, "max_tokens": 12, "draft": True}
    expected = ds4mlx.generate(resident, QUESTION, **options)
    reply = ds4mlx.generate(streamed, QUESTION, **options)
    assert reply.token_ids == expected.token_ids
    assert reply.stats.expert_misses > 0

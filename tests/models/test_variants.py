"""Nothing is tied to the sizes or the layer schedule of the releases."""

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from tests.goldens import feed, stop_rounding, worst
from tests.variants import VARIANTS, build

IDS = np.random.default_rng(0).integers(3, 280, 70).tolist()


@pytest.fixture(scope="module", params=VARIANTS)
def folder(request, tmp_path_factory):
    return build(VARIANTS[request.param], tmp_path_factory.mktemp("variant"))


def draft_logits(engine, session):
    cache = session._sequence.cache
    cache.tokens.append(5)
    logits = engine._executor.runner.draft(cache).logits[0]  # the later ones hang on an argmax
    mx.eval(logits)
    cache.tokens.pop()
    return logits


@pytest.mark.slow
def test_every_route_gives_the_same_logits(folder, monkeypatch):
    stop_rounding(monkeypatch)
    with ds4mlx.load(folder, dtype="float32", kernels="ops") as engine:
        whole, stepped, skipped = (engine.session() for _ in range(3))
        expected = whole.logits(IDS)
        assert worst(feed(stepped, IDS, [1, 2, 8, 10, 7, 1, 13, 8, 5, 15]), expected) <= 1e-4
        engine._executor.runner.chunk = 19
        assert worst(skipped.prefill(IDS[:51]), expected[50]) <= 1e-4
        assert worst(skipped.logits(IDS[51:54]), expected[51:54]) <= 1e-4
        assert worst(skipped.prefill(IDS[54:]), expected[-1]) <= 1e-4
        if engine._executor.can_draft:
            assert worst(draft_logits(engine, stepped), draft_logits(engine, whole)) <= 1e-4
            assert worst(draft_logits(engine, skipped), draft_logits(engine, whole)) <= 1e-4


def test_drafting_changes_no_token(folder):
    with ds4mlx.load(folder, kernels="ops") as engine:
        plain, drafted = (ds4mlx.generate(engine, IDS[:20], seed=0, max_tokens=8, draft=on) for on in (False, True))
        assert drafted.token_ids == plain.token_ids
        assert (drafted.stats.drafted > 0) == engine._executor.can_draft

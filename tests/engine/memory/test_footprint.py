"""The cache bytes that a plan predicts, against those that caches really take."""

import pytest

import ds4mlx
from ds4mlx.engine.sequence import SNAPSHOT_BYTES


def test_at_the_releases_cache_widths(deep_narrow):
    with ds4mlx.load(deep_narrow, kernels="ops") as engine:
        sizes = engine.plan.footprint
        for context in 8192, 65_536, 200_000:
            cache = engine._executor.runner.new_cache(context)
            for length in range(4096, context + 4096, 4096):  # as a prefill grows it
                cache.reserve(min(length, context))
            assert cache.nbytes == pytest.approx(sizes.per_token * context + sizes.snapshot, rel=0.04)
            assert cache.nbytes <= sizes.cache(context) <= cache.nbytes + SNAPSHOT_BYTES


@pytest.mark.slow
def test_a_session_that_fills_its_context(small):
    with ds4mlx.load(small, context=1024, prefill_chunk=128) as engine:
        session = engine.session()
        session.generate([20 + position % 200 for position in range(1020)], seed=0)
        assert 0.7 <= session.nbytes / engine.plan.items["cache"] <= 1

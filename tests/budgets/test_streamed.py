"""What a step with streamed experts hands the GPU. The release's layers decide these counts, and its widths do not."""

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.engine.runner import Segment
from ds4mlx.offload.experts import StreamedExperts
from tests.support.costs.graphs import as_on_metal
from tests.support.costs.schedule import schedule
from tests.support.costs.timeline import Timeline
from tests.support.costs.traced import cache_at, made_up_routing, step_graph


@pytest.mark.parametrize(
    ("missing", "launches", "waves", "buffers"),
    [(0, 1020, 630, 45), (8, 1290, 750, 61), (40, 1940, 1190, 123)],
    ids=["all hits", "a miss in eight layers", "a miss in every layer"],
)
def test_a_streamed_step(deep_narrow, missing, launches, waves, buffers):
    engine = ds4mlx.load(deep_narrow, kernels="metal", expert_slots=600, remember_experts=False)
    with engine, as_on_metal(), made_up_routing(engine._executor.expert_caches, missing):
        step = schedule(step_graph(engine._executor.runner, 4097))
    assert step.launches <= launches and step.waves <= waves and len(step.buffers) <= buffers


@pytest.mark.slow
def test_the_gpu_idles_only_in_layers_that_miss_and_in_the_last(deep_narrow, monkeypatch):
    missed = set()
    with ds4mlx.load(deep_narrow, kernels="ops", expert_slots=10_000, remember_experts=False) as engine:
        usage = engine._executor.expert_caches.usage
        fetch = StreamedExperts.fetch

        def noted(experts, choices):
            before = usage.misses
            found = fetch(experts, choices)
            if usage.misses > before:
                missed.add(experts.name)
            return found

        monkeypatch.setattr(StreamedExperts, "fetch", noted)
        runner = engine._executor.runner
        timeline = Timeline()
        counts = []
        for token in 5, 6, 7, 8, 5:
            segments = [Segment(cache_at(runner, 3), [token])]
            missed.clear()
            with timeline.recording():
                before = timeline.stalls
                logits = runner.step(segments)
                assert timeline.stalls - before <= len(missed) + 1
                mx.eval(logits)
            counts.append(len(missed))
    assert counts[0] == 40 and 0 < counts[3] < 40 and counts[4] == 0


def test_a_layer_that_is_queued_twice_copies_no_compressed_cache(small):
    """The first attempt reads the table that the second writes. If it still held it, MLX would copy all of it."""
    with ds4mlx.load(small, kernels="ops", expert_slots=4, remember_experts=False) as engine:
        runner = engine._executor.runner
        cache = cache_at(runner, 301)

        def addresses():
            mx.eval(cache.arrays)
            return [np.asarray(table.data).ctypes.data for table in cache.tables]

        before = addresses()
        mx.eval(runner.step([Segment(cache, [5])]))
        assert engine._executor.expert_caches.usage.misses >= runner.depth and addresses() == before

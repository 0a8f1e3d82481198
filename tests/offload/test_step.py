"""A step that runs ahead of its routers: no slot changes under it, and its misses change no bit."""

import os
import random
import time

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.engine.runner import Segment
from ds4mlx.offload.cache import ExpertCache
from ds4mlx.offload.experts import StreamedExperts
from ds4mlx.offload.slots import Slots
from tests.checkpoint.small import small_config
from tests.support.costs.timeline import Timeline
from tests.variants import build, v4

slow = pytest.mark.slow


@pytest.fixture(scope="module", params=["v41", pytest.param("v4", marks=slow)])
def folder(request, tmp_path_factory):
    config = small_config(n_routed_experts=8) if request.param == "v41" else v4(n_routed_experts=8)
    return build(config, tmp_path_factory.mktemp("ahead"))


def random_steps(runner, seed):
    """Steps of one to three sequences with drafts, some of which are rejected. Returns every logit and cache row."""
    draw = random.Random(seed)
    caches = [runner.new_cache(256) for _ in range(3)]
    results = []
    for _ in range(12):
        members = draw.sample(caches, draw.randint(1, 3))
        segments = [Segment(cache, draw.choices(range(3, 30), k=draw.choice([1, 1, 2]))) for cache in members]
        results.append(runner.step(segments))
        mx.eval(results[-1], [cache.arrays for cache in caches])
        for cache, ids in segments:
            cache.tokens += ids[: draw.randint(1, len(ids))]
            cache.set_length(len(cache.tokens))
    return results + [array for cache in caches for array in cache.arrays]


@pytest.mark.parametrize("slots", [4, pytest.param(7, marks=slow), 12])
def test_no_slot_is_refilled_while_queued_work_can_read_it(folder, slots, monkeypatch):
    """Work may run at any time from when it is built until the host has waited for it, or for later work.

    Victims are chosen at random, as the least recently used would seldom be one that is in use.
    """
    timeline = Timeline()
    readers = []
    in_slots, read, preadv = StreamedExperts.in_slots, Slots.read, os.preadv
    ranked = ExpertCache._ranked
    luck = random.Random(slots)

    def noted(experts, routing, slots):
        stack = experts.cache.slots
        used = set(np.array(slots).ravel().tolist()) - {-1}
        assert all(map(stack.is_whole, used))
        readers.append((in_slots(experts, routing, slots), stack, used))
        return readers[-1][0]

    def checked(stack, slot, *rest):
        submit = stack._loader.submit

        def submit_if_free(transfer):
            assert all(timeline.is_finished(work) for work, other, used in readers if other is stack and slot in used)
            submit(transfer)

        with monkeypatch.context() as patch:
            patch.setattr(stack._loader, "submit", submit_if_free)
            read(stack, slot, *rest)

    def at_random(cache, worth, spared):
        return ranked(cache, np.array([luck.random() for _ in worth]), spared)

    def delayed(*call):
        time.sleep(luck.choice([0, 0, 1e-3]))
        return preadv(*call)

    with ds4mlx.load(folder) as engine:
        expected = random_steps(engine._executor.runner, slots)
    with ds4mlx.load(folder, expert_slots=slots, remember_experts=False) as engine, timeline.recording():
        monkeypatch.setattr(StreamedExperts, "in_slots", noted)
        monkeypatch.setattr(Slots, "read", checked)
        monkeypatch.setattr(ExpertCache, "_ranked", at_random)
        monkeypatch.setattr(os, "preadv", delayed)
        streamed = random_steps(engine._executor.runner, slots)
        hits, misses, _ = engine._executor.expert_caches.counts
    assert misses > slots and (hits or slots < 12)
    assert all(mx.array_equal(ours, theirs) for ours, theirs in zip(streamed, expected, strict=True))

"""The next step's first layer is queued before the host reads a token, and changes nothing."""

import mlx.core as mx
import pytest

import ds4mlx
from ds4mlx.engine import runner as runner_module
from ds4mlx.engine.overlap import FirstLayer, can_overlap
from ds4mlx.engine.runner import Segment
from tests.engine.scheduling.stepping import Stepper


@pytest.fixture
def adopted(monkeypatch):
    """Overlap is on, as on a GPU. The list says of each queued layer whether its step used it."""
    found, adopt = [], FirstLayer.adopt
    monkeypatch.setattr(runner_module, "can_overlap", lambda _: True)

    def noting(*args):
        found.append((streams := adopt(*args)) is not None)
        return streams

    monkeypatch.setattr(FirstLayer, "adopt", noting)
    return found


def test_replies_are_the_same_and_every_later_step_was_queued(request):
    def replies():
        with ds4mlx.load() as engine:
            session = engine.session(shared=False)
            first = session.generate([5, 6, 7], seed=0, max_tokens=5, draft=False)
            return first.token_ids, session.generate(
                [5, 6, 7, 8, 9, 10, 11], seed=0, max_tokens=3, draft=False
            ).token_ids

    plain = replies()
    adopted = request.getfixturevalue("adopted")
    assert replies() == plain and adopted.count(True) == sum(map(len, plain)) - 2 > 0


@pytest.mark.parametrize("change", [None, "token", "drafts", "length", "restored", "company"])
def test_only_the_expected_step_uses_it(adopted, change):
    def second_step(runner, overlap):
        caches = [runner.new_cache(64), runner.new_cache(64)]
        mx.eval(runner.step([Segment(cache, [5 + place]) for place, cache in enumerate(caches)]))
        if overlap:
            runner.queue_next(caches, [mx.array([7]), mx.array([8])])
        for cache in caches:
            cache.tokens.append(5)
            cache.set_length(0 if change == "length" else 1)
        if change == "restored":
            caches[1].restore(caches[1].snapshot())
        segments = [Segment(caches[0], [7]), Segment(caches[1], {"token": [9], "drafts": [8, 9]}.get(change, [8]))]
        logits = runner.step(segments[: 1 if change == "company" else 2])
        return logits.tolist(), [cache.layers[0].window.data.tolist() for cache in caches]

    with ds4mlx.load() as engine:
        assert engine.thread.call(second_step, engine.runner, True) == engine.thread.call(
            second_step, engine.runner, False
        )
    assert adopted == [change is None]


def test_it_is_dropped_when_its_failure_is_raised_in_another_callers_job(adopted):
    """MLX raises a command buffer's error once, in whatever uses the GPU next. The arrays then look sound."""

    def job():
        raise RuntimeError("[METAL] Command buffer execution failed: Impacting Interactivity.")

    with ds4mlx.load() as engine:
        stepper = Stepper(engine)
        expected = stepper.alone([5], 3).tokens
        caller = stepper.add([5], 3)
        engine.runner.queued = None
        while not engine.runner.queued:
            stepper.step()
        spoilt = engine.runner.queued
        spoilt._streams = spoilt._streams._replace(values=engine.thread.call(lambda: spoilt._streams.values * mx.nan))
        with pytest.raises(ds4mlx.ResourceError):
            engine.thread.call(job)
        stepper.run()
        assert (caller.error, caller.tokens) == (None, expected)


@pytest.mark.mac(dry=True)
def test_a_routing_hook_sees_no_step_that_was_dropped(mac):
    with ds4mlx.load(kernels="metal") as engine:
        seen = []
        engine.runner.model.layers[0].ffn.routing_hooks.append(lambda x, *_: seen.append(len(x)))
        assert ds4mlx.generate(engine, [5], max_tokens=1, draft=False).token_ids and seen == [1]


@pytest.mark.mac(dry=True)
def test_it_is_on_for_resident_experts_with_a_router(mac, v4_tiny):
    for source, options, expected in (None, {}, True), (None, {"expert_slots": 10}, False), (v4_tiny, {}, False):
        with ds4mlx.load(source, kernels="metal", **options) as engine:
            assert can_overlap(engine.runner.model) == expected

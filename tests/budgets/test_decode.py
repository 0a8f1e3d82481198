"""What a running step costs: waits for the GPU, cache bytes, copies and memory."""

import io

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.engine.runner import Segment
from tests.support.costs.traced import cache_at
from tests.support.stepping import Stepper


def read(stepper, caller, count):
    goal = len(caller.tokens) + count
    while len(caller.tokens) < goal:
        stepper.step()


@pytest.fixture
def engine(small):
    """Without self-checks, whose evaluations are no part of a step."""
    with ds4mlx.load(small, kernels="metal" if mx.metal.is_available() else "ops") as engine:
        yield engine


@pytest.mark.parametrize(("draft", "waits"), [(False, 1), (True, 2)])
def test_waits_for_the_gpu(engine, monkeypatch, draft, waits):
    """A wait is an eval of, or a look at, an array that is not yet known to be finished."""
    finished, count, stepper = [], [0], Stepper(engine)
    read(stepper, stepper.add([5, 6, 7], None, draft=draft, seed=1), 8)

    def waiting(call):
        def counted(*arrays):
            count[0] += any(all(array is not done for done in finished) for array in arrays)
            finished.extend(arrays)
            return call(*arrays)

        return counted

    monkeypatch.setattr(mx, "eval", waiting(mx.eval))
    for name in "tolist", "item":
        monkeypatch.setattr(mx.array, name, waiting(getattr(mx.array, name)))
    stepper.step(12)
    assert count[0] == waits * 12


@pytest.mark.slow
def test_the_cache_takes_890_bytes_a_token_and_a_step_copies_none_of_it(deep_narrow):
    with ds4mlx.load(deep_narrow, kernels="ops") as engine:
        runner = engine._executor.runner
        short, cache = (runner.new_cache(engine.plan.context) for _ in range(2))
        short.reserve(2048)
        cache.reserve(2048 + 8192)
        assert cache.nbytes - short.nbytes == 890 * 8192

        def addresses():
            mx.eval(cache.arrays)
            return [np.asarray(array).ctypes.data for array in cache.arrays]

        cache = cache_at(runner, 3001)
        before = addresses()
        mx.eval(runner.step([Segment(cache, [5])]), cache.arrays)
        assert addresses() == before


@pytest.mark.slow
@pytest.mark.parametrize("draft", [False, True])
def test_memory_and_the_pending_graph_stay_flat(engine, draft):
    stepper = Stepper(engine)
    caller = stepper.add([5, 6, 7], None, draft=draft, seed=1)

    def after(count):
        read(stepper, caller, count)
        engine._thread.call(mx.synchronize)
        mx.export_to_dot(dot := io.StringIO(), *caller.session._sequence.cache.arrays)
        return mx.get_active_memory(), dot.getvalue().count("label")

    (early, _), (late, pending) = after(20), after(180)
    assert late - early < 10_000 and not pending

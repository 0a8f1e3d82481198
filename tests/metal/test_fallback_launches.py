"""What a step costs at the released sizes when a kernel has been dropped, counted as `mx.compile` leaves it."""

from functools import cache, partial

import pytest

from ds4mlx.checkpoint.releases import V4_FLASH, V41_FLASH
from ds4mlx.engine.runner import Segment
from ds4mlx.metal.dispatch import STEP_LAUNCHES, Ops
from tests.support.costs.graphs import as_on_metal, launches
from tests.support.costs.traced import cache_at, hollow_runner

slow = pytest.mark.slow
LIMIT = 9000
CONFIGS = {"v41": V41_FLASH, "v4": V4_FLASH}
OPS = {op.name: op for op in Ops("ops").all if not op.prefill_rows}


@cache
def counted(config, dropped, rows):
    """In a context long enough for every kernel to run. No rows means a draft."""
    with as_on_metal():
        runner = hollow_runner(CONFIGS[config])
        if dropped:
            runner.model.ops.dropped[dropped] = "planted"
        state = cache_at(runner, 32_768 - rows)
        state.tokens.append(5)
        run = partial(runner.step, [Segment(state, [5] * rows)]) if rows else partial(runner.draft, state)
        return launches(lambda: (run(), state.arrays)).total()


@pytest.mark.parametrize("name", [name if name == "hc_input" else pytest.param(name, marks=slow) for name in OPS])
def test_a_step_without_one_kernel_costs_what_the_notice_says(name):
    rows = 0 if name == "markov_chain" else 1
    added = counted("v41", name, rows) - counted("v41", None, rows)
    assert counted("v41", name, rows) < LIMIT
    assert OPS[name].fallback_launches == pytest.approx(added, rel=0.25, abs=20)
    assert pytest.approx(counted("v41", None, 1), rel=0.15) == STEP_LAUNCHES


@slow
@pytest.mark.parametrize("name", ["linear", "linear_pair", "hc_input", "pack_rows", "index_scores", "attend"])
def test_the_longest_step_without_one_of_the_costliest_kernels(name):
    """V4 has more layers and more compressors, so it takes the more launches."""
    assert counted("v4", name, 8) < LIMIT

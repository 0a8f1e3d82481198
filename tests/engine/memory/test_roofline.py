"""The projections, against figures that were counted or modelled in other ways."""

from dataclasses import replace

import pytest

from ds4mlx import hub
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.engine.memory.chips import CHIPS
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.memory.plan import make_plan
from ds4mlx.engine.memory.roofline import Ceiling, first_token_seconds

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def plan_for(hollow):
    release = Footprint.of(hub.catalog(hub.ModelRef(hollow)))
    return lambda mac: make_plan(release, Budget.of_mac(mac))


def test_a_step_waits_only_in_the_layers_that_miss(plan_for):
    plan = plan_for("M5 Max 128GB")
    assert [round(Ceiling.of(plan, hit_rate=hits).waits) for hits in (0, 0.9, 1)] == [40, 19, 0]
    assert Ceiling.of(plan_for("512GB")).waits == 0


def test_the_ceiling_is_just_above_what_a_native_engine_measures_on_an_m5_max(plan_for):
    assert 14.4 < Ceiling.of(plan_for("M5 Max 128GB"), hit_rate=0.855).tokens_per_second < 17


def test_a_resident_prompt_takes_the_operations_that_a_traced_prefill_counts(plan_for):
    seconds = first_token_seconds(plan_for("M3 Ultra 512GB"), 65_536)
    assert seconds * CHIPS["Apple M3 Ultra"].flops / 65_536 == pytest.approx(18.1e9, rel=0.05)


def test_a_streamed_prompt_waits_for_the_experts_that_are_not_in_memory(plan_for):
    plan = plan_for("M4 Max 128GB")
    slow_disk = 1e8
    absent_bytes = plan.footprint.backbone.experts * (1 - plan.prefill_slots / plan.experts[0])
    assert first_token_seconds(plan, 32_768, slow_disk) == pytest.approx(absent_bytes / slow_disk)
    assert first_token_seconds(plan, 64, slow_disk) < absent_bytes / slow_disk / 4
    assert first_token_seconds(plan, 64) > 3 * first_token_seconds(replace(plan_for("512GB"), budget=plan.budget), 64)

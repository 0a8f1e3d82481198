"""The memory plan, at the released sizes and against what a load really takes."""

import gc
import json
import logging
import re
from dataclasses import replace

import mlx.core as mx
import pytest

import ds4mlx
from ds4mlx import hub as hub_module
from ds4mlx.checkpoint.releases import V4_FLASH
from ds4mlx.cli import main
from ds4mlx.cli.options import tokens
from ds4mlx.engine.memory.budget import Budget, parse_size
from ds4mlx.engine.memory.footprint import Footprint, _state
from ds4mlx.engine.memory.plan import advice, make_plan
from ds4mlx.engine.memory.roofline import Ceiling
from ds4mlx.tools.convert.fit import _ladder, best_fit
from tests.hub.mock import MODEL


@pytest.fixture(scope="module")
def catalog(hollow):
    return hub_module.catalog(hub_module.ModelRef(hollow))


@pytest.fixture(scope="module")
def release(catalog):
    return Footprint.of(catalog)


def test_the_released_sizes(release):
    assert (release.backbone.count, release.backbone.experts) == (15_360, 15_360 * 18_800_640)
    assert round(release.drafter.total / 1e9, 1) == 8.3 and release.per_token == 890
    assert round(Ceiling.of(make_plan(release, Budget.of_mac("512GB"))).tokens_per_second) == 53
    assert round(_state(V4_FLASH)[0]) == 3514


def test_each_mac_gets_a_plan_that_uses_its_memory(release):
    plans = [make_plan(release, Budget.of_mac(f"{size}GB")) for size in (64, 96, 128, 256, 512)]
    assert [plan.drafter for plan in plans] == ["dropped", "dropped", "streamed", "streamed", "resident"]
    assert all(0.99 * plan.budget.bytes < plan.total <= plan.budget.bytes and plan.slots > 768 for plan in plans[:-1])
    assert all(0.88 <= plan.total / plan.budget.working_set <= 0.95 for plan in plans[:-1])
    assert plans[-1].mode == "resident" and all(plan.context == 1 << 20 for plan in plans)


@pytest.mark.parametrize(("mac", "slots", "hit_rate"), [("64GB", 2150, 0.737), ("128GB", 5050, 0.89)])
def test_decoding_borrows_the_memory_of_long_prompts_and_contexts(release, mac, slots, hit_rate):
    plan = make_plan(release, Budget.of_mac(mac))
    assert plan.slots >= slots and plan.hit_rate == pytest.approx(hit_rate, abs=0.01)
    assert plan.spare.nbytes < plan.items["scratch"] + plan.items["cache"]
    assert not make_plan(release, plan.budget, expert_slots=plan.prefill_slots - 100).borrowed_slots


def test_the_drafter_makes_way_for_a_resident_model(release):
    plan = make_plan(release, Budget.supposed("308GB"))
    assert (plan.mode, plan.drafter) == ("resident", "dropped")


def test_the_default_context_gives_way_only_for_a_layers_experts(release):
    mac = Budget.of_mac("64GB")
    assert make_plan(release, mac, expert_slots=make_plan(release, mac).slots) == make_plan(release, mac)
    tight = make_plan(release, Budget.of_mac("28GB"))
    assert tight.prefill_slots >= 384 and 8192 <= tight.context < 1 << 20


def test_the_buffer_cap_bounds_the_expert_cache(release):
    budget = replace(Budget.of_mac("128GB"), buffer=10**10)
    assert 0.99e10 < make_plan(release, budget).prefill_slots * release.backbone.largest <= 1e10
    with pytest.raises(ds4mlx.ResourceError, match=r"largest buffer.* expert slots"):
        make_plan(release, budget, expert_slots=3000)


def test_a_refusal_says_what_would_fit_and_is_right(release):
    small = Budget.of_mac("21GB")
    with pytest.raises(ds4mlx.ResourceError, match=r"dense 8\.7 GB.*budget is 16\.1 GB") as refusal:
        make_plan(release, small, 1 << 20, prefill_chunk=4096)
    pattern = r"a memory of (.*), or with a prefill chunk of (.*), or with a context of (.*)\.$"
    memory, chunk, context = re.search(pattern, str(refusal.value)).groups()
    assert make_plan(release, replace(small, bytes=parse_size(memory)), 1 << 20, prefill_chunk=4096).fits
    assert make_plan(release, small, 1 << 20, prefill_chunk=tokens(chunk)).fits
    assert make_plan(release, small, tokens(context), prefill_chunk=4096).fits


def test_a_conversion_that_barely_fits_stays_resident_and_is_told_the_cost(catalog):
    recipe = next(recipe for recipe in _ladder(catalog.config, 8) if recipe.expert_bits.count(2) == 14)
    sizes = Footprint.of(catalog, form=recipe.form)
    plan = make_plan(sizes, Budget.of_mac("256GB"))
    assert (plan.mode, plan.drafter) == ("resident", "dropped") and plan.context >= 131_072
    assert f"the context is {plan.context:,} tokens and the drafter is left out" in advice(plan)

    working_set = int(re.search(r"wired_limit_mb=(\d+)", advice(plan))[1]) << 20
    raised = make_plan(sizes, replace(plan.budget, bytes=int(0.95 * working_set)))
    assert (raised.drafter, raised.context, advice(raised)) == ("resident", 1 << 20, None)

    asked = make_plan(sizes, Budget.of_mac("256GB"), context=1 << 20, prefill_chunk=4096)
    assert asked.mode == "streamed" and "95% of the GPU's working set" in advice(asked, context_asked=True)


def test_a_smaller_prefill_chunk_leaves_room_for_more_experts(release):
    usual, small = (make_plan(release, Budget.of_mac("64GB"), prefill_chunk=chunk) for chunk in (None, 512))
    assert (usual.prefill_chunk, small.prefill_chunk) == (4096, 512) and small.prefill_slots > usual.prefill_slots + 100


@pytest.mark.mac("64GB", dry=True)
def test_no_budget_reaches_the_share_at_which_mlx_stops_reusing_buffers(mac, caplog):
    working_set = mac.device.max_recommended_working_set_size
    with ds4mlx.load(memory=working_set, kernels="metal") as engine:
        assert engine.plan.budget.bytes == int(0.95 * working_set)
    assert "MLX stops reusing its buffers" in caplog.text


@pytest.mark.parametrize("chunk", [0, 8193, 2.5, "512", True])
def test_a_bad_prefill_chunk_is_refused(chunk):
    with pytest.raises(ds4mlx.InputError, match="prefill_chunk must be a whole number from 1 to 8192"):
        ds4mlx.load(prefill_chunk=chunk)


def test_the_prefill_chunk_sets_how_often_a_prompt_reports():
    def reports(chunk):
        with ds4mlx.load(prefill_chunk=chunk) as engine:
            events = ds4mlx.stream_generate(engine, list(range(5, 205)), max_tokens=1)
            return sum(isinstance(event, ds4mlx.Progress) for event in events)

    assert reports(20) > 3 * reports(None)


def test_the_sysctl_is_printed_where_it_helps(catalog, release):
    assert advice(make_plan(release, Budget.of_mac("128GB"))) is None
    assert "iogpu.wired_limit_mb=120465" in advice(
        make_plan(release, replace(Budget.of_mac("128GB"), asked=120 * 10**9))
    )
    assert "streamed: to be resident they need 302 GB" in advice(make_plan(release, Budget.of_mac("340GB")))


def test_two_macs_of_256_gb_or_four_of_128_hold_the_release(catalog):
    for ranks, mac in (2, "256GB"), (4, "128GB"):
        assert make_plan(Footprint.of(catalog, ranks), Budget.of_mac(mac)).mode == "resident"
    with pytest.raises(ds4mlx.RankError, match=r"3 ranks .* o_groups is 8.* Use 1 or 2 or 4 or 8"):
        Footprint.of(catalog, 3)


def test_fit_picks_the_best_resident_mix(catalog):
    assert best_fit(catalog, "512GB", 8).name == "native"
    recipe = best_fit(catalog, "256GB", 8)
    plan = make_plan(Footprint.of(catalog, form=recipe.form), Budget.of_mac("256GB"))
    assert set(recipe.expert_bits) == {2, 3} and plan.drafter == "resident" and plan.budget.bytes - plan.total < 1.8e9
    assert (plan.context, plan.prefill_chunk, advice(plan)) == (1 << 20, 4096, None)
    assert recipe.expert_bits.count(2) <= 21
    with pytest.raises(ds4mlx.ResourceError, match="Even q2"):
        best_fit(catalog, "128GB", 8)


@pytest.mark.mac("256GB", working_set=260 * 10**9)
def test_fit_takes_the_raised_limit_of_the_mac_that_it_is_for(catalog, mac):
    assert best_fit(catalog, "256GB", 8).expert_bits.count(2) < 12
    with pytest.raises(ds4mlx.ResourceError, match="Even q2"):
        best_fit(catalog, "128GB", 8)


@pytest.mark.slow
@pytest.mark.parametrize("slots", [None, 40])
def test_a_load_takes_what_was_planned(v41_tiny, slots):
    gc.collect()
    before = mx.get_active_memory()
    with ds4mlx.load(v41_tiny, expert_slots=slots) as engine:
        planned = sum(engine.plan.items[name] for name in ("dense", "experts", "drafter"))
        assert mx.get_active_memory() - before == pytest.approx(planned, rel=0.1)


def test_load_follows_a_budget(v41_tiny, caplog):
    with ds4mlx.load(v41_tiny, context=64) as engine:
        short = engine.plan.total - engine.plan.items["drafter"] - engine.plan.items["experts"] * 9 // 10
    with ds4mlx.load(v41_tiny, context=64, memory=short) as engine:
        assert engine._executor.expert_caches and not engine._executor.can_draft and engine.plan.total <= short
        assert ds4mlx.generate(engine, [5, 6], max_tokens=2, draft=True).stats.bytes_read
    with pytest.raises(ds4mlx.ResourceError, match="would fit with a memory of"):
        ds4mlx.load(v41_tiny, memory="1MB")
    with caplog.at_level(logging.WARNING), ds4mlx.load(v41_tiny, memory="900TB"):
        assert "is cut to" in caplog.text


@pytest.mark.parametrize(
    ("text", "size"), [("96GB", 96e9), (" 96 gib ", 96 << 30), ("1.5T", 1.5e12), ("1KB", 1e3), (10**9, 1e9)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("memory", ["", "lots", "96", 96, -1, True, float("nan"), "1,5GB", [1]])
def test_what_is_no_size_is_refused(memory):
    with pytest.raises(ds4mlx.InputError, match="GB"):
        ds4mlx.load(memory=memory)


@pytest.mark.parametrize("slots", [0, 1, 2.5, "8", True])
def test_too_few_slots_are_refused(slots):
    with pytest.raises(ds4mlx.InputError, match="expert_slots"):
        ds4mlx.load(expert_slots=slots)


def test_the_command(v41_tiny, capsys):
    assert main(["plan", str(v41_tiny), "--expert-slots", "20", "--context", "1K", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["mode"], report["context"], report["total"]) == ("streamed", 1024, sum(report["memory"].values()))
    assert main(["plan", str(v41_tiny), "--mac", "64GB", "--ranks", "2"]) == 0
    assert "resident, on each of 2 ranks" in capsys.readouterr().out


def test_a_hub_model_is_planned_and_refused_before_its_download(hub, small, capsys):
    hub.publish(small)
    assert main(["plan", MODEL, "--json"]) == 0 and json.loads(capsys.readouterr().out)["mode"] == "resident"
    with pytest.raises(ds4mlx.ResourceError):
        ds4mlx.load(MODEL, memory="1MB")
    assert not hub.downloads

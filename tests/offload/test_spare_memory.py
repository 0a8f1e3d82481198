"""While decoding, experts use the memory that is planned for long prompts and contexts, and they give it back."""

import gc
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.engine.memory.plan import Plan
from tests.checkpoint.small import small_config
from tests.support.stepping import Stepper
from tests.variants import build

IDS = np.random.default_rng(0).integers(3, 280, 200).tolist()
SHORT = 16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build(small_config(n_routed_experts=32), tmp_path_factory.mktemp("spare"))


@pytest.fixture
def engine(folder, monkeypatch):
    """Of its 70 slots, 20 are borrowed unless a prompt has more than SHORT tokens."""
    for module in "cache", "manager":
        monkeypatch.setattr(f"ds4mlx.offload.{module}.SHORT_PROMPT_TOKENS", SHORT)
    monkeypatch.setattr(Plan, "filled", lambda plan, slots: replace(plan, slots=slots, borrowed_slots=20))
    gc.collect()
    with ds4mlx.load(folder, expert_slots=70, context=512, prefill_chunk=256, remember_experts=False) as engine:
        yield engine


def slots(engine):
    return sum(cache.slots.count for cache in engine._executor.expert_caches.all)


def cached(engine):
    caches = engine._executor.expert_caches
    return {key for name, keys in caches.usage.layers.items() for key in keys if key in caches.of[name]}


@pytest.mark.slow
def test_only_a_long_prompt_takes_slots_away_and_no_token_changes(folder, engine):
    def conversation(engine, check):
        stepper = Stepper(engine)
        first = stepper.alone(IDS[:SHORT], 10, draft=True)
        check("short")
        other = stepper.add(IDS[20:24], 40)
        stepper.step(8)
        long = stepper.add(IDS, 12)
        stepper.step(3)  # until its prefill has had a turn
        while long.request.prefill:
            check("long")
            stepper.step()
        stepper.run()
        check("after")
        return first.tokens, other.tokens, long.tokens

    seen = {}
    caches = engine._executor.expert_caches
    borrowed = set(caches.all)

    def note(stage):
        seen.setdefault(stage, set()).add(slots(engine))
        assert stage != "short" or set(caches.all) == borrowed

    tokens = conversation(engine, note)
    assert seen == {"short": {engine.plan.slots}, "long": {engine.plan.prefill_slots}, "after": {engine.plan.slots}}
    with ds4mlx.load(folder, context=512, prefill_chunk=256) as resident:
        assert tokens == conversation(resident, lambda _: None)


def test_the_most_recently_used_experts_survive_when_the_memory_goes_back(engine):
    caches = engine._executor.expert_caches
    ds4mlx.generate(engine, IDS[:SHORT], max_tokens=8, seed=0, ignore_eos=True, draft=True)
    warm = cached(engine)
    times = {key: cache._last_used[slot] for cache in caches.all for key, slot in cache._slot_of.items()}
    read = caches.loader.bytes_read
    engine.apply(lambda _: caches.before_prompt(SHORT + 1, SHORT + 1))
    kept = cached(engine)
    assert len(warm) > len(kept) == engine.plan.prefill_slots and caches.loader.bytes_read == read
    assert min(times[key] for key in kept) >= max(times[key] for key in warm - kept)


@pytest.mark.parametrize("steps_before", [0, 6], ids=["before a prompt", "during a reply"])
def test_state_that_outgrows_its_share_takes_some_slots_away_until_it_shrinks(engine, steps_before):
    spare = engine.plan.spare
    stepper = Stepper(engine)
    caller = stepper.add(IDS[:3], 12)
    stepper.step(steps_before)
    state = mx.zeros(spare.state_bytes + spare.nbytes // 3, mx.uint8)
    mx.eval(state)
    stepper.step(2)
    assert bool(caller.request.prefill) == (steps_before == 0)
    assert engine.plan.prefill_slots <= slots(engine) < engine.plan.slots
    del state
    stepper.run()
    assert slots(engine) == engine.plan.slots


@pytest.mark.slow
@pytest.mark.mac("64GB", dry=True)
def test_the_peak_stays_within_the_budget_at_the_released_sizes(mac, hollow):
    def occupy(nbytes):
        mx.eval(array := mx.zeros((nbytes >> 20, 1 << 20), mx.uint8))
        return array

    def reply(prompt):
        ds4mlx.generate(engine, prompt, max_tokens=12, seed=0, ignore_eos=True)
        assert slots(engine) == plan.slots

    with ds4mlx.load(hollow, kernels="metal", remember_experts=False) as engine:
        plan = engine.plan
        prefixes = occupy(plan.items["prefixes"])  # as if that cache were full
        before = mac.counts
        reply([20] * 400)
        warm = cached(engine)
        reply([21] * 8192)
        reply([22] * 40)
        assert warm <= cached(engine)
        assert not (mac.counts - before).wiring_changes
        assert 0.95 * plan.total < mx.get_peak_memory() <= plan.budget.bytes - plan.items["runtime"]
        del prefixes

"""Streamed = resident, bit for bit; what a prompt reads; and what is left after a failure."""

import json
import os
import threading

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.checkpoint.shard import OpenShard
from ds4mlx.folders import cache_folder
from make_checkpoint import make_checkpoint
from tests.checkpoint.small import small_config
from tests.goldens import V4_IDS, feed
from tests.variants import build, v4

IDS = np.random.default_rng(0).integers(3, 280, 400).tolist()
EXPERTS = 8


@pytest.fixture(scope="module", params=["v41", "v4"])
def folder(request, tmp_path_factory):
    config = small_config(n_routed_experts=EXPERTS) if request.param == "v41" else v4()
    return build(config, tmp_path_factory.mktemp("streamed"))


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    return build(small_config(n_routed_experts=EXPERTS), tmp_path_factory.mktemp("v41"))


@pytest.fixture(autouse=True)
def cold(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def results(engine):
    engine.runner.chunk = 13
    session = engine.session()
    logits = [feed(session, IDS, [20, 1, 6, 8, 9]), session.prefill(IDS[44:75])[None], session.logits(IDS[75:77])]
    reply = session.generate([*session.tokens, 5], seed=0, max_tokens=6, draft=True)
    return mx.concatenate(logits), reply


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
def test_any_pool_gives_the_resident_bits(folder, dtype):
    with ds4mlx.load(folder, dtype=dtype) as engine:
        (expected, reply), layer = results(engine), engine.config.layers[0]
        assert reply.stats.hit_rate is None
    # On Metal, a pool smaller than a layer takes other kernels in prefill.
    smaller = [] if mx.metal.is_available() else [layer.experts_per_token, layer.experts - 1]
    for slots in *smaller, layer.experts, 2 * layer.experts + 3, 10_000:
        with ds4mlx.load(folder, dtype=dtype, expert_slots=slots, page_cache=slots % 2 == 0) as engine:
            logits, streamed = results(engine)
        assert mx.array_equal(logits, expected) and streamed.token_ids == reply.token_ids
        assert 0 <= streamed.stats.hit_rate <= 1 and streamed.stats.drafted


@pytest.mark.slow
def test_the_kernels_give_the_resident_bits(folder, gpu):
    def run(**options):
        with ds4mlx.load(folder, kernels="metal", **options) as engine:
            return feed(engine.session(), IDS, [1, 6, 1])

    assert mx.array_equal(run(expert_slots=5), run())


def test_acting_on_guesses_changes_no_bit(v41):
    with ds4mlx.load(v41) as resident, ds4mlx.load(v41, expert_slots=9) as engine:
        (pool,), session, logits = engine.pools.all, engine.session(), []
        for token in IDS[:12]:
            pool.trust = 1.0
            logits.append(session.logits([token]))
        assert mx.array_equal(mx.concatenate(logits), feed(resident.session(), IDS, [1] * 12))
        assert pool.slots.bytes_read > pool.misses * pool.experts[0].nbytes  # some guesses were read in vain


@pytest.mark.parametrize("slots", [EXPERTS, 2 * EXPERTS])
def test_a_long_prompt_reads_each_expert_about_once(v41, slots):
    with ds4mlx.load(v41, expert_slots=slots) as engine:
        engine.runner.chunk, (pool,), needed = 50, engine.pools.all, set()
        stage = pool.stage
        pool.stage = lambda band, keys: needed.update(keys) or stage(band, keys)
        ids = [*IDS[:-4], engine.tokenizer.user_id, *IDS[-4:]]  # so that the last chunk is as short as a step
        stats = ds4mlx.generate(engine, ids, max_tokens=1, draft=False).stats
    prefill_reads = stats.bytes_read // pool.experts[0].nbytes - stats.expert_misses
    assert len(needed) <= prefill_reads <= 1.1 * len(needed)


def test_hash_layers_experts_are_on_their_way_before_the_first_layer(v4_tiny, monkeypatch):
    with ds4mlx.load(v4_tiny, expert_slots=24) as engine:
        pool, gate, seen = engine.pools.of["layers.0.ffn.experts"], engine.runner.model.layers[0].ffn.gate, []
        fetch = pool.fetch
        monkeypatch.setattr(pool, "fetch", lambda keys: seen.append(pool.slots.bytes_read) or fetch(keys))
        engine.session().logits(V4_IDS[:1])
        assert seen[0] >= gate.k * pool.experts[0].nbytes


def readers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("ds4mlx-")]


@pytest.mark.parametrize("failure", [ds4mlx.CheckpointError, KeyboardInterrupt])
def test_a_failure_at_any_read_leaves_no_stale_weight_and_no_reader(v41, monkeypatch, failure):
    with ds4mlx.load(v41) as engine:
        expected = ds4mlx.generate(engine, IDS[:30], seed=0, max_tokens=4, draft=True).token_ids
    before, left, preadv, wait = readers(), [0], os.preadv, ds4mlx.offload.slots.Slots.wait

    def due():
        left[0] -= 1
        return left[0] == 0

    def failing(descriptor, buffers, offset):
        if due():
            buffers[0][:] = b"\x77" * len(buffers[0])
            raise OSError(5, "Input/output error")
        return preadv(descriptor, buffers, offset)

    def interrupted(slots, slot):
        if due():
            raise KeyboardInterrupt
        wait(slots, slot)

    with ds4mlx.load(v41, expert_slots=2 * EXPERTS + 2) as engine:
        if failure is KeyboardInterrupt:
            monkeypatch.setattr("ds4mlx.offload.slots.Slots.wait", interrupted)
        else:
            monkeypatch.setattr(os, "preadv", failing)
        for count in 1, 4, 11, 19, 27:
            left[0], session = count, engine.session(shared=False)
            with pytest.raises(
                failure, match="safetensors: Input/output error" * (failure is not KeyboardInterrupt) or None
            ):
                session.generate(IDS[:30], seed=0, max_tokens=40, draft=True)
            assert not any(pool.slots.filling for pool in engine.pools.all)
            assert session.generate(IDS[:30], seed=0, max_tokens=4, draft=True).token_ids == expected
    assert readers() == before


def test_a_disk_that_vanishes_in_mid_reply_and_returns(tmp_path):
    make_checkpoint(small_config(n_routed_experts=EXPERTS), disk := tmp_path / "disk")
    with ds4mlx.load(disk, expert_slots=4) as engine:
        session, options = engine.session(shared=False), {"seed": 0, "max_tokens": 12}
        expected = ds4mlx.generate(engine, IDS[:5], **options).token_ids
        with pytest.raises(ds4mlx.CheckpointError, match="disk is connected"):
            for _ in session.stream_generate(IDS[:5], **options):
                if session.stats.generated_tokens and disk.exists():
                    disk.rename(tmp_path / "unplugged")
        (tmp_path / "unplugged").rename(disk)
        assert session.generate(IDS[:5], **options).token_ids == expected


def test_a_second_run_starts_warm_and_a_damaged_record_is_ignored(v41):
    def misses():
        with ds4mlx.load(v41, expert_slots=100) as engine:
            return ds4mlx.generate(engine, IDS[:1], seed=0, max_tokens=5, draft=False).stats.expert_misses

    first = misses()
    assert first and misses() == 0
    (record,) = (cache_folder() / "experts").iterdir()
    for text in "{", "[]", json.dumps({"version": 1, "uses": {"layers.0.ffn.experts": ["x"]}}):
        record.write_text(text)
        assert misses() == first


def test_the_page_cache_can_be_bypassed(v41, monkeypatch):
    with ds4mlx.load(v41, expert_slots=4, page_cache=False) as engine:
        opened, init = set(), OpenShard.__init__

        def noting(self, shard, cached):
            opened.add((threading.current_thread().name, cached))
            init(self, shard, cached)

        monkeypatch.setattr(OpenShard, "__init__", noting)
        engine.session().logits([5])
    assert {cached for name, cached in opened if name == "ds4mlx-experts"} == {False}

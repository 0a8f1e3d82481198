"""Streamed = resident, bit for bit; what a prompt reads; and what is left after a failure."""

import json
import os
import shutil
import threading

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.checkpoint.rows import read_rows
from ds4mlx.checkpoint.shard import OpenShard
from ds4mlx.checkpoint.stored import allocate
from ds4mlx.checkpoint.weights import Weights
from ds4mlx.folders import cache_folder
from ds4mlx.metal.ops.grouped import expert_outputs_by_mlx
from ds4mlx.offload.disk_queue import Priority
from ds4mlx.offload.slots import Slots
from ds4mlx.quant.matrix import ExpertStack, Form, Format
from tests.checkpoint.small import small_config
from tests.goldens import V4_IDS, feed
from tests.support.make_checkpoint import make_checkpoint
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
    engine._executor.runner.chunk = 13
    session = engine.session()
    logits = [feed(session, IDS, [20, 1, 6, 8, 9]), session.prefill(IDS[44:75])[None], session.logits(IDS[75:77])]
    reply = session.generate([*session.tokens, 5], seed=0, max_tokens=6, draft=True)
    return mx.concatenate(logits), reply


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_any_cache_gives_the_resident_bits(folder, dtype, monkeypatch):
    monkeypatch.setattr("ds4mlx.offload.cache.SHORT_PROMPT_TOKENS", 25)  # so that one of these prompts is long
    with ds4mlx.load(folder, dtype=dtype) as engine:
        (expected, reply), layer = results(engine), engine.checkpoint.config.layers[0]
        assert reply.stats.hit_rate is None
    for slots in layer.experts_per_token, layer.experts - 1, layer.experts, 2 * layer.experts + 5, 10_000:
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


@pytest.mark.slow
def test_a_virtual_mac_gives_the_resident_bits_for_short_and_long_prompts(v41, mac, tmp_path):
    def run(**options):
        with ds4mlx.load(v41, kernels="metal", **options) as engine:
            return feed(engine.session(), IDS, [20, 1, 260, 2])

    assert mx.array_equal(run(expert_slots=3 * EXPERTS, mirrors=[shutil.copytree(v41, tmp_path / "mirror")]), run())


def test_rows_from_disk_are_those_in_memory_in_every_format(v41):
    with Checkpoint(v41) as checkpoint:
        assert any(stored.tile != (1, 1) for stored in checkpoint.matrices.values())
        for name, stored in checkpoint.matrices.items():
            ids = np.array([stored.rows - 1, 0, stored.rows // 2, 0])
            expected = Weights(checkpoint).matrix(name)[mx.array(ids)]
            assert mx.array_equal(read_rows(stored, ids).dequantize(), expected.dequantize())


def test_a_small_cache_gives_the_resident_reply(v41):
    def reply(**options):
        with ds4mlx.load(v41, **options) as engine:
            return ds4mlx.generate(engine, IDS[:20], seed=0, max_tokens=6, draft=True, logprobs=2)

    streamed, resident = reply(expert_slots=EXPERTS - 1), reply()
    assert streamed.logprobs == resident.logprobs and streamed.stats.expert_misses and streamed.stats.drafted


def spy(monkeypatch, owner, name):
    """The arguments of each call of a method."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **named: calls.append(arguments) or method(*arguments, **named))
    return calls


@pytest.mark.parametrize("tokens", [1, 20, 300])
def test_steps_and_prompts_of_every_length_read_ahead(v41, monkeypatch, tokens):
    with ds4mlx.load(v41, expert_slots=3 * EXPERTS) as engine:
        reads = spy(monkeypatch, Slots, "read")
        engine.session().logits(IDS[:tokens])
    assert {priority for *_, priority in reads} >= {Priority.MISS, Priority.AHEAD}


@pytest.mark.parametrize("slots", [EXPERTS, 3 * EXPERTS])
def test_a_long_prompt_reads_each_expert_once(v41, monkeypatch, slots):
    monkeypatch.setattr("ds4mlx.offload.cache.SHORT_PROMPT_TOKENS", 100)
    with ds4mlx.load(v41, expert_slots=slots) as engine:
        engine._executor.runner.chunk = 49  # so that the last chunk is as short as a step
        reads = spy(monkeypatch, Slots, "read")
        engine.session().logits(IDS[:300])
        assert len(reads) == len({id(expert) for _, _, expert, _ in reads}) <= EXPERTS * engine._executor.runner.depth


@pytest.mark.parametrize("tokens", [40, 255, 300])
def test_a_prompt_leaves_its_last_experts_for_the_reply(tmp_path, tokens):
    with ds4mlx.load(build(small_config(n_routed_experts=64), tmp_path), expert_slots=80) as engine:
        (cache,) = engine._executor.expert_caches.all
        last = []
        for block in engine._executor.runner.model.layers:
            keys_of = block.ffn.experts.keys_of
            block.ffn.routing_hooks.append(
                lambda x, chosen, _, keys_of=keys_of: last.extend(keys_of(chosen[-1].tolist()))
            )
        engine.session().logits(IDS[:tokens])
        assert last and all(key in cache for key in last)


def test_a_repeated_short_turn_reads_under_a_tenth(tmp_path):
    with ds4mlx.load(build(small_config(n_routed_experts=64), tmp_path), expert_slots=10_000) as engine:
        first, again = (
            engine.session(shared=False).generate(IDS[:12], seed=0, max_tokens=6, draft=False).stats for _ in range(2)
        )
    assert again.cached_tokens == 0 and again.bytes_read < first.bytes_read / 10


def test_hash_layers_experts_are_on_their_way_before_the_first_layer(v4_tiny, monkeypatch):
    with ds4mlx.load(v4_tiny, expert_slots=24) as engine:
        reads = spy(monkeypatch, Slots, "read")
        engine.session().logits(V4_IDS[:1])
        k = engine.checkpoint.config.layers[0].experts_per_token
    assert [priority for *_, priority in reads[:k]] == [Priority.AHEAD] * k


def readers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("ds4mlx-")]


@pytest.mark.parametrize("failure", [ds4mlx.CheckpointError, pytest.param(KeyboardInterrupt, marks=pytest.mark.slow)])
def test_a_failure_at_any_read_leaves_no_stale_weight_and_no_reader(v41, monkeypatch, failure):
    with ds4mlx.load(v41) as engine:
        expected = ds4mlx.generate(engine, IDS[:30], seed=0, max_tokens=4, draft=True).token_ids
    before, left, preadv, wait = readers(), [0], os.preadv, Slots.wait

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
            assert not any(cache.slots.filling for cache in engine._executor.expert_caches.all)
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


@pytest.mark.parametrize("shape", [(100, 6), (300, 2)], ids=["a short prompt", "the warm-up's long one"])
def test_plain_ops_do_not_copy_an_expert_for_each_choice(shape):
    """They copy the chosen experts if the scales need another dtype, which in a large cache would take gigabytes."""
    w = allocate(Form(Format("affine", 4, 64), 256, 256, mx.float16), 700)
    x = mx.ones((shape[0], 256))
    slots = mx.arange(600).reshape(shape)
    mx.eval(x, slots)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(expert_outputs_by_mlx(x, slots, ExpertStack(w, w, w), 10.0))
    assert mx.get_peak_memory() - before < w.nbytes / 2

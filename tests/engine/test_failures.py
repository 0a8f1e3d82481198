"""When Metal or the weights fail, the user hears why, the conversation stays whole, and nothing spoilt is stored."""

import logging
import os
import resource
import subprocess

import pytest

import ds4mlx
from ds4mlx.engine.scheduler import Scheduler
from ds4mlx.engine.store.prefix_cache import PrefixCache
from ds4mlx.logprobs import score
from ds4mlx.sampling import Sampler
from tests.checkpoint.editing import edited_tensors
from tests.support.stepping import Stepper

dry = pytest.mark.mac(dry=True)
PROMPT = list(range(20, 300))


@dry
def test_after_a_killed_command_buffer_a_prefill_goes_on_in_smaller_chunks(mac, small, caplog):
    with ds4mlx.load(small, kernels="metal", prefill_chunk=256) as engine, caplog.at_level(logging.WARNING):
        mac.kill_command_buffer(kernel="pack_rows", min_rows=200, times=None)
        assert len(ds4mlx.generate(engine, PROMPT, max_tokens=2, seed=0).token_ids) == 2
        assert engine._executor.runner.chunk == 128
    assert "read 128 tokens at a time" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("expert_slots", [None, 16])
def test_replies_whose_step_is_killed_go_on_with_the_same_bits(mac, small, caplog, expert_slots):
    def replies(killed_after):
        stepper = Stepper(engine)
        callers = [stepper.add(PROMPT[:length], 13, logprobs=1, draft=length == 5) for length in (5, 12)]
        while len(callers[1].tokens) < killed_after and stepper.open:
            stepper.step()
        if stepper.open:
            engine.apply(lambda _: mac.kill_command_buffer(kernel="pack_rows", after=1))
        stepper.run()
        return [(caller.error, caller.stream._logprobs) for caller in callers]

    with ds4mlx.load(small, kernels="metal", expert_slots=expert_slots) as engine:
        assert replies(killed_after=10) == replies(killed_after=99)
    assert caplog.text.count("tried once more") == 1


@dry
@pytest.mark.parametrize(
    ("fail", "remedy"),
    [
        (lambda mac: mac.kill_command_buffer("memory"), "--memory"),
        (lambda mac: mac.kill_command_buffer("timeout", times=None), "display sleep"),
        (lambda mac: mac.refuse_memory(min_bytes=1, times=None), "--memory"),
    ],
    ids=["out of memory", "always killed", "no buffer"],
)
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_any_other_failure_is_a_resource_error_and_the_session_goes_on(mac, small, fail, remedy, phase):
    with ds4mlx.load(small, kernels="metal") as engine:
        session = engine.session()
        if phase == "prefill":
            engine._thread.call(fail, mac)
        stream = session.stream_generate(PROMPT[:30], seed=0, max_tokens=60)
        if phase == "decode":
            while not session.stats.generated_tokens:
                next(stream)
            engine._thread.call(fail, mac)
        with pytest.raises(ds4mlx.ResourceError, match=remedy):
            list(stream)
        mac.clear_faults()
        assert session.tokens[:30] == PROMPT[:30]
        reply = session.generate(session.tokens, seed=0, max_tokens=2)
        assert len(reply.token_ids) == 2 and reply.stats.cached_tokens == 0


@dry
@pytest.mark.parametrize("place", [(PrefixCache, "match"), (Sampler, "choose")], ids=["a retry's start", "the sampler"])
def test_memory_may_run_out_anywhere(mac, small, monkeypatch, place):
    with ds4mlx.load(small, kernels="metal", prefill_chunk=256) as engine:

        def refuse(*_):
            raise RuntimeError("[malloc] Unable to allocate 1 bytes.")

        shrink = Scheduler._shrink_chunk
        with monkeypatch.context() as patch, pytest.raises(ds4mlx.ResourceError, match="out of memory"):
            patch.setattr(Scheduler, "_shrink_chunk", lambda *given: shrink(*given) or patch.setattr(*place, refuse))
            mac.kill_command_buffer(min_rows=100)
            ds4mlx.generate(engine, PROMPT, max_tokens=2)
        assert ds4mlx.generate(engine, PROMPT[:5], max_tokens=2).token_ids


@dry
def test_a_failure_is_not_lost_where_the_host_reads_a_routers_choices(mac):
    with ds4mlx.load(kernels="metal", expert_slots=10) as engine:
        for after in range(12):
            mac.kill_command_buffer("memory", kernel="route", after=after)
            with pytest.raises(ds4mlx.ResourceError, match="out of memory"):
                ds4mlx.generate(engine, [5], max_tokens=4, draft=False)
        assert ds4mlx.generate(engine, [5], max_tokens=2, draft=False).token_ids


@dry
def test_a_failure_is_not_lost_where_the_host_reads_a_tokens_scores(mac, small, monkeypatch):
    def scoring(*arguments):
        scores = score(*arguments)
        mac.refuse_memory(min_bytes=1)
        return scores

    with ds4mlx.load(small, kernels="metal") as engine:
        monkeypatch.setattr("ds4mlx.engine.request.score", scoring)
        with pytest.raises(ds4mlx.ResourceError, match="out of memory"):
            ds4mlx.generate(engine, [5], max_tokens=2, logprobs=1)


def test_state_that_the_gpu_failed_on_in_a_save_is_not_saved_by_the_next(small, tmp_path, monkeypatch):
    def kill(*_):
        raise RuntimeError("[METAL] Command buffer execution failed: Innocent Victim")

    with ds4mlx.load(small) as engine:
        session = engine.session(shared=False)
        session.prefill(PROMPT[:4])
        with monkeypatch.context() as patch, pytest.raises(ds4mlx.ResourceError):
            patch.setattr("mlx.core.eval", kill)
            session.save(tmp_path / "saved")
        assert session.tokens == PROMPT[:4] and not session._export_state().snapshots


@dry
def test_a_failure_while_loading_is_a_resource_error(mac, small):
    mac.refuse_memory(min_bytes=1, after=5)
    with pytest.raises(ds4mlx.ResourceError, match="out of memory"):
        ds4mlx.load(small, kernels="metal")


@pytest.mark.parametrize("length", [1, 40])
def test_output_that_is_not_finite_is_an_error_and_is_not_stored(scratch_copy, tmp_path, length):
    with edited_tensors(scratch_copy) as tensors:
        for name, (dtype, shape, data) in tensors.items():
            if name.startswith("layers.0.ffn.experts."):
                tensors[name] = dtype, shape, b"\xff" * len(data)
    with ds4mlx.load(scratch_copy, cache_dir=tmp_path / "cache") as engine:
        session = engine.session()
        with pytest.raises(ds4mlx.CheckpointError, match=r"not finite.*damaged weight file"):
            session.generate(PROMPT[:length])
        with pytest.raises(ds4mlx.CheckpointError, match="not finite"):
            engine.session().logits(PROMPT[:length])
        assert not session._export_state().snapshots
        assert not engine._executor.prefix_cache._infos(None)
    assert not list(tmp_path.glob("cache/*"))


@pytest.mark.mac(version="14.7", dry=True)
def test_macos_14_is_refused(mac, small):
    with pytest.raises(ds4mlx.ResourceError, match=r"macOS 15 or later, and this is 14\.7"):
        ds4mlx.load(small)


@dry
def test_loading_raises_the_limit_on_descriptors_and_never_forks(mac, small, monkeypatch):
    options = []
    popen = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda command, **given: options.append(given) or popen(command, **given))
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 256
    with ds4mlx.load(small, kernels="metal"):
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 256
    assert options == [{"close_fds": False}]
    assert os.environ["AGX_RELAX_CDM_CTXSTORE_TIMEOUT"] == "1"

"""Each of the doctor's checks passes what is sound, and fails the fault that it is for."""

import re
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ds4mlx
from ds4mlx import hub
from ds4mlx.checkpoint.releases import V41_FLASH
from ds4mlx.engine.executor import Executor
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.memory.plan import make_plan
from ds4mlx.outputs import Reply, Stats
from ds4mlx.tools.doctor import model, speed
from ds4mlx.tools.doctor.checks import ANSWER_TOKENS, Check, guarded, retrieval_question, without_paths


@pytest.fixture(scope="module")
def demo():
    with ds4mlx.load() as engine:
        yield engine


def answer_with(monkeypatch, engine, answer):
    """Make the engine's reply `answer(prompt, **options)`, as its text and as its token ids."""

    def submit(prompt, options, shared):
        content = answer(prompt, **options)
        reply = Reply(content, "", [], "stop", content, Stats(steps=1, drafted=5, accepted=1))
        return SimpleNamespace(result=lambda: reply)

    monkeypatch.setattr(engine, "submit", submit)


def statuses(checks):
    return [check.status for check in checks]


def test_the_releases_questions_lie_on_both_sides_of_each_limit():
    lengths = [length for length, _ in model.question_lengths(V41_FLASH)]
    for limit, under, over in zip((128, 512, 1024, 16_384), lengths[::2], lengths[1::2], strict=True):
        assert under + ANSWER_TOKENS <= limit < over <= limit + 32


@pytest.mark.parametrize("length", [64, 129, 1000])
def test_a_question_has_its_length_and_holds_the_code_once(demo, length):
    question = retrieval_question(demo, length)
    text = demo.tokenizer.decode(question.ids)
    assert len(question.ids) == length
    assert re.findall(r"\d+", text) == [question.answer]
    assert "What is the code?" in text[-100:]


def test_retrieval_names_the_length_at_which_a_model_forgets(demo, monkeypatch):
    answer_with(monkeypatch, demo, lambda ids, **_: demo.tokenizer.decode(ids) if len(ids) < 128 else "1")
    checks = list(model.check_retrieval(demo))
    assert statuses(checks) == ["skipped", "ok", "ok", "ok", "ok", "failed"]
    assert "over the candidate limit" in checks[-1].detail
    monkeypatch.setattr(demo, "plan", replace(demo.plan, context=128))
    assert statuses(model.check_retrieval(demo))[-1] == "skipped"


def test_drafts_that_change_a_sampled_reply_fail(demo, monkeypatch):
    answer_with(monkeypatch, demo, lambda _, draft, temperature, **options: [5, 6 + draft * temperature])
    assert statuses(model.check_drafting(demo)) == ["ok", "failed", "ok"]


@pytest.mark.slow
def test_a_drafter_that_keeps_nothing_fails(demo, monkeypatch):
    monkeypatch.setattr(model, "REPLY_TOKENS", 12)
    assert statuses(model.check_drafting(demo)) == ["ok", "ok", "ok"]
    monkeypatch.setattr(Executor, "draft", lambda *_: ([0] * 5, [1.0] * 5))
    assert statuses(model.check_drafting(demo)) == ["ok", "ok", "failed"]


@pytest.mark.slow
def test_logits_that_depend_on_the_batch_fail_though_no_token_changes(monkeypatch):
    monkeypatch.setattr(model, "REPLY_TOKENS", 16)
    step = Executor.step
    with ds4mlx.load(max_sequences=3) as engine:
        assert statuses(model.check_batching(engine)) == ["ok"]
        monkeypatch.setattr(Executor, "step", lambda self, batch: step(self, batch) * (1 + 1e-4 * (len(batch) - 1)))
        assert statuses(model.check_batching(engine)) == ["failed"]


@pytest.mark.slow
def test_a_model_that_cannot_read_a_picture_fails(demo, v41_vision, monkeypatch):
    assert statuses(model.check_image(demo)) == ["skipped"]
    with ds4mlx.load(v41_vision) as engine:
        assert statuses(model.check_image(engine)) == ["failed"]
        answer_with(monkeypatch, engine, lambda *_, **options: "It is 4729.")
        assert statuses(model.check_image(engine)) == ["ok"]


@pytest.mark.slow
def test_a_model_that_is_paged_from_the_start_fails_against_its_ceiling(hollow, demo):
    def verdict(plan, tokens_per_second, hit_rate=None, ssd=None):
        decoding = speed.Decoding(tokens_per_second, hit_rate)
        return speed.decoding_verdict("decode", decoding, decoding, plan, ssd).status

    release = Footprint.of(hub.catalog(hub.ModelRef(hollow)))
    resident, streamed = (make_plan(release, Budget.of_mac(mac)) for mac in ("512GB", "64GB"))
    assert [verdict(resident, each) for each in (40, 20, 1)] == ["ok", "warning", "failed"]
    assert verdict(streamed, 0.5, hit_rate=0.9) == "failed"
    assert verdict(streamed, 0.5, hit_rate=0.3, ssd=2e9) == "ok"  # a cold cache and a slow disk explain it
    assert verdict(replace(demo.plan, budget=resident.budget), 100) == "ok"  # memory does not bound a toy


def test_rounding_and_a_few_chaotic_positions_pass_but_a_fault_does_not():
    random = np.random.default_rng(0)
    reference, other = random.normal(0, 3, (2, 48, 500))
    rounded = reference + 0.01 * other
    assert model.compare("", rounded, reference).status == "ok"
    rounded[:4] = other[:4]
    assert model.compare("", rounded, reference).status == "ok"
    rounded[:8] = other[:8]
    assert model.compare("", rounded, reference).status == "failed"
    reference[0, 0] = np.nan
    assert "not finite" in model.compare("", reference, reference).detail


def test_decoding_that_slows_down_after_idling_is_a_warning(demo, monkeypatch):
    speeds = iter([30, 29, 0.2])
    slept = []
    monkeypatch.setattr(speed, "time_decoding", lambda session: speed.Decoding(next(speeds), None))
    monkeypatch.setattr(speed, "time", SimpleNamespace(sleep=slept.append, perf_counter=time.perf_counter))
    monkeypatch.setattr(demo, "plan", replace(demo.plan, prefill_chunk=16, budget=Budget.of_mac("64GB")))
    assert statuses(speed.check_speed(demo)) == ["skipped", "ok", "ok", "ok", "warning"]
    assert slept == [speed.IDLE_SECONDS]


def test_a_slow_disk_is_a_warning():
    assert statuses(map(speed.disk_verdict, [6e9, 1e9])) == ["ok", "warning"]


def test_a_soak_fails_a_leak_or_a_broken_budget_and_warns_of_a_slowdown(demo):
    steady = speed.Round(prefill=500, decode=20, memory=10**6, peak_memory=10**7)
    leaked = steady._replace(memory=demo.plan.total // 10)
    over = steady._replace(peak_memory=demo.plan.budget.bytes + 1)
    verdicts = [speed.memory_verdict([steady, steady, last], demo.plan) for last in (steady, leaked, over)]
    assert statuses(verdicts) == ["ok", "failed", "failed"]
    verdicts = [speed.speed_verdict([steady, steady, last]) for last in (steady, steady._replace(decode=5))]
    assert statuses(verdicts) == ["ok", "warning"]


def test_an_error_fails_only_its_own_check():
    def checks():
        yield Check("first", "ok", "")
        raise ds4mlx.ResourceError("No memory.")

    assert list(guarded("disk", checks())) == [Check("first", "ok", ""), Check("disk", "failed", "No memory.")]


def test_a_report_names_no_folder():
    folder = Path("/Volumes/Ada's disk/secret model")
    text = f"Cannot read {folder}/a.safetensors or {Path.home()}/work/b.json at 3 GB/s."
    assert without_paths(text, folder) == "Cannot read MODEL/a.safetensors or .../b.json at 3 GB/s."

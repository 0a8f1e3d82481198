"""Each of the doctor's checks passes what is sound, and fails the fault that it is for."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ds4mlx
from ds4mlx.checkpoint.releases import V41_FLASH
from ds4mlx.tools.doctor import agreement, retrieval, soak, speed
from ds4mlx.tools.doctor.check import Check, guarded, without_paths
from ds4mlx.tools.doctor.prompts import retrieval_question


@pytest.fixture(scope="module")
def demo():
    with ds4mlx.load() as engine:
        yield engine


def scripted(demo, answer, **facts):
    """An engine whose reply is `answer(prompt, **options)`, as text or as token ids."""

    def generate(prompt, **options):
        reply = answer(prompt, **options)
        return SimpleNamespace(text=reply, token_ids=reply, stats=demo.session().stats)

    parts = {name: getattr(demo, name) for name in ("config", "context", "tokenizer", "runner", "can_draft", "plan")}
    session = SimpleNamespace(generate=generate)
    return SimpleNamespace(**parts | facts, is_demo=False, session=lambda shared: session)


def statuses(checks):
    return [check.status for check in checks]


def test_the_releases_questions_lie_on_both_sides_of_each_limit():
    lengths = [length for length, _ in retrieval.question_lengths(V41_FLASH)]
    for limit, under, over in zip((128, 512, 1024, 16_384), lengths[::2], lengths[1::2], strict=True):
        assert under + retrieval.ANSWER_TOKENS <= limit < over <= limit + 32


@pytest.mark.parametrize("length", [64, 129, 1000])
def test_a_question_has_its_length_and_holds_the_code_once(demo, length):
    question = retrieval_question(demo.tokenizer, length)
    text = demo.tokenizer.decode(question.ids)
    assert len(question.ids) == length
    assert re.findall(r"\d+", text) == [question.answer]
    assert "What is the code?" in text[-100:]


def test_retrieval_names_the_length_at_which_a_model_forgets(demo):
    def answer(ids, **_):
        return demo.tokenizer.decode(ids) if len(ids) < 128 else "1"

    checks = list(retrieval.check_retrieval(scripted(demo, answer)))
    assert statuses(checks) == ["skipped", "ok", "ok", "ok", "ok", "failed"]
    assert "over the candidate limit" in checks[-1].detail
    assert statuses(retrieval.check_retrieval(scripted(demo, answer, context=128)))[-1] == "skipped"


def test_drafts_that_change_a_sampled_reply_fail(demo):
    engine = scripted(demo, lambda _, draft, temperature, **options: [5, 6 + draft * temperature])
    assert statuses(agreement.check_drafting(engine)) == ["ok", "failed"]


def test_rounding_and_a_few_chaotic_positions_pass_but_a_fault_does_not():
    random = np.random.default_rng(0)
    reference, other = random.normal(0, 3, (2, 48, 500))
    rounded = reference + 0.01 * other
    assert agreement.compare("", rounded, reference).status == "ok"
    rounded[:4] = other[:4]
    assert agreement.compare("", rounded, reference).status == "ok"
    rounded[:8] = other[:8]
    assert agreement.compare("", rounded, reference).status == "failed"
    reference[0, 0] = np.nan
    assert "not finite" in agreement.compare("", reference, reference).detail


def test_decoding_that_slows_down_after_idling_is_a_warning(demo, monkeypatch):
    speeds = iter([30, 29, 0.2])
    slept = []
    monkeypatch.setattr(speed, "decode_speed", lambda session: next(speeds))
    monkeypatch.setattr(speed, "time", SimpleNamespace(sleep=slept.append, perf_counter=speed.time.perf_counter))
    plan = SimpleNamespace(prefill_chunk=64, budget=SimpleNamespace(gpu=True))
    engine = scripted(demo, lambda *_, **options: "", plan=plan)
    engine.session(False).prefill = len
    assert statuses(speed.check_speed(engine)) == ["ok", "ok", "ok", "warning"]
    assert slept == [speed.IDLE_SECONDS]


def test_a_soak_fails_a_leak_or_a_broken_budget_and_warns_of_a_slowdown(demo):
    steady = soak.Round(prefill=500, decode=20, memory=10**6, peak_memory=10**7)
    leaked = steady._replace(memory=demo.plan.total // 10)
    over = steady._replace(peak_memory=demo.plan.budget.bytes + 1)
    verdicts = [soak.memory_verdict([steady, steady, last], demo.plan) for last in (steady, leaked, over)]
    assert statuses(verdicts) == ["ok", "failed", "failed"]
    verdicts = [soak.speed_verdict([steady, steady, last]) for last in (steady, steady._replace(decode=5))]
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

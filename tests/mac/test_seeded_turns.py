"""A seeded reply depends on its prompt alone: not on what is cached, what was saved, or what else is running."""

import pytest

import ds4mlx
from tests.support.stepping import Stepper

pytestmark = pytest.mark.slow

OPTIONS = {"seed": 7, "max_tokens": 5, "logprobs": 2, "ignore_eos": True, "draft": False}
QUESTIONS = [list(range(20, 34)), [40, 41, 42], [50, 51, 52, 53]]


def outcome(reply):
    return reply.token_ids, reply.logprobs


def two_turns(stepper, session, idles):
    """The third turn's prompt."""
    prompt = []
    for question in QUESTIONS[:2]:
        prompt = [*prompt, *question]
        prompt = [*prompt, *stepper.alone(prompt, session=session, **OPTIONS).tokens]
        stepper.scheduler._idle_since -= 2  # as if that many seconds had passed
        while idles and stepper.step():
            pass
    del stepper.scheduler.step
    return [*prompt, *QUESTIONS[2]]


@pytest.mark.parametrize("idles", [False, True])
def test_a_third_turn_is_the_same_warm_cold_restored_and_in_a_batch(load, small, tmp_path, idles):
    engine = load(small, kernels="metal", cache_dir=tmp_path / "cache")
    session = engine.session()
    prompt = two_turns(Stepper(engine), session, idles)
    session.save(tmp_path / "saved")
    later = load(small, kernels="metal", cache_dir=tmp_path / "cache", prefill_chunk=5)
    from_disk = ds4mlx.generate(later, prompt, **OPTIONS)
    warm = session.generate(prompt, **OPTIONS)
    cold = engine.session(shared=False).generate(prompt, **OPTIONS)
    restored = engine.restore(tmp_path / "saved", shared=False).generate(prompt, **OPTIONS)
    batched = ds4mlx.generate_batch(engine, [[5, 6, 7], prompt, prompt[:9]], **OPTIONS)[1]

    assert [outcome(reply) for reply in (warm, from_disk, restored, batched)] == [outcome(cold)] * 4
    assert cold.stats.cached_tokens == 0 and restored.stats.cached_tokens == from_disk.stats.cached_tokens == 21
    assert warm.stats.cached_tokens >= (26 if idles else 21)

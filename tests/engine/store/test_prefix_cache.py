"""Text that prompts share is read once."""

import random
import threading

import pytest

import ds4mlx
from ds4mlx.engine.store.prefix_cache import CacheScope
from tests.support.stepping import Stepper


def text(seed, length):
    return random.Random(seed).choices(range(20, 250), k=length)


def prefilled(stats):
    return stats.prompt_tokens - stats.cached_tokens


@pytest.mark.slow
@pytest.mark.parametrize("together", [False, True])
def test_twenty_prompts_with_the_same_rules_prefill_under_15_percent(small, together):
    prompts = [text("rules", 1800) + text(number, 30) for number in range(20)]
    with ds4mlx.load(small) as engine:
        if together:
            replies = ds4mlx.generate_batch(engine, prompts, max_tokens=2, draft=False)
        else:
            replies = [ds4mlx.generate(engine, prompt, max_tokens=2, draft=False) for prompt in prompts]
    assert sum(prefilled(reply.stats) for reply in replies) < 0.15 * sum(map(len, prompts))


def test_requests_that_arrive_together_read_a_prompt_once(small):
    with ds4mlx.load(small, prefill_chunk=32) as engine:
        stepper = Stepper(engine)
        callers = [stepper.add(text(0, 100), max_tokens=30, shared=True, seed=seed) for seed in range(4)]
        stepper.run()
    assert [prefilled(caller.stats) for caller in callers] == [100, 1, 1, 1]


def test_a_conversation_stays_on_offer_while_its_next_turn_is_prefilled(small):
    with ds4mlx.load(small, prefill_chunk=32) as engine:
        stepper = Stepper(engine)
        stepper.alone(text(0, 50), 1, shared=True)
        long = stepper.add(text(0, 50) + text(1, 150), 1, shared=True)
        side = stepper.add(text(0, 50) + text(2, 5), 1, shared=True)
        stepper.run()
    assert stepper.ended[1:] == [side, long] and side.stats.cached_tokens >= 49


def test_replies_go_on_while_a_save_waits_for_the_disk(small, tmp_path, monkeypatch):
    with ds4mlx.load(small, cache_dir=tmp_path) as engine:
        disk_ready = threading.Event()
        write = engine._files.write
        monkeypatch.setattr(engine._files, "write", lambda *given, wait: disk_ready.wait(20) and write(*given))
        stepper = Stepper(engine)
        assert all(stepper.alone(text(seed, 10), 2, shared=True).tokens for seed in range(2))
        assert not list(tmp_path.glob("*.safetensors"))
        disk_ready.set()
    assert len(list(tmp_path.glob("*.safetensors"))) == 2


def test_system_prompts_that_differ_in_a_closing_date_share_all_before_it(small):
    rules = "Answer briefly and kindly. " * 8
    with ds4mlx.load(small) as engine:
        for day in "Monday", "Tuesday", "Friday":
            messages = [{"role": "system", "content": f"{rules}Today is {day}."}, {"role": "user", "content": "Hi"}]
            stats = ds4mlx.generate(engine, messages, max_tokens=1).stats
        assert stats.cached_tokens >= len(engine.tokenizer.encode(rules))


@pytest.mark.slow
@pytest.mark.parametrize("reworded", [False, True])
def test_a_cancelled_streamed_prefill_outlasts_another_request(small, reworded):
    prompt = text(0, 400)
    retry = prompt[:390] + text(1, 15) if reworded else prompt
    with ds4mlx.load(small, expert_slots=8, prefill_chunk=32) as engine:
        stepper = Stepper(engine)
        expected = stepper.alone(retry).tokens
        cancelled = stepper.add(prompt, shared=True)
        while not (pending := cancelled.request.sequence.pending_prefill) or pending.covered < 200:
            stepper.step()
        stepper.close(cancelled)
        stepper.alone(text(2, 20), shared=True)
        again = stepper.alone(retry, shared=True)
    assert again.stats.cached_tokens >= 150
    assert again.tokens == expected


def step_until_in_mid_prefill(stepper, request):
    while not (request() and request().sequence.pending_prefill):
        stepper.scheduler._idle_since -= 2  # as if that many seconds had passed
        assert stepper.step()


def test_idle_work_that_was_interrupted_neither_stops_later_idle_work_nor_displaces_a_cancelled_prefill(small):
    with ds4mlx.load(small) as engine:
        stepper = Stepper(engine)
        cancelled = stepper.add(text(0, 30), shared=True)
        step_until_in_mid_prefill(stepper, lambda: cancelled.request)
        stepper.close(cancelled)
        for name in 1, 2:
            stepper.alone(text(name, 3), shared=True)
            step_until_in_mid_prefill(stepper, lambda: stepper.scheduler._idle_prefill)
        assert stepper.alone(text(0, 30), 1, shared=True).stats.cached_tokens > 0


@pytest.mark.slow
def test_the_next_turn_takes_the_same_route_after_a_drafted_reply_as_after_a_plain_one(small):
    routes = []
    with ds4mlx.load(small) as engine:
        for draft in False, True:
            cached = []
            for dropped in range(0, 16, 3):
                session = engine.session(shared=False)
                session.generate(text(0, 12), max_tokens=16, draft=draft, temperature=0, ignore_eos=True)
                turn = [*session.tokens[: len(session.tokens) - dropped], 5, 6]
                cached.append(session.generate(turn, max_tokens=1).stats.cached_tokens)
            routes.append(cached)
    assert routes[0] == routes[1]


def test_past_its_budget_the_cache_forgets_the_oldest_conversation(small):
    def cached(name):
        return ds4mlx.generate(engine, [*text(name, 40), 7], max_tokens=1).stats.cached_tokens

    with ds4mlx.load(small) as engine:
        prefixes = engine._executor.prefix_cache
        cached("first")
        prefixes.budget = prefixes._entries[0].state.nbytes * 3 // 2  # room for one besides the latest
        cached("second")
        cached("third")
        held = [prefixes.lookup((*text(name, 40), 7), CacheScope(), False) for name in ("first", "second", "third")]
        assert held == [0, 40, 40]

"""Who runs when, and whom a failure reaches."""

import pytest

import ds4mlx
from ds4mlx.engine.scheduling import scheduler


def limit_tokens(stepper, count):
    stepper.scheduler.limits = stepper.scheduler.limits._replace(cache_bytes=count)
    stepper.scheduler._bytes = lambda request: request.length


@pytest.mark.slow
def test_eight_replies_share_each_step_and_the_ninth_waits(stepper):
    callers = [stepper.add([20 + n], max_tokens=40) for n in range(9)]
    stepper.run()
    assert max(map(len, stepper.batches)) == 8
    assert len(stepper.batches) < 40 * 9 / 3
    assert stepper.ended[-1] is callers[-1]


def test_a_short_request_finishes_before_a_long_reply(stepper):
    long = stepper.add([5, 6], max_tokens=60)
    stepper.step(10)
    short = stepper.add(range(20, 30))
    stepper.run()
    assert stepper.ended == [short, long]


def test_a_short_request_passes_one_long_prefill_and_another_that_waits_for_it(stepper):
    first = stepper.add([20, 21] * 200, max_tokens=1)
    second = stepper.add([22, 23] * 200, max_tokens=1)
    stepper.step(3)
    assert stepper.scheduler.waiting == [second.request]
    short = stepper.add(range(20, 30))
    stepper.run()
    assert stepper.ended == [short, first, second]


def test_a_reply_goes_on_during_a_long_prefill(stepper):
    reply = stepper.add([5, 6], max_tokens=1000)
    stepper.step(5)
    before = len(reply.tokens)
    long = stepper.add([20, 21] * 150, max_tokens=1)
    while long in stepper.open:
        stepper.step()
    assert len(reply.tokens) - before >= 5


def test_a_request_that_does_not_fit_now_waits_and_one_that_never_can_is_refused(stepper):
    limit_tokens(stepper, 50)
    callers = [stepper.add([20 + n] * 15, max_tokens=3) for n in range(4)]
    stepper.run()
    assert max(map(len, stepper.batches)) <= 3
    assert [len(caller.tokens) for caller in callers] == [3] * 4
    with pytest.raises(ds4mlx.ContextError, match="no room"):
        stepper.add([5] * stepper.engine.context)


@pytest.mark.slow
def test_small_requests_pass_one_that_waits_for_memory_but_not_for_ever(stepper):
    limit_tokens(stepper, 100)
    long = stepper.add([5] * 10, max_tokens=60)
    large = stepper.add([6] * 95, max_tokens=1)
    small = [stepper.add([20 + n], max_tokens=1) for n in range(10)]
    stepper.run()
    order = stepper.ended.index
    assert max(map(order, small[:8])) < order(long) < min(order(large), *map(order, small[8:]))


def test_a_cache_counts_by_what_it_holds(stepper):
    caller = stepper.add([20, 21] * 50, max_tokens=30)
    while len(caller.tokens) < 10:
        stepper.step()
    assert stepper.scheduler.cache_bytes == pytest.approx(caller.session.nbytes, rel=0.15)


def test_replies_that_outgrow_the_budget_together_all_finish(stepper):
    limit_tokens(stepper, 24)
    callers = [stepper.add([20 + n], max_tokens=20) for n in range(3)]
    stepper.run()
    assert [len(caller.tokens) for caller in callers] == [20] * 3
    assert len(stepper.batches[-1]) == 1 < max(map(len, stepper.batches))


@pytest.mark.parametrize("where", ["sampler", "model"])
def test_of_four_replies_only_the_one_that_raises_fails(stepper, monkeypatch, where):
    expected = [stepper.alone([20 + n], max_tokens=12).tokens for n in range(4)]
    callers = [stepper.add([20 + n], max_tokens=12) for n in range(4)]
    stepper.step(7)
    victim = callers[1].request
    step = stepper.engine.runner.step

    def failing(segments, *_):
        if where == "sampler" or any(segment.cache is victim.sequence.cache for segment in segments):
            raise ValueError("planted")
        return step(segments)

    monkeypatch.setattr(
        *((victim.sampler, "choose") if where == "sampler" else (stepper.engine.runner, "step")), failing
    )
    stepper.run()
    assert [str(caller.error) for caller in callers] == ["None", "planted", "None", "None"]
    assert [caller.tokens for caller in callers if not caller.error] == [expected[0], *expected[2:]]
    assert stepper.alone([21], max_tokens=12).tokens == expected[1]


def test_if_the_scheduler_itself_fails_every_caller_hears(engine, monkeypatch):
    streams = [ds4mlx.stream_generate(engine, [20 + n]) for n in range(3)]
    for stream in streams:
        next(stream)
    monkeypatch.setattr(scheduler.Scheduler, "_admit", lambda self: 1 / 0)
    for stream in *streams, ds4mlx.stream_generate(engine, [5]):
        with pytest.raises(ZeroDivisionError):
            list(stream)
    assert isinstance(engine.failure, ZeroDivisionError)


@pytest.mark.parametrize("count", [0, 9, 2.0, True, "4"])
def test_max_sequences_is_from_1_to_8(small, count):
    with pytest.raises(ds4mlx.InputError, match="max_sequences"):
        ds4mlx.load(small, max_sequences=count)

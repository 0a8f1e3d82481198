"""Who runs when, and whom a failure reaches. The model is a script, and the clock is fake."""

from contextlib import ExitStack
from itertools import count, repeat

import pytest

import ds4mlx
from ds4mlx.engine.scheduler import Scheduler
from ds4mlx.metal.errors import GPUBanned
from tests.support.scripted import END, ScriptedEngine
from tests.support.stepping import Stepper

KILLED = "[METAL] Command buffer execution failed: Impacting Interactivity"
BANNED = (
    "[METAL] Command buffer execution failed: Ignored (00000004:kIOGPUCommandBufferCallbackErrorSubmissionsIgnored)"
)


@pytest.fixture
def start(small):
    def start(chunk=16, **limits):
        engine = stack.enter_context(ScriptedEngine(small, chunk=chunk, **limits))
        engine.script = lambda _: repeat(30)
        return Stepper(engine)

    with ExitStack() as stack:
        yield start


@pytest.fixture
def stepper(start):
    return start()


def prefills(stepper):
    """The chunks that have been prefilled, once for all their layers."""
    return list(dict.fromkeys(chunk for kind, chunk in stepper.engine.executor.log if kind == "prefill"))


def fail_prefills(stepper, message, when=lambda chunk: True):
    def fail(kind, chunk):
        if kind == "prefill" and when(chunk):
            raise RuntimeError(message)

    stepper.engine.executor.fail = fail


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


def test_a_late_prompt_gets_half_of_the_time_however_long_replies_have_run(stepper):
    reply = stepper.add([5, 6], max_tokens=1000)
    stepper.step(200)
    before = len(reply.tokens)
    stepper.add([20, 21] * 200, max_tokens=1)
    stepper.step(40)
    assert 18 <= len(reply.tokens) - before <= 22


def test_a_request_that_does_not_fit_now_waits_and_one_that_never_can_is_refused(start):
    stepper = start(cache_bytes=3 * 1024 + 10)
    callers = [stepper.add([20 + n] * 15, max_tokens=30) for n in range(2)]
    large = stepper.add([7] * 3100, max_tokens=1)
    stepper.run()
    assert stepper.ended == [*callers, large]
    assert all(large.request.sequence not in batch or len(batch) == 1 for batch in stepper.batches)
    with pytest.raises(ds4mlx.ContextError, match="no room"):
        stepper.add([5] * stepper.engine.plan.context)


def test_small_requests_pass_one_that_waits_for_memory_but_not_for_ever(start):
    stepper = start(cache_bytes=4000, chunk=4096)
    long = stepper.add([5] * 10, max_tokens=60)
    stepper.step(8)
    large = stepper.add([6] * 3900, max_tokens=1)
    small = [stepper.add([20 + n], max_tokens=1) for n in range(10)]
    stepper.run()
    order = stepper.ended.index
    assert max(map(order, small[:8])) < order(long) < min(order(large), *map(order, small[8:]))


def test_replies_that_outgrow_the_budget_together_all_finish(start):
    stepper = start(cache_bytes=2100, chunk=4096)
    callers = [stepper.add([20 + n] * 1000, max_tokens=60) for n in range(2)]
    stepper.run()
    assert [len(caller.tokens) for caller in callers] == [60] * 2
    assert len(stepper.batches[-1]) == 1 < max(map(len, stepper.batches))


def test_a_stream_that_nobody_reads_stops_counting_against_the_budget(start):
    stepper = start(cache_bytes=1500)
    unread = stepper.add([5, 6], max_tokens=100)
    stepper.open.remove(unread)
    stepper.step(30)
    other = stepper.add([7] * 1000, max_tokens=1)
    assert not stepper.step() and stepper.scheduler.waiting == [other.request]
    stepper.engine.clock.now += 2
    stepper.run()
    assert other.tokens == [30]


def test_a_cache_counts_by_what_it_holds(small):
    with ds4mlx.load(small, prefill_chunk=16) as engine:
        stepper = Stepper(engine)
        caller = stepper.add([20, 21] * 50, max_tokens=30)
        while len(caller.tokens) < 10:
            stepper.step()
        assert stepper.scheduler.cache_bytes == pytest.approx(caller.session.nbytes, rel=0.15)


@pytest.mark.parametrize("where", ["sampler", "model"])
def test_of_four_replies_only_the_one_that_raises_fails(stepper, where):
    callers = [stepper.add([20 + n], max_tokens=12) for n in range(4)]
    stepper.step(7)
    victim = callers[1].request

    def fail(kind, sequences):
        if victim.sequence in sequences:
            raise ValueError("planted")

    if where == "sampler":
        stepper.engine.executor.samples = True
        victim.sampler.choose = lambda *_: fail("step", [victim.sequence])
    else:
        stepper.engine.executor.fail = fail
    stepper.run()
    assert [str(caller.error) for caller in callers] == ["None", "planted", "None", "None"]
    assert [len(caller.tokens) for caller in callers if not caller.error] == [12] * 3


def test_if_the_scheduler_itself_fails_every_caller_hears(small, monkeypatch):
    with ScriptedEngine(small) as engine:
        engine.script = lambda _: repeat(30)
        streams = [ds4mlx.stream_generate(engine, [20 + n]) for n in range(3)]
        monkeypatch.setattr(Scheduler, "_admit", lambda self: 1 / 0)
        for stream in streams:
            with pytest.raises(ZeroDivisionError):
                list(stream)
        with pytest.raises(ZeroDivisionError):
            ds4mlx.generate(engine, [5])
        assert isinstance(engine.status.failure, ZeroDivisionError)


# Killed command buffers


def test_a_killed_prefill_is_tried_once_more_at_half_the_size_that_failed(start):
    stepper = start(chunk=4096)
    fail_prefills(stepper, KILLED, when=lambda chunk: len(chunk) > 600)
    assert stepper.alone([5] * 1001).error is None
    assert list(map(len, prefills(stepper))) == [1000, 500, 500]


@pytest.mark.parametrize("length", [20, 3000])
def test_a_prompt_whose_work_is_always_killed_is_submitted_twice(start, length):
    stepper = start(chunk=4096)
    fail_prefills(stepper, KILLED)
    assert isinstance(stepper.alone([5] * length).error, ds4mlx.ResourceError)
    assert len(stepper.engine.executor.log) == 2 and stepper.engine.status.failure is None


def kill_steps(engine, numbers):
    steps = count()

    def fail(kind, _):
        if kind == "step" and next(steps) in numbers:
            raise RuntimeError(KILLED)

    engine.executor.fail = fail


@pytest.mark.parametrize("killed", [0, 3])
def test_a_killed_step_changes_no_event_of_its_reply(small, killed):
    def events():
        return list(engine.session(shared=False).stream_generate("Hi", prompt_logprobs=0))

    with ScriptedEngine(small) as engine:
        expected = events()
        kill_steps(engine, [killed])
        assert events() == expected


def test_the_replies_of_a_killed_step_are_recomputed_ahead_of_waiting_requests(start):
    stepper = start(max_sequences=2, chunk=4096)
    callers = [stepper.add([20 + n] * 10, max_tokens=30) for n in range(3)]
    kill_steps(stepper.engine, [15])
    stepper.run()
    assert [len(caller.tokens) for caller in callers] == [30] * 3 and stepper.ended[-1] is callers[2]


def test_a_reply_whose_steps_are_always_killed_is_tried_twice(stepper):
    kill_steps(stepper.engine, range(3, 100))
    caller = stepper.alone([5, 6], max_tokens=10)
    assert isinstance(caller.error, ds4mlx.ResourceError) and caller.tokens == [30] * 3
    assert len(stepper.batches) == 3 + 2


@pytest.mark.parametrize("steps_later", [0, 2])
def test_a_reply_that_is_cancelled_before_it_is_recomputed_keeps_what_was_read(stepper, steps_later):
    kill_steps(stepper.engine, [5])
    caller = stepper.add([5, 6], max_tokens=10)
    while not caller.tokens:
        stepper.step()
    stepper.open.clear()
    while len(stepper.batches) < 6:
        stepper.step()
    stepper.step(steps_later)
    assert caller.session.tokens == [5, 6, 30]
    caller.stream.cancel()
    assert caller.session.tokens == [5, 6, 30] and not stepper.step()


def test_the_chunk_grows_back_and_more_slowly_after_each_kill(start):
    stepper = start(chunk=1024)
    runner = stepper.engine.executor.runner
    fail_prefills(stepper, KILLED, when=lambda chunk: len(chunk) > 600)
    waits = []
    for _ in range(2):
        stepper.alone([5] * 2000)
        waits.append(1)
        while runner.chunk == 512:
            stepper.alone([6] * 10)
            waits[-1] += 1
    assert waits == [4, 16] and runner.chunk == 1024


def test_a_ban_ends_the_engine(small):
    with ScriptedEngine(small) as engine:
        fail_prefills(Stepper(engine), BANNED)
        del engine._thread.scheduler.step
        for _ in range(2):
            with pytest.raises(GPUBanned):
                ds4mlx.generate(engine, "Hello")
        assert isinstance(engine.status.failure, GPUBanned) and len(engine.executor.log) == 1


# Seeded and greedy requests resume only from prefilled state

FIRST = list(range(20, 60))
SECOND = [*FIRST, *[30] * 20, 7, 8]


def idle(stepper):
    stepper.engine.clock.now += 2
    while stepper.step():
        pass


@pytest.mark.parametrize(
    ("options", "cached"),
    [
        ({"seed": None}, 59),
        ({"seed": 1}, 39),
        *(({"seed": None} | greedy, 39) for greedy in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1})),
    ],
)
@pytest.mark.parametrize("same_session", [False, True])
def test_only_a_reply_that_need_not_repeat_uses_decoded_rows(stepper, options, cached, same_session):
    session = stepper.alone(FIRST, 20, shared=True).session
    second = stepper.alone(SECOND, shared=True, session=session if same_session else None, **options)
    assert second.stats.cached_tokens == cached


def test_decoded_rows_spoil_whatever_is_prefilled_after_them(stepper):
    stepper.alone(FIRST, 20, shared=True)
    stepper.alone(SECOND, 1, shared=True, seed=None)
    assert stepper.alone([*SECOND, 30, 9], shared=True).stats.cached_tokens == 39


def test_a_seeded_reply_is_prefilled_while_the_engine_is_idle(stepper):
    stepper.alone(FIRST, 20, shared=True)
    assert not stepper.step()
    idle(stepper)
    assert stepper.alone(SECOND, shared=True).stats.cached_tokens == 59
    assert stepper.alone(FIRST, shared=True).stats.cached_tokens == 39


def test_that_work_gives_way_at_once_and_is_not_lost(stepper):
    stepper.alone(FIRST, 20, shared=True)
    stepper.engine.clock.now += 2
    while range(55, 59) not in prefills(stepper):
        stepper.step()
    stepper.engine.executor.log.clear()
    stepper.alone([9] * 5, shared=True)
    assert prefills(stepper) == [range(4)]
    assert stepper.alone(SECOND, shared=True).stats.cached_tokens == 55


def test_idle_work_that_macos_kills_is_not_tried_again(stepper):
    stepper.alone(FIRST, 20, shared=True)
    stepper.engine.executor.log.clear()
    fail_prefills(stepper, KILLED)
    idle(stepper)
    assert len(stepper.engine.executor.log) == 1


def test_an_unshared_session_gets_no_idle_work_and_prefills_its_reply_with_the_next_turn(stepper):
    session = stepper.alone(FIRST, 20).session
    idle(stepper)
    assert stepper.alone(SECOND, session=session).stats.cached_tokens == 39


@pytest.mark.parametrize(("prompt", "options"), [(FIRST, {"seed": None}), ("Hi", {"think": True})])
def test_no_idle_work_follows_an_unseeded_reply_or_one_whose_reasoning_will_be_dropped(stepper, prompt, options):
    stepper.engine.script = f"Hm, well.</think>Hello there.{END}"
    stepper.alone(prompt, 50, shared=True, **options)
    stepper.engine.executor.log.clear()
    idle(stepper)
    assert not stepper.engine.executor.log

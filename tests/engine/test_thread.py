"""An engine, called from many threads and left in any state."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice

import pytest

import ds4mlx
from tests.support.stepping import read_tokens


def on_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@pytest.fixture
def engine(small):
    with ds4mlx.load(small, prefill_chunk=16) as engine:
        yield engine


def tokens(session, prompt, max_tokens=None):
    """A reply's token ids, read one at a time."""
    stream = session.stream_generate(prompt, seed=0, max_tokens=max_tokens, ignore_eos=True)
    return read_tokens(stream)


def test_loading_and_each_event_may_have_a_thread_of_their_own(small, engine):
    with on_a_new_thread(ds4mlx.load, small) as other:
        stream = tokens(other.session(), [5, 6], 6)
        assert [on_a_new_thread(next, stream) for _ in range(6)] == list(tokens(engine.session(), [5, 6], 6))


@pytest.mark.slow
def test_four_threads_on_streamed_experts_get_the_right_replies(small, engine):
    def reply(engine, number):
        return list(tokens(engine.session(shared=False), [20 + number % 6] * (1 + 4 * (number % 6)), 4))

    expected = [reply(engine, number) for number in range(6)]
    with ds4mlx.load(small, expert_slots=8, prefill_chunk=16) as streamed, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda number: reply(streamed, number), range(24))) == expected * 4


def test_of_two_threads_on_one_session_each_gets_its_own_reply_or_an_error(engine):
    prompts = [list(range(20, 30)), list(range(40, 55))]
    options = {"max_tokens": 4, "temperature": 0, "draft": False}
    expected = [engine.session(shared=False).generate(prompt, **options).token_ids for prompt in prompts]

    def ask(session, barrier, prompt):
        barrier.wait()
        with suppress(ds4mlx.InputError):
            return session.generate(prompt, **options).token_ids

    for _ in range(3):
        (session := engine.session(shared=False)).generate([5, 6], max_tokens=1)
        with ThreadPoolExecutor(2) as threads:
            replies = list(threads.map(partial(ask, session, threading.Barrier(2)), prompts))
        assert any(replies) and all(reply in (None, right) for reply, right in zip(replies, expected, strict=True))


@pytest.mark.slow
def test_one_thread_reads_twelve_streams_in_turn(engine):
    streams = [tokens(engine.session(), [20 + number % 2], 24) for number in range(12)]
    replies = list(zip(*zip(*streams, strict=True), strict=True))
    assert replies == [tuple(tokens(engine.session(), [20 + number], 24)) for number in range(2)] * 6


@pytest.mark.parametrize("taken", [1, 2, 11])
def test_a_dropped_stream_is_cancelled_and_its_session_holds_what_was_read(engine, taken):
    session = engine.session(shared=False)
    read = list(islice(tokens(session, [5, 6]), taken))
    assert session.tokens == [5, 6, *read]
    assert (engine.status.running, engine.status.waiting) == (0, 0)
    rest = list(tokens(session, session.tokens, 3))
    assert read + rest == list(tokens(engine.session(shared=False), [5, 6], taken + 3))


def test_an_engine_that_is_dropped_frees_its_weights_and_its_thread(small):
    before = set(threading.enumerate())
    engine = ds4mlx.load(small)
    ds4mlx.generate(engine, [5], max_tokens=2)
    (thread,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "ds4mlx-engine")
    runner = weakref.ref(engine._executor.runner)
    del engine
    gc.collect()
    thread.join(30)
    gc.collect()
    assert not thread.is_alive() and runner() is None


_LEFT_RUNNING = """
import sys, threading, ds4mlx
engine = ds4mlx.load(sys.argv[1])
started = threading.Event()
def generate():
    for _ in ds4mlx.stream_generate(engine, [5, 6], ignore_eos=True):
        started.set()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [
        "ds4mlx.generate(engine, [5], max_tokens=2)",
        "stream = ds4mlx.stream_generate(engine, [5], ignore_eos=True); next(stream); next(stream)",
        "threading.Thread(target=generate, daemon=True).start(); started.wait()",
        "threading.Thread(target=ds4mlx.generate, args=(engine, [5]), kwargs={'max_tokens': 20}).start()",
    ],
    ids=["idle", "half read", "daemon thread", "a thread that outlives the main one"],
)
def test_a_script_that_never_closes_its_engine_exits_cleanly(small, ending):
    result = subprocess.run([sys.executable, "-c", _LEFT_RUNNING + ending, small], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")


def test_generate_batch_gives_each_prompts_own_reply_in_order(engine):
    prompts = [[20 + number] * (1 + number) for number in range(10)]
    replies = ds4mlx.generate_batch(engine, iter(prompts), seed=3, max_tokens=3)
    engine._executor.prefix_cache.clear()
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.token_ids == ds4mlx.generate(engine, prompt, seed=3, max_tokens=3).token_ids


def test_generate_batch_names_a_bad_prompt_and_leaves_nothing_running(engine):
    with pytest.raises(ds4mlx.InputError, match=r"prompts\[0\]"):
        ds4mlx.generate_batch(engine, [[-5], [6], [7]])
    assert (engine.status.running, engine.status.waiting) == (0, 0)
    with pytest.raises(ds4mlx.InputError, match="list of prompts"):
        ds4mlx.generate_batch(engine, "Hello")
    assert ds4mlx.generate_batch(engine, []) == []

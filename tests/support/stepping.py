"""An engine's scheduler, stepped by the test itself, so that what runs beside what does not depend on timing."""

import itertools
import time
from contextlib import closing

from ds4mlx.engine.request import Signal, Token
from ds4mlx.outputs import Done


def read_tokens(stream):
    """Yields each token id as it is read. A stream's own events may hold several tokens, or a part of one."""
    with closing(stream):
        while (output := stream.request.outputs.wait()) is not Signal.FINISHED:
            stream._process(output)
            if isinstance(output, Token):
                yield output.id


class Caller:
    """One reply, and what has been read of it."""

    def __init__(self, session, stream):
        self.session = session
        self.stream = stream
        self.request = stream.request
        self.stats = stream.stats
        self.error = None

    @property
    def tokens(self):
        return self.stream._token_ids


class Stepper:
    def __init__(self, engine):
        self.engine = engine
        self.scheduler = engine._thread.scheduler
        self.open = []
        self.ended = []
        self.batches = []
        self.scheduler.step = lambda: False  # for the engine thread
        if self.scheduler._clock is time.monotonic:  # it shares the steps by their times, so make those repeatable
            self.scheduler._clock = itertools.count(0, 2**-10).__next__
            self.scheduler._idle_since = 0
        executor = self.scheduler.executor
        step = type(executor).step
        executor.step = lambda batch: self.batches.append([s for s, _ in batch]) or step(executor, batch)

    def add(self, prompt, max_tokens=4, *, shared=False, session=None, **options):
        session = session or self.engine.session(shared=shared)
        options = {"max_tokens": max_tokens, "seed": 0, "draft": False, "ignore_eos": True} | options
        caller = Caller(session, session.stream_generate(prompt, **options))
        self.open.append(caller)
        return caller

    def step(self, count=1):
        """Each step is followed by every caller reading all that it can. Returns whether the last found work."""
        found = False
        for _ in range(count):
            found = self.engine.apply(lambda _: type(self.scheduler).step(self.scheduler))
            for caller in list(self.open):
                self._read(caller)
        return found

    def run(self):
        for _ in range(20_000):
            if not self.open:
                return
            self.step()
        raise AssertionError("The scheduler makes no progress.")

    def alone(self, *arguments, **options):
        assert not self.open
        caller = self.add(*arguments, **options)
        self.run()
        return caller

    def close(self, caller):
        caller.stream.cancel()
        self.engine.apply(lambda _: None)
        self.open.remove(caller)
        self.ended.append(caller)

    def _read(self, caller):
        try:
            while (event := caller.stream.poll(lambda: None)) and not isinstance(event, Done):
                pass
        except Exception as error:
            caller.error = error
        self.engine.apply(lambda _: None)
        if caller.request not in [*self.scheduler.waiting, *self.scheduler.running]:
            self.close(caller)

"""An engine's scheduler, stepped by the test itself, so that what runs beside what does not depend on timing."""

from ds4mlx.engine.events import Stats
from ds4mlx.engine.scheduling.request import Token
from ds4mlx.engine.session import Session
from ds4mlx.sampling import SamplingParams


class Caller:
    """One reply, and what has been read of it."""

    def __init__(self, session, ids, max_tokens, draft, sampling, images):
        self.session = session
        self.stats = Stats()
        session.decode(ids, SamplingParams(**sampling), self.stats, images=images, max_tokens=max_tokens, draft=draft)
        self.request = session._request
        self.tokens = []
        self.error = None


class Stepper:
    def __init__(self, engine):
        engine.thread.stepping = False
        self.engine = engine
        self.scheduler = engine.thread.scheduler
        self.open = []
        self.ended = []
        self.batches = []
        executor = self.scheduler.executor
        step = type(executor).step
        executor.step = lambda batch: self.batches.append([s for s, _ in batch]) or step(executor, batch)

    def add(self, ids, max_tokens=4, *, draft=False, shared=False, session=None, images=None, **sampling):
        session = session or Session(self.engine, shared)
        caller = Caller(session, list(ids), max_tokens, draft, {"seed": 0} | sampling, images)
        self.engine.thread.call(self.scheduler.add, caller.request)
        self.open.append(caller)
        return caller

    def step(self, count=1):
        """Each step is followed by every caller reading all that it can."""
        for _ in range(count):
            self.engine.thread.call(self.scheduler.step)
            for caller in list(self.open):
                self._read(caller)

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
        self.engine.thread.call(self.scheduler.finish, caller.request)
        self.open.remove(caller)
        self.ended.append(caller)

    def _read(self, caller):
        while caller.request.has_output:
            try:
                output = caller.request.read()
            except Exception as error:
                caller.error = error
                output = None
            if output is None:
                return self.close(caller)
            if isinstance(output, Token):
                caller.tokens.append(output.id)
        return None

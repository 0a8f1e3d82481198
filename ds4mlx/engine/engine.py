"""The engine that `load` returns: a model, and the one way to ask it for a reply."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, TypeVar

import mlx.core as mx

from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.engine.executor import Executor
from ds4mlx.engine.memory.plan import Plan
from ds4mlx.engine.output_processor import RequestStream
from ds4mlx.engine.request import GenerationRequest, PrefillRequest
from ds4mlx.engine.sequence import Sequence
from ds4mlx.engine.session import Session
from ds4mlx.engine.store.prefix_cache import CacheScope
from ds4mlx.engine.store.session_file import SessionFiles
from ds4mlx.engine.thread import EngineThread
from ds4mlx.errors import InputError
from ds4mlx.files import PathLike, as_path
from ds4mlx.grammar import reply_grammar
from ds4mlx.options import GenerationOptions
from ds4mlx.outputs import Status
from ds4mlx.sampling import Sampler
from ds4mlx.streams import OptionsLike, PromptLike
from ds4mlx.text.prompt import InputProcessor, Prompt

R = TypeVar("R")


class Engine:
    """A loaded model. Any number of threads may call it at once, and their replies run as one batch.

    `resources` holds what `load` opened for it, and is released when it closes.
    """

    def __init__(
        self,
        name: str,
        checkpoint: Checkpoint,
        plan: Plan,
        inputs: InputProcessor,
        thread: EngineThread,
        files: SessionFiles,
        resources: ExitStack,
    ) -> None:
        self.name = name
        self.checkpoint = checkpoint
        self.plan = plan
        self.inputs = inputs
        self.tokenizer = inputs.tokenizer
        self._thread = thread
        self._executor = thread.scheduler.executor
        self._files = files
        self._resources = resources
        weakref.finalize(self, _release, thread).atexit = False

    @property
    def status(self) -> Status:
        scheduler = self._thread.scheduler
        limits = scheduler.limits
        usage = 0.0 if scheduler.failure else scheduler.cache_bytes / limits.cache_bytes
        running, waiting = len(scheduler.running), len(scheduler.waiting)
        return Status(self.plan.context, limits.sequences, running, waiting, usage, scheduler.failure)

    def submit(
        self,
        prompt: PromptLike | Prompt,
        options: OptionsLike,
        *,
        prefill_only: bool = False,
        call_deltas: bool = False,
        sequence: Sequence | None = None,
        shared: bool = True,
    ) -> RequestStream:
        """Check a request, hand it to the scheduler, and return the stream of its reply. Every generation starts here.

        It does not wait for the engine thread, so an event loop may call it while other requests run.
        With `prefill_only` the reply has no tokens, and with `call_deltas` the stream has ToolCallDelta events.
        A session passes its own `sequence`. Unless `shared`, the prefix cache is neither read nor written.
        """
        with self._thread.validating():
            options = GenerationOptions.of(options)
            if not isinstance(prompt, Prompt):
                prompt = self.inputs.encode(prompt, options, limit=self.plan.context)
            length = len(prompt.ids)
            self.inputs.check_room(length + 1, f"The prompt of {length:,} tokens leaves no room for a reply")
            if prompt.images and options.prompt_logprobs is not None:
                raise InputError("An image has no log probability. Leave out prompt_logprobs, or the image.")
            grammar = reply_grammar(self.tokenizer, prompt, options)
            sampler = Sampler(options, self.tokenizer.size, prompt.ids, grammar, self.tokenizer.eos_id)
        if options.cache_salt is not None:
            prompt = prompt.salted(options.cache_salt)
        sequence = sequence or self._executor.new_sequence()
        scope = CacheScope(options.cache_salt, options.cache_tag) if shared else None
        if prefill_only:
            request = PrefillRequest(sequence, prompt, options, scope)
        else:
            limit = min(length + (options.max_tokens or self.plan.context), self.plan.context)
            request = GenerationRequest(sequence, prompt, options, scope, sampler, limit)
        stream = RequestStream(request, self, self._thread, call_deltas)
        self._thread.add(request)
        return stream

    def count_tokens(self, prompt: PromptLike, **options: Any) -> int:
        """How much of the context a prompt takes, with the chat template. The options are those of `generate`."""
        return len(self.inputs.encode(prompt, GenerationOptions.of(options)).ids)

    def session(self, *, shared: bool = True) -> Session:
        """A new, empty sequence. Unless `shared`, it neither draws on the prefix cache nor adds to it."""
        self._thread.check_open()
        sequence = self._executor.new_sequence()
        return Session(sequence, partial(self.submit, shared=shared), self._thread, self.inputs, self._files)

    def restore(self, path: PathLike, *, shared: bool = True) -> Session:
        """The session that `Session.save` wrote. If that was with another model, its next call prefills it again."""
        session = self.session(shared=shared)
        session.load_state(*self._files.read(as_path(path)))
        return session

    def apply(self, function: Callable[[Executor], R]) -> R:
        """Run a function of the executor on the engine thread, between two steps. Tools reach the model this way."""

        def run() -> R:
            self._thread.check_open()
            return function(self._executor)

        return self._thread.call(run)

    def close(self) -> None:
        """Free the weights and stop the threads. Open streams end. Sessions keep their tokens, but can run no more."""
        if not self._thread.closed:
            self._thread.close()
            self._resources.close()
            mx.clear_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _release(thread: EngineThread) -> None:
    """End the threads of an engine that was dropped and not closed, which frees its weights."""
    if experts := thread.scheduler.executor.expert_caches:
        thread.post(experts.loader.close)  # not here, as the garbage collector may be on one of the loader's threads
    thread.release()

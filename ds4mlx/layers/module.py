"""The base class of every layer, and the decorator that compiles a layer's method for decoding."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import mlx.core as mx
import mlx.nn as nn

from ds4mlx.metal.dispatch import Ops

Method = TypeVar("Method", bound=Callable[..., Any])

_MAX_TRACES = 256  # of one method: MLX searches them one by one at each call

if TYPE_CHECKING:

    class _Base:
        """`nn.Module` as mypy should see it. The real one has `__getattr__`, which would let any misspelling pass."""

        def parameters(self) -> dict[str, Any]: ...

else:

    class _Base(nn.Module):
        """An `nn.Module` whose children are plain attributes too. Its own lookup raises and catches an exception."""

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            self.__dict__[name] = value


class Module(_Base):
    """A layer for inference, whose weights are fixed when it is built.

    `parameters()` lists the arrays of its linear layers, embeddings, norms and attention sinks, for reading. It is not
    the whole model: routed experts, Engram's tables, the hyper-connections and the Markov head are held apart.
    """

    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self.ops = ops

    def update(self, parameters: dict[str, Any], strict: bool = True) -> NoReturn:
        """Refused, because compiled traces hold the weights as constants and would go on using the old ones."""
        raise TypeError("A ds4mlx layer's weights cannot be replaced. Load a checkpoint that holds the new ones.")


def compiled_for_decode(method: Method) -> Method:
    """Run a `Module`'s method through `mx.compile` in decode steps on a GPU, so that its launches need no Python.

    The method must be a pure function of positional arguments, each an array, a tuple of arrays or None. The first has
    one row for each token. Every call with one token count must use the same kernels, and each new shape is traced.
    """

    def bind(module: Module) -> Callable[..., Any]:
        function = partial(method, weakref.proxy(module))  # a cycle would keep the weights after the engine closes
        return _compiled(function, module.ops) if mx.default_device() == mx.gpu else function

    return cached_property(bind)  # type: ignore[return-value]


class _Traces(threading.local):
    """One thread's compiled function. MLX keeps traces by thread, and frees only those of a function's last caller."""

    function: Callable[..., Any]
    dropped = -1  # how many kernels had been dropped when it was compiled


def _compiled(function: Callable[..., Any], ops: Ops) -> Callable[..., Any]:
    checked: set[int] = set()
    traces = _Traces()
    count = 0

    def trace(*args: Any) -> Any:
        nonlocal count
        count += 1
        return function(*args)

    def call(*args: Any) -> Any:
        nonlocal count
        if ops.is_prefill(args[0]) or ops.collected is not None:
            return function(*args)
        tokens = len(args[0])
        if tokens not in checked:  # a kernel's self-check evaluates, which it cannot do while it is traced
            function(*args)
            checked.add(tokens)
        if traces.dropped != len(ops.dropped) or count >= _MAX_TRACES:  # an old trace may hold a dropped kernel
            traces.function = mx.compile(partial(trace))  # MLX tells functions apart by address
            traces.dropped = len(ops.dropped)
            count = 0
        try:
            return traces.function(*args)
        except BaseException:  # such as Ctrl-C: MLX would take the unfinished trace for a whole one
            traces.dropped = -1
            raise

    return call

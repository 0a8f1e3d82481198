"""What keeps the host's share of a step small. Neither changes what a layer computes."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.metal.dispatch import Ops

Method = TypeVar("Method", bound=Callable[..., Any])


class Module(nn.Module):
    """Its parts are plain attributes too. `nn.Module` finds them by way of an exception, a thousand times a step."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self.__dict__[name] = value


def compiled_for_decode(method: Method) -> Method:
    """In a step on a GPU, MLX records this method's launches once for each row count, and repeats them without Python.

    So all that varies must arrive as arrays, whose shapes follow from the first one's length. The module needs `ops`.
    """

    def bind(module: Module) -> Callable[..., Any]:
        function = partial(method, weakref.proxy(module))  # a cycle would keep the weights after the engine closes
        on_gpu = mx.default_device() == mx.gpu and module.ops.kernels != "ops"
        return _replaying(function, module.ops) if on_gpu else function

    return cached_property(bind)  # type: ignore[return-value]


def _replaying(function: Callable[..., Any], ops: Ops) -> Callable[..., Any]:
    checked: set[int] = set()
    local = threading.local()  # MLX keeps recordings by thread, and frees only those of a function's last caller

    def call(*args: Any) -> Any:
        if (rows := len(args[0])) > MAX_DECODE_TOKENS:
            return function(*args)
        if rows not in checked:  # a kernel's self-check evaluates, which it cannot do while it is recorded
            function(*args)
            checked.add(rows)
        if getattr(local, "dropped", None) != len(ops.dropped):  # an earlier recording may hold a dropped kernel
            local.replay = mx.compile(partial(function))  # MLX tells functions apart by address
            local.dropped = len(ops.dropped)
        return local.replay(*args)

    return call

"""Memoization that the clients of a server do not share.

A memoized call returns sooner, which would show one client that another has sent the same file or schema.
"""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import TypeVar

A = TypeVar("A", bound=Hashable)
R = TypeVar("R")

current_caller = ContextVar("current_caller", default="")
"""The client whose request is being served, as the server's guard names it. It is empty for the owner."""


def caller_cache(maxsize: int) -> Callable[[Callable[[A], R]], Callable[[A], R]]:
    """An `lru_cache` for a function of one argument, whose results only their own caller finds again."""

    def decorate(function: Callable[[A], R]) -> Callable[[A], R]:
        cached = lru_cache(maxsize)(lambda caller, argument: function(argument))
        return wraps(function)(lambda argument: cached(current_caller.get(), argument))

    return decorate

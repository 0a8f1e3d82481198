"""Which failures of a request are waited out, for how long, and what the user is told of the others."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import httpx2
from huggingface_hub import errors, utils

from ds4mlx.errors import CheckpointError, DownloadError

T = TypeVar("T")

PATIENCE = 120.0
"""Seconds without progress, after which the next failure is final."""

TIMEOUT = 15.0
"""Seconds of silence, after which a connection counts as dropped."""

_LONGEST_PAUSE = 10.0
_WORTH_A_NOTICE = 5.0  # seconds without progress


class TransientError(Exception):
    """A reply that was of no use, though the next may be."""


class Retrier:
    """Repeats failed requests with exponential backoff. Threads that share one also share its record of progress."""

    def __init__(self, give_up_on: tuple[type[Exception], ...] = ()) -> None:
        self.cancelled = threading.Event()
        self._give_up_on = give_up_on
        self.note_progress()

    def note_progress(self) -> None:
        self._progressed_at = time.monotonic()
        self._has_warned = False

    def call(self, request: Callable[[], T]) -> T:
        pause = 0.0
        while True:
            progressed_at = self._progressed_at
            try:
                return request()
            except (httpx2.HTTPError, TransientError) as error:
                idle = time.monotonic() - self._progressed_at
                if idle >= PATIENCE or isinstance(error, self._give_up_on) or not _is_transient(error):
                    raise
                if progressed_at != self._progressed_at:
                    pause = 0.0
                pause = min(2 * pause + 0.05, _LONGEST_PAUSE)
                wait = min(max(pause, _requested_wait(error)), PATIENCE - idle)
                if idle + wait > _WORTH_A_NOTICE and not self._has_warned:
                    self._has_warned = True
                    logging.getLogger("ds4mlx").warning("Waiting for the Hub: %s.", _reason(error))
                if self.cancelled.wait(wait):
                    raise


@contextmanager
def explained(model_id: str, failure: str, remedy: str) -> Iterator[None]:
    """Turns a failed request about a model into one of our errors. `failure` says what could not be done."""
    try:
        yield
    except errors.OfflineModeIsEnabled as error:
        raise DownloadError(
            f"{model_id} is not whole on this machine, and HF_HUB_OFFLINE forbids a download. Unset it."
        ) from error
    except errors.GatedRepoError as error:
        raise DownloadError(f"{model_id} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(
            f"There is no folder {model_id}, and no model of that name on the Hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise DownloadError(f"{model_id} has no such revision. Name a branch, a tag or a commit.") from error
    except (httpx2.HTTPError, httpx2.InvalidURL, TransientError, ValueError) as error:  # ValueError: a proxy's URL
        raise DownloadError(f"{failure}: {_reason(error)}. {remedy}") from error


def _is_transient(error: Exception) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return not isinstance(error, httpx2.UnsupportedProtocol | httpx2.TooManyRedirects)


def _requested_wait(error: Exception) -> float:
    if not isinstance(error, errors.HfHubHTTPError):
        return 0
    headers = error.response.headers
    if (limit := utils.parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds
    seconds = headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0


def _reason(error: Exception) -> str:
    if isinstance(error, errors.HfHubHTTPError):  # its own text has the URL, which may be a signed one
        detail = f" ({error.server_message.splitlines()[0]})" if error.server_message else ""
        return f"the server answered {error.response.status_code}{detail}"
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")

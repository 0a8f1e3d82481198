"""A model on the Hugging Face Hub, pinned to one commit: its listing, and its files by range requests.

Requests go through huggingface_hub's client, which knows the token, proxies and offline mode.
"""

from __future__ import annotations

import logging
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import httpx2
from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers

from ds4mlx.checkpoint import integrity
from ds4mlx.checkpoint.files import JSON_LIMIT, Files
from ds4mlx.checkpoint.shard import Shard
from ds4mlx.checkpoint.stored import Tensor
from ds4mlx.errors import CheckpointError, DownloadError
from ds4mlx.hub.names import HubModel, is_relative_name

T = TypeVar("T")

TIMEOUT = 15.0
"""Seconds of silence, after which a connection counts as dropped."""

PATIENCE = 120.0
"""Seconds without progress, after which the next failure is final. A wait that the Hub asks for does not count."""

_RATE_LIMIT_PATIENCE = 3600.0  # twelve of the Hub's windows
_LONGEST_PAUSE = 10.0
_WORTH_A_NOTICE = 5.0  # seconds without progress
_MAX_REDIRECTS = 10
_FIRST_BYTES = 1 << 19  # covers a released shard's header, so that each costs one request


class Repository(Files):
    """The files of a Hub model. Its shards can be read once they have been downloaded under `path`."""

    def __init__(self, model: HubModel, path: Path = Path()) -> None:
        self.model = model
        self.origin = model.id
        self.path = path
        self.remedy = "Tell whoever published it."
        failure = f"There is no folder {model.id}, and the Hub cannot be reached to look for such a model"
        with translate_hub_errors(model.id, failure, "Check the name, the network and any proxy."):
            # Someone who is offline from the start should hear so at once.
            retrier = Retrier(give_up_on=(httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError))
            self.commit = retrier.call(self._fetch_commit)
            self.files = retrier.call(self._fetch_listing)
        self.names = self.files.keys()
        self._shards = {name: Shard(path / name, file.size) for name, file in self.files.items()}
        self.starts: dict[str, bytes] = {}  # what `read` has fetched of each file

    def shard(self, name: str) -> Shard:
        return self._shards[name]

    def read(self, name: str, offset: int = 0, size: int = JSON_LIMIT) -> bytes:
        file = self.files[name]
        if len(self.starts.get(name, b"")) < min(file.size, offset + size):
            data = self._read_range(name, 0, min(file.size, max(offset + size, _FIRST_BYTES)))
            if len(data) == file.size and not integrity.matches(data, file.digest):
                raise DamagedDownloadError(name)
            self.starts[name] = data
        return self.starts.get(name, b"")[offset : offset + size]

    def read_tensor(self, tensor: Tensor) -> bytes:
        """One tensor, without the rest of its shard. The Hub has no hash for a range, so two reads must agree."""
        name = self.name_of(tensor.shard)
        first, second = (self._read_range(name, tensor.offset, tensor.offset + tensor.nbytes) for _ in range(2))
        if first != second:
            raise DamagedDownloadError(name)
        return first

    def headers(self, names: Sequence[str]) -> Iterator[dict[str, Tensor]]:
        with ThreadPoolExecutor(8) as threads:
            yield from threads.map(self.tensors, names)

    def _read_range(self, name: str, start: int, stop: int) -> bytes:
        with translate_hub_errors(self.origin, f"Cannot read {self.where(name)} on the Hub", "Try again later."):
            return Retrier().call(lambda: b"".join(self.files[name].stream(start, stop)))

    def _fetch_commit(self) -> str:
        return self._checked_hash(HfApi().model_info(self.model.id, revision=self.model.revision, timeout=TIMEOUT).sha)

    def _fetch_listing(self) -> dict[str, RemoteFile]:
        # `list_repo_tree` makes the same requests, but with no timeout.
        url: str | None = f"{constants.ENDPOINT}/api/models/{self.model.id}/tree/{self.commit}?recursive=true"
        entries = []
        while url:
            response = get_session().get(url, headers=_headers(httpx2.URL(url)), timeout=TIMEOUT)
            hf_raise_for_status(response)
            entries += response.json()
            url = response.links.get("next", {}).get("url")
        files = (self._file(entry) for entry in entries if entry["type"] == "file" and is_relative_name(entry["path"]))
        return {file.name: file for file in files}

    def _file(self, entry: dict[str, Any]) -> RemoteFile:
        url = hf_hub_url(self.model.id, entry["path"], revision=self.commit)
        stored = entry.get("lfs") or entry
        return RemoteFile(entry["path"], url, stored["size"], self._checked_hash(stored.get("oid")))

    def _checked_hash(self, value: object) -> str:
        """Hashes become the names of files, so nothing else may pass for one."""
        if not (isinstance(value, str) and integrity.DIGEST.fullmatch(value)):
            raise DownloadError(f"The listing of {self.origin} has {value!r} for a hash. Check HF_ENDPOINT.")
        return value


class RemoteFile:
    """A file of one commit. Any thread may stream from it."""

    def __init__(self, name: str, url: str, size: int, digest: str) -> None:
        self.name = name
        self.size = size
        self.digest = digest  # also its name among the cache's blobs
        self._url = httpx2.URL(url)
        # Where the Hub redirects us. Reusing it spares the Hub's rate limit some 16,000 requests for a release.
        self._location: httpx2.URL | None = None
        self._lock = threading.Lock()

    def stream(self, start: int, stop: int) -> Generator[bytes, None, None]:
        """One attempt at the bytes from `start` up to `stop`, which it yields as they arrive."""
        with self._lock:
            url = self._location = self._location or self._locate()
        headers = _headers(url) | {"Range": f"bytes={start}-{stop - 1}"}
        try:
            with get_session().stream("GET", url, headers=headers, timeout=TIMEOUT) as response:
                self._check(response, start, stop)
                left = stop - start
                for chunk in response.iter_raw():
                    yield chunk[:left]
                    left -= len(chunk)
                    if left < 0:
                        return
                if left:
                    raise TransientError("the reply ended early")
        except (httpx2.HTTPError, TransientError):
            if self._location is url:  # another thread may have renewed it already
                self._location = None
            raise

    def _locate(self) -> httpx2.URL:
        """Asks where the file is, with no range: the Hub may sign an address for only the range that was named."""
        url = self._url
        for _ in range(_MAX_REDIRECTS):
            response = get_session().head(url, headers=_headers(url), timeout=TIMEOUT, follow_redirects=False)
            if not response.has_redirect_location:
                hf_raise_for_status(response)
                return url
            url = url.join(response.headers["Location"])
            if not _is_hub(url):
                return url
        raise httpx2.TooManyRedirects("the Hub redirects in a circle")

    def _check(self, response: httpx2.Response, start: int, stop: int) -> None:
        is_from_storage = response.url != self._url and "X-Error-Code" not in response.headers
        if is_from_storage and response.status_code in (400, 401, 403, 404, 410):  # a signed URL has expired
            raise TransientError(f"the Hub's storage answered {response.status_code}")
        hf_raise_for_status(response)
        if response.headers.get("Content-Encoding", "identity") != "identity":
            raise TransientError("the server compressed the file, though asked not to")
        if "Content-Range" in response.headers:
            is_right_range = response.headers["Content-Range"].startswith(f"bytes {start}-")
        else:  # some mirrors send the range without saying so
            is_right_range = start == 0 or response.headers.get("Content-Length") == str(stop - start)
        if not is_right_range:
            raise TransientError("the server or a proxy ignores range requests")


def _is_hub(url: httpx2.URL) -> bool:
    hub = httpx2.URL(constants.ENDPOINT)
    return (url.scheme, url.netloc) == (hub.scheme, hub.netloc)


def _headers(url: httpx2.URL) -> dict[str, str]:
    """The token is for the Hub alone. httpx drops it likewise when it follows a redirect to another origin."""
    return build_hf_headers(token=None if _is_hub(url) else False) | {"Accept-Encoding": "identity"}


class TransientError(Exception):
    """A reply that was of no use, though the next may be."""


class DamagedDownloadError(DownloadError):
    """Bytes that are not those of the Hub's file."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} arrived damaged, and was not used. Run this again to fetch it; the other files are kept. "
            "If it recurs, suspect the proxy, the mirror or the disk."
        )


class Retrier:
    """Repeats failed requests with exponential backoff. Threads that share one also share its record of progress."""

    def __init__(self, give_up_on: tuple[type[Exception], ...] = ()) -> None:
        self.cancelled = threading.Event()
        self._give_up_on = give_up_on
        self._limited_until = 0.0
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
                if isinstance(error, self._give_up_on) or not _is_transient(error):
                    raise
                if progressed_at != self._progressed_at:
                    pause = 0.0
                pause = min(2 * pause + 0.05, _LONGEST_PAUSE)
                wait = self._wait_after(error, pause)
                if wait is None or self.cancelled.wait(wait):
                    raise

    def _wait_after(self, error: Exception, pause: float) -> float | None:
        """The seconds until the next attempt, or None to give up."""
        now = time.monotonic()
        stalled = now - self._progressed_at
        reason = _reason(error)
        if requested := _requested_wait(error):
            if stalled + requested > _RATE_LIMIT_PATIENCE:
                return None
            self._limited_until = now + requested
            wait = float(requested)
            reason += f", and asks for a pause of {requested} seconds"
        else:
            wait = min(pause, max(self._progressed_at, self._limited_until) + PATIENCE - now)
            if wait <= 0:
                return None
        if stalled + wait > _WORTH_A_NOTICE and not self._has_warned:
            self._has_warned = True
            logging.getLogger("ds4mlx").warning("Waiting for the Hub: %s.", reason)
        return wait


@contextmanager
def translate_hub_errors(model_id: str, failure: str, remedy: str) -> Iterator[None]:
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


def _requested_wait(error: Exception) -> int:
    """The seconds that a refusal states, as `RateLimit: "resolvers";r=0;t=250` or as `Retry-After: 250`, or else 0."""
    if not isinstance(error, errors.HfHubHTTPError):
        return 0
    headers = error.response.headers
    if reset := re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("RateLimit", "")):
        return int(reset[1]) + 1  # the Hub rounds down
    seconds = headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0


def _reason(error: Exception) -> str:
    if isinstance(error, errors.HfHubHTTPError):  # its own text has the URL, which may be a signed one
        detail = f" ({error.server_message.splitlines()[0]})" if error.server_message else ""
        return f"the server answered {error.response.status_code}{detail}"
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")

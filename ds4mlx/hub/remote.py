"""One file on the Hub, read by range requests on huggingface_hub's client, which knows proxies and offline mode."""

from __future__ import annotations

import hashlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx2
from huggingface_hub import utils

from ds4mlx.hub import retries
from ds4mlx.hub.retries import TransientError


class _WrongRangeError(TransientError):
    """A reply that does not start at the byte that was asked for."""


@dataclass
class RemoteFile:
    """A file of one commit. Its methods make one attempt each, and may be called from any thread."""

    name: str
    url: str
    size: int
    digest: str  # in hex; also its name among the cache's blobs
    # Where the Hub last redirected us. Reusing it spares the Hub's rate limit some 16,000 requests for a release.
    _storage_url: httpx2.URL | None = field(default=None, repr=False)

    def hashers(self) -> list[hashlib._Hash]:
        """One of these gives `digest` when fed the file: large files have a plain SHA-256, and others Git's hash."""
        git_header = b"blob %d\0" % self.size
        if len(self.digest) == 40:
            return [hashlib.sha1(git_header, usedforsecurity=False)]
        return [hashlib.sha256(), *([hashlib.sha256(git_header)] if self.size < 100_000_000 else [])]

    def honours_ranges(self) -> bool:
        """Asks for one byte and counts what comes, since some servers answer 200 either way."""
        with self._response(0, 1) as response:
            received = 0
            for chunk in response.iter_raw():
                received += len(chunk)
                if received > 1:
                    return False
        if not received:
            raise TransientError("the server sent an empty reply")
        return True

    def stream(self, start: int, stop: int) -> Generator[bytes, None, None]:
        """The bytes from `start` up to `stop`, as they arrive."""
        with self._response(start, stop) as response:
            if start and not _is_range(response, start, stop):
                raise _WrongRangeError("the server sent another range than the one asked for")
            left = stop - start
            for chunk in response.iter_raw():
                yield chunk[:left]
                left -= len(chunk)
                if left < 0:  # the server is sending the whole file
                    return
            if left:
                raise TransientError("the reply ended early")

    def read(self, start: int, stop: int) -> bytes:
        try:
            return b"".join(self.stream(start, stop))
        except _WrongRangeError:  # some servers can send a file only from its start
            return b"".join(self.stream(0, stop))[start:]

    @contextmanager
    def _response(self, start: int, stop: int) -> Iterator[httpx2.Response]:
        hub_url = httpx2.URL(self.url)
        url = self._storage_url or hub_url
        # The token is for the Hub alone. httpx drops it likewise when it follows a redirect to another origin.
        is_hub = (url.scheme, url.netloc) == (hub_url.scheme, hub_url.netloc)
        headers = utils.build_hf_headers(token=None if is_hub else False)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        try:
            with utils.get_session().stream("GET", url, headers=headers, timeout=retries.TIMEOUT) as response:
                from_storage = response.url != hub_url and "X-Error-Code" not in response.headers
                if from_storage and response.status_code in (400, 401, 403, 404, 410):  # a signed URL has expired
                    raise TransientError(f"the Hub's storage answered {response.status_code}")
                utils.hf_raise_for_status(response)
                if response.headers.get("Content-Encoding", "identity") != "identity":
                    raise TransientError("the server compressed the file, though asked not to")
                self._storage_url = response.url
                yield response
        except (httpx2.HTTPError, TransientError):
            self._storage_url = None
            raise


def _is_range(response: httpx2.Response, start: int, stop: int) -> bool:
    if content_range := response.headers.get("Content-Range"):
        return content_range.startswith(f"bytes {start}-")
    return response.headers.get("Content-Length", str(stop - start)) == str(stop - start)

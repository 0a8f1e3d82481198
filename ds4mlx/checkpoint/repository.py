"""A model on the Hugging Face Hub, pinned to one commit: the starts of its files by range request, or whole files."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, httpx, tqdm

from ds4mlx.checkpoint.files import JSON_LIMIT, Files
from ds4mlx.checkpoint.shard import Shard
from ds4mlx.checkpoint.stored import Tensor
from ds4mlx.errors import CheckpointError, DownloadError, ResourceError

_TIMEOUT = 30
_FIRST_BYTES = 1 << 19  # covers a released shard's header, so that each costs one request


class Repository(Files):
    """Its shards can be read once `download` has put them in `folder`."""

    def __init__(self, name: str, revision: str | None, folder: Path = Path()) -> None:
        self.origin = name
        with self._reaching(f"There is no folder {name}, and the Hub cannot be reached to look for such a model"):
            info = HfApi().model_info(name, revision=revision, files_metadata=True, timeout=_TIMEOUT)
        listing = [file for file in info.siblings or () if "/" not in file.rfilename]
        self.commit = info.sha
        self.digests = {file.rfilename: file.lfs.sha256 for file in listing if file.lfs}
        self._shards = {file.rfilename: Shard(folder / file.rfilename, file.size or 0) for file in listing}
        self.names = self._shards.keys()
        self._starts: dict[str, bytes] = {}

    def shard(self, name: str) -> Shard:
        return self._shards[name]

    def read(self, name: str, offset: int = 0, size: int = JSON_LIMIT) -> bytes:
        total = self.shard(name).size
        if len(self._starts.get(name, b"")) < min(total, offset + size):
            self._starts[name] = self._start(name, min(total, max(offset + size, _FIRST_BYTES)))
        return self._starts.get(name, b"")[offset : offset + size]

    def headers(self, names: Sequence[str]) -> Iterator[dict[str, Tensor]]:
        with ThreadPoolExecutor(8) as threads:
            yield from threads.map(self.tensors, names)

    def download(self, name: str, advance: Callable[[int], None], **place: Any) -> Path:
        """`place` is huggingface_hub's `cache_dir` or `local_dir`, and a `revision` if the cache should note one."""
        with self._reaching(f"The download of {self.where(name)} stopped"):
            options = {"revision": self.commit, "tqdm_class": _reporter(advance), **place}
            return Path(hf_hub_download(self.origin, name, **options))

    def _start(self, name: str, size: int) -> bytes:
        url = hf_hub_url(self.origin, name, revision=self.commit)
        headers = {**build_hf_headers(), "Range": f"bytes=0-{size - 1}", "Accept-Encoding": "identity"}
        data = bytearray()
        with (
            self._reaching(f"Cannot read {self.where(name)} on the Hub"),
            http_stream_backoff("GET", url, headers=headers, timeout=_TIMEOUT) as response,
        ):
            hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > size:  # a mirror that ignores the range would send 100 GB
                    break
        return bytes(data[:size])

    @contextmanager
    def _reaching(self, failure: str) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise DownloadError(
                f"{self.origin} is gated. Accept its terms on the Hub, then run `hf auth login`."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise CheckpointError(
                f"There is no folder {self.origin}, and no model of that name on the Hub. Check the spelling; "
                "for a private model, run `hf auth login`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise DownloadError(f"{self.origin} has no such revision. Name a branch, a tag or a commit.") from error
        except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:  # hf_xet raises RuntimeError
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise ResourceError(f"{failure}: the disk is full. Free some space and run it again.") from error
            reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
            raise DownloadError(f"{failure}: {reason}. Run it again; files that are complete are kept.") from error


def _reporter(advance: Callable[[int], None]) -> type[tqdm]:
    """huggingface_hub tells of progress only through a tqdm class. This one draws nothing."""

    class Reporter(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        # With these, a Xet download reports each byte through `update` once, not again as it crosses the network.
        def update_transfer(self, *_: Any, **__: Any) -> None: ...

        set_transfer_postfix_str = update_transfer

    return Reporter

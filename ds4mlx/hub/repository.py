"""A model on the Hugging Face Hub, pinned to one commit: its listing, the starts of its files, and whole files."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub
from huggingface_hub import constants, utils

from ds4mlx.checkpoint.files import JSON_LIMIT, Files
from ds4mlx.checkpoint.shard import Shard
from ds4mlx.checkpoint.stored import Tensor
from ds4mlx.errors import DownloadError, ResourceError
from ds4mlx.hub import retries
from ds4mlx.hub.names import HubModel, is_relative_name
from ds4mlx.hub.remote import RemoteFile
from ds4mlx.hub.retries import Retrier, explained
from ds4mlx.hub.transfer import download_file

_FIRST_BYTES = 1 << 19  # covers a released shard's header, so that each costs one request
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class Repository(Files):
    """The files of a Hub model. Its shards can be read once `download` has put them under `path`."""

    def __init__(self, model: HubModel, path: Path = Path()) -> None:
        self.model = model
        self.origin = model.id
        self.path = path
        failure = f"There is no folder {model.id}, and the Hub cannot be reached to look for such a model"
        with explained(model.id, failure, "Check the name, the network and any proxy."):
            # Someone who is offline from the start should hear so at once.
            retrier = Retrier(give_up_on=(httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError))
            self.commit = retrier.call(self._fetch_commit)
            self.files = retrier.call(self._fetch_listing)
        self.names = self.files.keys()
        self._shards = {name: Shard(path / name, file.size) for name, file in self.files.items()}
        self._starts: dict[str, bytes] = {}

    def shard(self, name: str) -> Shard:
        return self._shards[name]

    def read(self, name: str, offset: int = 0, size: int = JSON_LIMIT) -> bytes:
        file = self.files[name]
        if len(self._starts.get(name, b"")) < min(file.size, offset + size):
            wanted = min(file.size, max(offset + size, _FIRST_BYTES))
            with explained(self.origin, f"Cannot read {self.where(name)} on the Hub", "Try again later."):
                self._starts[name] = Retrier().call(lambda: file.read(0, wanted))
        return self._starts.get(name, b"")[offset : offset + size]

    def read_tensor(self, tensor: Tensor) -> bytes:
        """One tensor's bytes, without the rest of its shard."""
        name = self.name_of(tensor.shard)
        with explained(self.origin, f"Cannot read {self.where(name)} on the Hub", "Try again later."):
            return Retrier().call(lambda: self.files[name].read(tensor.offset, tensor.offset + tensor.nbytes))

    def headers(self, names: Sequence[str]) -> Iterator[dict[str, Tensor]]:
        with ThreadPoolExecutor(8) as threads:
            yield from threads.map(self.tensors, names)

    def download(self, name: str, path: Path, advance: Callable[[int], None]) -> None:
        """Fetches a file to `path`, continuing any earlier attempt. `advance` is told of the new bytes."""
        failure = f"The download of {self.where(name)} stopped"
        remedy = "Run this again; it continues from the same byte."
        try:
            with explained(self.origin, failure, remedy):
                download_file(self.files[name], path, advance)
        except OSError as error:
            cause = "the disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror or error
            raise ResourceError(f"{failure}: cannot write to {path.parent}: {cause}. {remedy}") from error

    def _fetch_commit(self) -> str:
        info = huggingface_hub.HfApi().model_info(self.model.id, revision=self.model.revision, timeout=retries.TIMEOUT)
        return self._checked_hash(info.sha)

    def _fetch_listing(self) -> dict[str, RemoteFile]:
        # `list_repo_tree` makes the same request, but with no timeout.
        url = f"{constants.ENDPOINT}/api/models/{self.model.id}/tree/{self.commit}"
        entries = utils.paginate(url, {"recursive": True}, utils.build_hf_headers(), retries.TIMEOUT)
        files = (self._file(entry) for entry in entries if entry["type"] == "file" and is_relative_name(entry["path"]))
        return {file.name: file for file in files}

    def _file(self, entry: dict[str, Any]) -> RemoteFile:
        url = huggingface_hub.hf_hub_url(self.model.id, entry["path"], revision=self.commit)
        stored = entry.get("lfs") or entry
        return RemoteFile(entry["path"], url, stored["size"], self._checked_hash(stored.get("oid")))

    def _checked_hash(self, value: object) -> str:
        """Hashes become the names of files, so nothing else may pass for one."""
        if not (isinstance(value, str) and _HASH.fullmatch(value)):
            raise DownloadError(f"The listing of {self.origin} has {value!r} for a hash. Check HF_ENDPOINT.")
        return value

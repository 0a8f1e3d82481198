"""A model's files: its JSON documents and the headers of its shards, with a message for each way they come broken."""

from __future__ import annotations

import json
import math
import shlex
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from ds4mlx.checkpoint.shard import Shard
from ds4mlx.checkpoint.stored import ITEM_BYTES, Tensor
from ds4mlx.errors import CheckpointError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
COMPANIONS = (TOKENIZER, "tokenizer_config.json", "generation_config.json", "chat_template.jinja", "LICENSE")
"""Small files that are downloaded with the weights and copied into a conversion. None of them is a program."""

JOURNAL = "conversion.json"
"""In the output of `convert` until it is finished."""

SCRATCH = ".converting"
"""The folder in the output of `convert` for its unfinished files."""

CHECKSUMS = "SHA256SUMS"
"""In the output of `convert`, with the hash of each file that it wrote."""

VISION_SHARD = "vision.safetensors"
"""In the output of `convert`, with all that only images need."""

DOWNLOAD_RECORD = "download.json"
"""In a folder that `pull --to` fills."""

ENGRAM_FOLDER = "engram"
DRAFTER_FOLDER = "dspark"
V4_ENCODER = "encoding/encoding_dsv4.py"
_SUBFOLDERS = ENGRAM_FOLDER, DRAFTER_FOLDER, V4_ENCODER.partition("/")[0]

JSON_LIMIT = 100_000_000  # safetensors' own limit on a header
_LFS = b"version https://git-lfs"


class Files(ABC):
    """The files of a folder or of a Hub repository. One in a subfolder has a name such as "engram/x.safetensors"."""

    origin: str  # as messages name it
    path: Path  # where the shards are, or will be once downloaded
    names: Collection[str]
    remedy: str  # for a damaged file

    @abstractmethod
    def shard(self, name: str) -> Shard: ...

    def read(self, name: str, offset: int = 0, size: int = JSON_LIMIT) -> bytes:
        """Up to `size` bytes of a file that is in `names`."""
        shard = self.shard(name)
        buffer = bytearray(max(0, min(size, shard.size - offset)))
        shard.open().read(offset, [memoryview(buffer)])
        return bytes(buffer)

    def name_of(self, shard: Shard) -> str:
        return shard.path.relative_to(self.path).as_posix()

    def where(self, name: str) -> str:
        return f"{self.origin}/{name}"

    def config(self) -> dict[str, Any]:
        if CONFIG in self.names:
            return self.document(CONFIG)
        if JOURNAL in self.names:
            raise CheckpointError(f"{self.origin} is an unfinished conversion. Run the same `ds4mlx convert` again.")
        if DOWNLOAD_RECORD in self.names:
            raise CheckpointError(f"{self.origin} is an unfinished download. Run the same `ds4mlx pull` again.")
        if ggufs := sorted(name for name in self.names if name.lower().endswith(".gguf")):
            raise _gguf(self.where(ggufs[0]))
        raise CheckpointError(f"{self.where(CONFIG)} is missing. Name the folder that holds it and the weights.")

    def document(self, name: str) -> dict[str, Any]:
        data = self.read(name)
        self._refuse_stand_in(name, data)
        try:
            document = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise self.damaged(name, f"is not valid JSON ({error})") from error
        if not isinstance(document, dict):
            raise self.damaged(name, "does not hold a JSON object")
        return document

    def index(self, name: str = INDEX) -> dict[str, str] | None:
        """The shard of each tensor, if the model says."""
        if name not in self.names:
            return None
        index = self.document(name).get("weight_map")
        if not (isinstance(index, dict) and index and all(type(shard) is str for shard in index.values())):
            raise self.damaged(name, "has no usable weight_map")
        for shard in set(index.values()):
            folder, _, base = shard.rpartition("/")
            if (base != shard and folder not in _SUBFOLDERS) or base.startswith(".") or not shard.isprintable():
                raise self.damaged(name, f"names {shard!r}, which is not a file in the model's own folder")
        return index

    def require(self, names: Collection[str]) -> None:
        if missing := sorted(set(names) - set(self.names)):
            others = f", and so are {len(missing) - 1} more files" if missing[1:] else ""
            raise CheckpointError(f"{self.where(missing[0])} is missing{others}. Finish the download.")

    def headers(self, names: Sequence[str]) -> Iterator[dict[str, Tensor]]:
        return map(self.tensors, names)

    def tensors(self, name: str) -> dict[str, Tensor]:
        """What a shard's header lists, checked against the file's size."""
        shard = self.shard(name)
        start = self.read(name, 0, len(_LFS))
        self._refuse_stand_in(name, start)
        data_start = 8 + int.from_bytes(start[:8], "little")
        if data_start > JSON_LIMIT:
            raise self.damaged(name, "is not a safetensors file")
        if shard.size < data_start:
            raise self.damaged(name, f"is cut off inside its header, at {shard.size:,} bytes")
        try:
            tensors, end = _parse(json.loads(self.read(name, 8, data_start - 8)), shard, data_start)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self.damaged(name, "has a damaged header") from error
        if shard.size < end:
            raise self.damaged(name, f"is cut off: it has {shard.size:,} of {end:,} bytes")
        return tensors

    def _refuse_stand_in(self, name: str, start: bytes) -> None:
        if start.startswith(_LFS):
            raise CheckpointError(
                f"{self.where(name)} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder."
            )
        if start.startswith(b"GGUF"):
            raise _gguf(self.where(name))

    def damaged(self, name: str, complaint: str) -> CheckpointError:
        return CheckpointError(f"{self.where(name)} {complaint}. {self.remedy}")


class Folder(Files):
    """The files of a folder on this machine."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.origin = str(path)
        self.remedy = f"Get it again. If ds4mlx made this folder, run `ds4mlx pull --verify {shlex.quote(str(path))}`."
        try:
            # Not dangling links, which an interrupted clean-up of the Hub's cache leaves
            self.names = {entry.name for entry in self.path.iterdir() if entry.is_file()}
            for folder in _SUBFOLDERS:
                self.names |= {f"{folder}/{entry.name}" for entry in (self.path / folder).glob("*") if entry.is_file()}
        except FileNotFoundError:
            raise CheckpointError(
                f"There is no folder {path}. Check the path, and that its disk is connected."
            ) from None
        except NotADirectoryError:
            if path.suffix.lower() == ".gguf":
                raise _gguf(self.origin) from None
            raise CheckpointError(f"{path} is a file. Name the folder that holds {CONFIG} and the weights.") from None
        except OSError as error:
            raise CheckpointError(f"Cannot open {path}: {error.strerror}. Check its permissions and disk.") from error
        self._shards: dict[str, Shard] = {}

    def shard(self, name: str) -> Shard:
        if name not in self._shards:
            try:
                status = (self.path / name).stat()
            except OSError as error:
                raise CheckpointError(f"Cannot open {self.where(name)}: {error.strerror}. Check its disk.") from error
            self._shards[name] = Shard(self.path / name, status.st_size, status.st_mtime_ns)
        return self._shards[name]


def _gguf(where: str) -> CheckpointError:
    return CheckpointError(
        f"{where} is a GGUF file, which ds4mlx does not read. Use the safetensors release, "
        "which `ds4mlx pull v4.1` downloads, or open this file with llama.cpp or ds4."
    )


def _parse(header: dict[str, Any], shard: Shard, data_start: int) -> tuple[dict[str, Tensor], int]:
    """The tensors, and the offset at which the last of them ends."""
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        dtype = entry["dtype"]
        shape = tuple(entry["shape"])
        (start, stop) = entry["data_offsets"]
        items = math.prod(shape)
        nbytes = stop - start
        if type(items + nbytes) is not int or (dtype in ITEM_BYTES and nbytes != items * ITEM_BYTES[dtype]):
            raise ValueError(f"{name} has the wrong size")
        tensors[name] = Tensor(shard, data_start + start, nbytes, dtype, shape)
    end = data_start
    for offset, nbytes in sorted(tensor[1:3] for tensor in tensors.values()):
        if offset < end or nbytes < 0:
            raise ValueError("tensors overlap")
        end = offset + nbytes
    return tensors, end

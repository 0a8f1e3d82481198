"""Which of a model's files hold the tensors that we use, from its config, its index and its list of files."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ds4mlx.checkpoint import foreign, releases
from ds4mlx.checkpoint.files import COMPANIONS, CONFIG, DRAFTER_FOLDER, ENGRAM_FOLDER, INDEX, V4_ENCODER, Files, Folder
from ds4mlx.checkpoint.stored import Tensor
from ds4mlx.config import Config
from ds4mlx.errors import CheckpointError

_VISION = ("vision.", "aligner.", "image_")
_IMAGE_BIAS = ".bias_vl"
_DRAFTER_CONFIG = f"{DRAFTER_FOLDER}/{CONFIG}"
_DRAFTER_INDEX = f"{DRAFTER_FOLDER}/{INDEX}"
_TABLE = ".engram.embed."

DOCUMENTS = CONFIG, INDEX, *COMPANIONS, V4_ENCODER, _DRAFTER_CONFIG, _DRAFTER_INDEX
"""The small files that belong to a model, the config first."""


class Manifest:
    """A model's config and its shards. No shard is opened until `tensors` is called.

    `document` is config.json with anything that a converter dropped put back, and `restored` holds those settings.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        stated = files.config()
        if _DRAFTER_CONFIG in files.names:
            stated = foreign.with_drafter_config(stated, files.document(_DRAFTER_CONFIG))
        self.document, self.restored = releases.completed(stated, files)
        self.config = Config.from_dict(self.document, files.where(CONFIG))
        self._index = files.index()
        self._main_shards = self._find_main_shards()
        # These two are outside the index. Each has its own folder, and may hold copies of other tensors too.
        self._table_shards = self._find_table_shards()
        self._drafter_shards = self._find_drafter_shards()
        self.shards = [*self._main_shards, *self._table_shards, *self._drafter_shards]
        # Text runs without these.
        self.vision_shards = sorted({shard for name, shard in (self._index or {}).items() if _is_visions(name)})

    def downloads(self) -> list[str]:
        """The files worth fetching, the config first. The vision tower's shards are among them."""
        shards = sorted({*self.shards, *self.vision_shards})
        return [name for name in (*DOCUMENTS, *shards) if name in self._files.names]

    def tensors(self) -> dict[str, Tensor]:
        """What the shards' headers list of the text model, under DeepSeek's names."""
        tensors: dict[str, Tensor] = {}
        for shard, header in self._headers.items():
            for name in self._used_names(shard, header):
                if name in tensors:
                    raise CheckpointError(
                        f"{self._files.where(shard)} and {tensors[name].shard.path.name} both hold {name!r}. "
                        "Keep one model's files in a folder."
                    )
                tensors[name] = header[name]
        return foreign.renamed(tensors, self._files.origin)

    def vision_tensors(self) -> dict[str, Tensor]:
        """What they list of the tensors that only images need. A shard that is missing or damaged adds none."""
        headers = {shard: self._headers[shard] for shard in self._main_shards}
        for shard in self.vision_shards:
            if shard not in headers and shard in self._files.names:
                with suppress(CheckpointError):
                    headers[shard] = self._files.tensors(shard)
        index = self._index or {}
        return {
            foreign.released_name(name) if name.endswith(_IMAGE_BIAS) else foreign.without_prefix(name): tensor
            for shard, header in headers.items()
            for name, tensor in header.items()
            if _is_visions(name) and index.get(name, shard) == shard
        }

    @cached_property
    def _headers(self) -> dict[str, dict[str, Tensor]]:
        self._files.require(self.shards)
        return dict(zip(self.shards, self._files.headers(self.shards), strict=True))

    def _used_names(self, shard: str, header: dict[str, Tensor]) -> Iterator[str]:
        if shard in self._table_shards:
            return (name for name in header if _TABLE in name)
        if shard in self._drafter_shards:
            return filter(_is_drafters, header)
        index = self._index or {}
        return (name for name in header if self._is_used(name) and index.get(name, shard) == shard)

    def _is_used(self, name: str) -> bool:
        if _is_visions(name):
            return False
        return bool(self.config.draft) or not _is_drafters(name)  # the original V4's mtp.0 is not DSpark

    def _find_main_shards(self) -> list[str]:
        if self._index is not None:
            return sorted({shard for name, shard in self._index.items() if self._is_used(name)})
        if shards := self._shards_in(""):
            return shards
        raise CheckpointError(f"{self._files.origin} has a {CONFIG} but no .safetensors files. Finish the download.")

    def _find_table_shards(self) -> list[str]:
        if not self.config.engram or any(_TABLE in name for name in self._index or ()):
            return []
        named = {name for name in _omlx_table_files(self.document) if name.startswith(f"{ENGRAM_FOLDER}/")}
        return sorted({*named, *self._shards_in(ENGRAM_FOLDER)} - set(self._main_shards))

    def _find_drafter_shards(self) -> list[str]:
        if not self.config.draft or any(map(_is_drafters, self._index or ())):
            return []
        if index := self._files.index(_DRAFTER_INDEX):
            return sorted({f"{DRAFTER_FOLDER}/{shard}" for name, shard in index.items() if _is_drafters(name)})
        return self._shards_in(DRAFTER_FOLDER)

    def _shards_in(self, folder: str) -> list[str]:
        places = ((name, *name.rpartition("/")[::2]) for name in self._files.names if name.endswith(".safetensors"))
        return sorted(name for name, parent, base in places if parent == folder and not base.startswith("."))


class FileList(NamedTuple):
    """A manifest's `shards` and `downloads`."""

    shards: list[str]
    downloads: list[str]


def file_list(files: Folder) -> FileList:
    """The files of a local model. A command asks several times, and reading the release's index takes 0.2 s."""
    shards = {name: files.shard(name) for name in files.names}
    return _file_list(files.origin, frozenset((name, shard.size, shard.modified) for name, shard in shards.items()))


@lru_cache(maxsize=8)
def _file_list(folder: str, listing: Hashable) -> FileList:
    manifest = Manifest(Folder(Path(folder)))
    return FileList(manifest.shards, manifest.downloads())


def _is_visions(name: str) -> bool:
    return foreign.without_prefix(name).startswith(_VISION) or name.endswith(_IMAGE_BIAS)


def _is_drafters(name: str) -> bool:
    return foreign.without_prefix(name).startswith("mtp.")


def _omlx_table_files(document: dict[str, Any]) -> list[str]:
    """The files that oMLX's section of the config names for the Engram tables, so that a lost one is missed."""
    try:
        tables = document["omlx_deepseek_v41"]["engram_tables"].values()
        return [str(table.get(key)) for table in tables for key in ("weight_file", "scale_file")]
    except (KeyError, TypeError, AttributeError):
        return []

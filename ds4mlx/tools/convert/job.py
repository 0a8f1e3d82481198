"""Writes the shards that an output lacks, one by one. A shard from the Hub is on disk only while it is needed."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors import safe_open

from ds4mlx.checkpoint import integrity
from ds4mlx.checkpoint.catalog import Catalog
from ds4mlx.checkpoint.disk import Meter, ProgressCallback, nearest_folder, require_space
from ds4mlx.checkpoint.files import TOKENIZER, VISION_SHARD
from ds4mlx.checkpoint.shard import Shard
from ds4mlx.checkpoint.stored import Bytes, Tensor
from ds4mlx.checkpoint.writer import writing
from ds4mlx.hub import Repository
from ds4mlx.hub.transfer import PartialFile, fetch_file
from ds4mlx.tools.convert.calibration import Calibration
from ds4mlx.tools.convert.layout import OutputShard
from ds4mlx.tools.convert.output import Output
from ds4mlx.tools.convert.shard_writer import ERRORS, READ_AHEAD, ShardWriter


class ConversionJob:
    """One run of a conversion: the shards that are still to be written, and the disk space that they need."""

    def __init__(
        self, catalog: Catalog, output: Output, shards: list[OutputShard], progress: ProgressCallback | None
    ) -> None:
        self.shards = shards
        self._output = output
        self._progress = progress
        self._hub = catalog.files if isinstance(catalog.files, Repository) else None
        self._files = catalog.files
        self._may_link = True
        whole = {source for shard in shards if shard.name == VISION_SHARD for source in shard.sources}
        self._vision_tensors = [tensor for tensor in catalog.vision.values() if tensor.shard not in whole]

    def needed_bytes(self) -> int:
        """The most that the rest of the run adds to the disk at any moment."""
        peak = added = 0
        for shard, fetched, spent in self._steps():
            added += sum(map(_bytes_to_fetch, fetched))
            if not self._output.has(shard):
                peak = max(peak, added if self._shares(shard) else added + shard.size)
                added += shard.size if self._hub or not self._shares(shard) else 0
            added -= sum(source.size for source in spent)
        return peak

    def require_space(self) -> None:
        remedy = "name another disk, a smaller recipe or fewer --engram-bits"
        require_space(self._output.path, self.needed_bytes(), "The conversion", remedy)

    def require_intact_source(self) -> None:
        """Refuses a local source that differs from its recorded hashes. The Hub's files are checked as they arrive."""
        if self._hub:
            return
        files = self._files
        recorded = integrity.recorded_digests(files.path)
        repairs = [shard for shard in self.shards if shard.name in self._output.digests]
        for shard in repairs:
            if shard.verbatim:  # it may be the very file that is damaged, under another link
                recorded[files.name_of(shard.verbatim)] = self._output.digests[shard.name]
        needed = {TOKENIZER, *(files.name_of(source) for shard in self.shards for source in shard.sources)}
        expected = {name: recorded[name] for name in needed if name in recorded}
        if damaged := integrity.mismatches(files.path, expected, self._progress, reread=bool(repairs)):
            raise files.damaged(damaged[0], "is damaged")

    def run(self, calibration: Calibration | None) -> None:
        steps = list(self._steps())
        downloads = sum(_bytes_to_fetch(source) for _, fetched, _ in steps for source in fetched)
        downloading = Meter("Downloading", downloads, self._progress if downloads else None)
        converting = Meter("Converting", sum(shard.source_bytes for shard in self.shards), self._progress)
        with ThreadPoolExecutor(READ_AHEAD, "ds4mlx-convert") as threads:
            writer = ShardWriter(threads, self._read, converting.advance, calibration)
            for shard, fetched, spent in steps:
                for source in fetched:
                    assert self._hub
                    fetch_file(self._hub, self._hub.name_of(source), source.path, downloading.advance)
                    self._keep_vision_tensors(source)
                if staged := self._share(shard):
                    converting.advance(shard.size)
                else:
                    staged = self._write(shard, writer)
                self._output.add(shard.name, staged)
                for source in spent:
                    source.path.unlink(missing_ok=True)

    def _steps(self) -> Iterator[tuple[OutputShard, list[Shard], list[Shard]]]:
        """Each shard, with the sources to download before it and to delete after it."""
        uses = Counter(source for shard in self.shards for source in shard.sources)
        seen = {source for source in uses if source.path.exists()}
        for shard in self.shards:
            sources = shard.sources if self._hub else []
            uses.subtract(sources)
            yield shard, [s for s in sources if s not in seen], [s for s in sources if not uses[s]]
            seen.update(sources)

    def _shares(self, shard: OutputShard) -> bool:
        """Whether the shard can be its verbatim, and so take no space of its own."""
        if shard.verbatim is None or self._hub:
            return shard.verbatim is not None
        return self._may_link and shard.verbatim.path.stat().st_dev == nearest_folder(self._output.path).stat().st_dev

    def _share(self, shard: OutputShard) -> Path | None:
        """Stages the shard without writing it, if it can be its verbatim."""
        if not (shard.verbatim and self._shares(shard)):
            return None
        source = shard.verbatim.path
        if self._hub:
            return source
        staged = self._output.scratch / shard.name
        staged.unlink(missing_ok=True)
        try:
            os.link(source.resolve(), staged)  # unlike a symbolic link, it outlives the source
        except OSError:  # exFAT, for one, has no links
            self._may_link = False
            self.require_space()
            return None
        if digest := integrity.known_sha256(source):
            integrity.remember_sha256(staged, digest)
        return staged

    def _write(self, shard: OutputShard, writer: ShardWriter) -> Path:
        staged = self._output.scratch / shard.name
        staged.unlink(missing_ok=True)  # what a killed run left would take the room
        with writing(staged, self._output.scratch) as write:
            if shard.verbatim:
                writer.copy(shard.verbatim, write)
            else:
                writer.fill(shard, write)
        return staged

    def _keep_vision_tensors(self, source: Shard) -> None:
        """Copies the few bytes for images out of a layer's checked file, which is gone when their shard is written."""
        for tensor in self._vision_tensors:
            if tensor.shard is source:
                with writing(_kept(tensor), self._output.scratch) as write:
                    write(0, source.open().gather([tensor.offset], tensor.nbytes))

    def _read(self, tensor: Tensor, buffer: Bytes) -> None:
        if self._hub and not tensor.shard.path.exists():
            data = _kept(tensor).read_bytes() if _kept(tensor).exists() else self._hub.read_tensor(tensor)
            buffer[:] = np.frombuffer(data, np.uint8).reshape(buffer.shape)
        else:
            tensor.into(buffer).run(cached=False)


def _kept(tensor: Tensor) -> Path:
    return tensor.shard.path.with_suffix(f".{tensor.offset}-{tensor.nbytes}")


def _bytes_to_fetch(source: Shard) -> int:
    return source.size - PartialFile(source.path, source.size).written_bytes


def measured_errors(output: Output, shards: Sequence[OutputShard]) -> dict[str, float]:
    """For each part that changed, its squared error as a share of its squared size."""
    squares = Counter[str]()
    energies = Counter[str]()
    for shard in shards:
        if any(piece.format for piece in shard.pieces):
            with safe_open(output.path / shard.name, "numpy") as file:
                metadata = file.metadata()
            for part, (square, energy) in json.loads(metadata[ERRORS]).items():
                squares[part] += square
                energies[part] += energy
    return {part: squares[part] / (energies[part] or 1) for part in squares}

"""What a session file holds. `kv_cache.container` is how it holds it.

Beside the conversation, which is the messages and the caller's notes, the state is these strings:

    outline         JSON: the model's identity, the kernels and the machine that made the state, each snapshot's length
                    and `min_prompt_length` as "marks", `min_length` as "floor", the landmarks, `decoded_from` and,
                    with images, the tower's identity and where each stands
    tokens          int32, negative at the positions of images
    image.N         the file of the image at position N
    table.N         that table's packed rows
    snapshot.N      that snapshot's rings, one after another

The prefix cache's files are the same, with no messages and no images.
"""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.errors import SessionFileError
from ds4mlx.images.processor import Image, Images
from ds4mlx.kv_cache import container, pages
from ds4mlx.kv_cache.conversation import Conversation
from ds4mlx.kv_cache.sequence_state import Landmarks, SequenceState, StateInfo, Tokens, thinned
from ds4mlx.kv_cache.state import Cache, Snapshot
from ds4mlx.metal.dispatch import Ops
from ds4mlx.text.tokenizer import Tokenizer

SAVED_SNAPSHOTS = 8

log = logging.getLogger("ds4mlx")


class SessionFiles:
    """The reader and writer of one model's session files. `cache` is any cache of that model.

    A file's state is used only if the same weights made it, in the same dtype, with kernels that `ops` still runs.
    Its rows count as prefilled only if a prefill here would give the same bits.
    """

    def __init__(
        self, checkpoint: Checkpoint, dtype: str, ops: Ops, tokenizer: Tokenizer, cache: Cache, ranks: int
    ) -> None:
        self._checkpoint = checkpoint
        self._dtype = dtype
        self._ops = ops
        self._tokenizer = tokenizer
        self._ranks = ranks
        self._rings = [np.asarray(ring.data) for ring in cache.rings]  # for their shapes and types
        self._tables = [(table.ratio, table.format.nbytes) for table in cache.tables]

    @cached_property
    def identity(self) -> str:
        """The digest of the weights, the dtype and the cache's layout. A copy of the model has the same."""
        rings = [(ring.shape, ring.dtype.str) for ring in self._rings]
        return _digest([2, self._checkpoint.identity, self._dtype, rings, self._tables])

    @cached_property
    def cache_identity(self) -> str:
        """A digest that also changes when a weight file is rewritten, as when a damaged one is replaced."""
        return _digest([self.identity, self._checkpoint.fingerprint])

    @cached_property
    def vocabulary(self) -> str:
        """The digest of what token ids mean."""
        return _digest([self._tokenizer.size, sorted(self._tokenizer.spellings.items())])

    @cached_property
    def _tower(self) -> str | None:
        return self._checkpoint.vision_identity

    @property
    def _made_by(self) -> str:
        """What decides a prefill's bits, besides the weights and the dtype."""
        return f"{self._ops.fingerprint} on {self._ranks}"

    def nbytes(self, state: SequenceState) -> int:
        """About what its file takes, at most."""
        last = state.snapshots[-1]
        rows = sum(last.length // ratio * width for ratio, width in self._tables)
        return rows + min(len(state.snapshots), SAVED_SNAPSHOTS) * last.nbytes

    def write(self, path: Path, state: SequenceState, conversation: Conversation, wait: bool = True) -> None:
        container.write(path, conversation, self._strings(state), wait=wait)

    def read(self, path: Path) -> tuple[SequenceState, Conversation]:
        """A file's conversation, and as much of its state as is of use.

        Of damaged state or another model's only the tokens come back, and only if they are whole and mean the same.
        """
        with container.reading(path) as saved:
            conversation = saved.conversation()
            if conversation.damage:
                log.warning("%s is damaged, and has lost %s.", path, conversation.damage)
            tokens = np.zeros(0, np.int32)
            images: Images = {}
            try:
                if file := saved.state():
                    info = self._info(file)
                    tokens = info.tokens
                    facts = json.loads(file.read("outline"))
                    images = _read_images(file, facts) if len(tokens) else {}
                    if other := self._mismatch(facts):
                        log.warning("%s was saved with %s, so it will be read again.", path, other)
                    return replace(self._state(file, info), images=images), conversation
            except pages.DamagedPage:
                if not len(tokens) and not conversation.messages:  # the tokens were all that it had
                    raise
                log.warning("The state in %s is damaged, so it will be read again.", path)
            return SequenceState(StateInfo(tokens), images=images), conversation

    def read_info(self, path: Path) -> StateInfo:
        with _reading_state(path) as file:
            return self._info(file)

    def read_prefix(self, path: Path, ids: Tokens, prefilled_only: bool) -> SequenceState:
        """Only as much of a state as `ids` can use."""
        with _reading_state(path) as file:
            info = self._info(file)
            if (length := info.resumable(ids, prefilled_only)) < info.min_length:
                marks = tuple(mark for mark in info.marks if mark[0] <= length)
                info = replace(info, marks=marks, min_length=length)
            return self._state(file, info)

    def _strings(self, state: SequenceState) -> Iterator[tuple[str, bytes | memoryview]]:
        """Views of the tables and one snapshot's bytes at a time, so that a save needs next to no memory."""
        info = state.info
        snapshots = thinned(state.snapshots, SAVED_SNAPSHOTS, (*info.landmarks.lengths, info.decoded_from))
        facts: dict[str, Any] = {
            "model": self.identity,
            "kernels": self._ops.in_use,
            "vocabulary": self.vocabulary,
            "marks": [(snapshot.length, snapshot.min_prompt_length) for snapshot in snapshots],
            "floor": info.min_length,
            "landmarks": info.landmarks.lengths,
            "decoded_from": info.decoded_from,
            "made_by": self._made_by,
        }
        if (info.tokens < 0).any():
            facts["tower"] = self._tower
            facts["images"] = [
                (start, image.low_detail, image.size, image.digest, image.positions)
                for start, image in state.images.items()
            ]
        yield "outline", json.dumps(facts).encode()
        yield "tokens", info.tokens.tobytes()
        for start, image in state.images.items():
            yield f"image.{start}", image.data
        for index, (ratio, _) in enumerate(self._tables if snapshots else ()):
            yield f"table.{index}", np.asarray(state.tables[index])[: snapshots[-1].length // ratio].ravel().data
        for index, snapshot in enumerate(snapshots):
            yield f"snapshot.{index}", b"".join(np.asarray(ring).tobytes() for ring in snapshot.rings)

    def _mismatch(self, facts: dict[str, Any]) -> str | None:
        """Why a file's state cannot be used, if it cannot."""
        if "kernels" not in facts:
            return "an earlier version of ds4mlx"
        if facts["model"] != self.identity:
            return "another model"
        if facts.get("tower", self._tower) != self._tower:
            return "another vision tower"
        if not set(facts["kernels"]) <= set(self._ops.in_use):
            return "kernels that this run does not use"
        return None

    def _info(self, file: pages.Pages) -> StateInfo:
        facts = json.loads(file.read("outline"))
        same_meaning = facts["vocabulary"] == self.vocabulary and facts.get("tower", self._tower) == self._tower
        tokens = np.frombuffer(file.read("tokens") if same_meaning else b"", np.int32)
        if self._mismatch(facts) or not len(tokens):
            return StateInfo(tokens)
        marks = tuple(map(tuple, facts["marks"]))
        decoded_from = facts["decoded_from"] if facts.get("made_by") == self._made_by else 0
        return StateInfo(tokens, marks, facts["floor"], Landmarks.of(facts["landmarks"]), decoded_from)

    def _state(self, file: pages.Pages, info: StateInfo) -> SequenceState:
        snapshots = [
            Snapshot(length, min_prompt_length, tuple(self._split(file.read(f"snapshot.{index}"))))
            for index, (length, min_prompt_length) in enumerate(info.marks)
        ]
        tables = []
        for index, (ratio, width) in enumerate(self._tables if snapshots else ()):
            rows = file.read(f"table.{index}", snapshots[-1].length // ratio * width)
            tables.append(mx.array(np.frombuffer(rows, np.uint8).reshape(-1, width)))
        return SequenceState(info, tuple(snapshots), tuple(tables))

    def _split(self, data: bytearray) -> Iterator[mx.array]:
        offset = 0
        for ring in self._rings:
            yield mx.array(np.frombuffer(data, ring.dtype, ring.size, offset).reshape(ring.shape))
            offset += ring.nbytes


def _read_images(file: pages.Pages, facts: dict[str, Any]) -> Images:
    return {
        start: Image(bytes(file.read(f"image.{start}")), low_detail, tuple(size), digest, positions)
        for start, low_detail, size, digest, positions in facts.get("images", ())
    }


@contextmanager
def _reading_state(path: Path) -> Iterator[pages.Pages]:
    with container.reading(path, wait=False) as saved:
        if not (file := saved.state()):
            raise SessionFileError(f"{path} holds no state.")
        yield file


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

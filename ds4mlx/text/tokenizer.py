"""A checkpoint's tokenizer. Text and control tokens are kept apart: only `encode_raw` reads control tokens."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers

from ds4mlx.config import Config
from ds4mlx.errors import CheckpointError, ContextError, InputError

_PIECE = 1 << 15  # characters, as are the next three
_BATCH = 1 << 18
_MARGIN = 256  # on each side of a cut: more than the longest token
_PIECE_OVERHEAD = 16
_WORD_END = re.compile(r"[^\W_](?=[\W_])")

# Byte-level BPE spells a printable byte as itself, and the other bytes as the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = {0x100 + place: byte for place, byte in enumerate(_UNPRINTABLE)}

_BLANKS = re.compile(r"[ \t\r\n]+")
# Unicode's White_Space. A bare str.strip would also take U+001C to U+001F, which the model's classes keep.
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


class TokenLimitError(ContextError):
    """The error for a text that was not read to its end. `estimate` is how many tokens all of it would have."""

    def __init__(self, estimate: int, limit: int) -> None:
        super().__init__(f"The text has about {estimate:,} tokens, and at most {limit:,} fit. Shorten it.")
        self.estimate = estimate


class Tokenizer:
    """The byte-level BPE of `folder`/tokenizer.json, for the model that `config` describes."""

    def __init__(self, folder: Path, config: Config) -> None:
        self.config = config
        self.size = config.vocab_size
        self.path = Path(folder) / "tokenizer.json"
        source = ""
        try:
            source = self.path.read_text(encoding="utf-8-sig")
            document = json.loads(source)
            self._controls: dict[str, int] = {token["content"]: token["id"] for token in document["added_tokens"]}
            self._plain = tokenizers.Tokenizer.from_str(json.dumps(document | {"added_tokens": []}))
            spellings = document["model"]["vocab"] | self._controls
        except FileNotFoundError:
            raise CheckpointError(f"{self.path} is missing. Download it from the model's repository.") from None
        except Exception as error:  # tokenizers raises nothing narrower
            if source.startswith("version https://git-lfs"):
                raise CheckpointError(
                    f"{self.path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder."
                ) from None
            raise CheckpointError(f"{self.path} is not a usable tokenizer ({error}). Download it again.") from error
        self.spellings: dict[int, str] = {token: spelling for spelling, token in spellings.items()}
        if max(self.spellings, default=0) >= self.size:
            raise CheckpointError(
                f"{self.path} has {len(self.spellings):,} tokens and the model has {self.size:,}. "
                "Use the tokenizer.json from this model's repository."
            )
        self.bos_id = self.control("<｜begin▁of▁sentence｜>")
        self.eos_id = self.control("<｜end▁of▁sentence｜>")
        self.user_id = self.control("<｜User｜>")
        self.assistant_id = self.control("<｜Assistant｜>")
        self.think_id = self.control("<think>")
        self.think_end_id = self.control("</think>")
        self.dsml_id = self.control("｜DSML｜")
        # V4's tokenizer differs in little else, and would fail much later.
        if config.generation.prompt_encoding == "v41":
            self.control("<｜System｜>")

    def control(self, spelling: str) -> int:
        """The id of a control token."""
        if spelling not in self._controls:
            raise CheckpointError(
                f"{self.path} has no {spelling} token. Use the tokenizer.json from this model's repository."
            )
        return self._controls[spelling]

    def has_control(self, spelling: str) -> bool:
        return spelling in self._controls

    @cached_property
    def control_ids(self) -> frozenset[int]:
        return frozenset(self._controls.values())

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, which may be a part of a character. A control token is spelled out."""
        spelling = self.spellings.get(token, "")
        if token in self.control_ids:
            return spelling.encode()
        return spelling.translate(_TO_LATIN_1).encode("latin-1")

    @cached_property
    def character_endings(self) -> dict[int, int]:
        """The tokens that hold nothing but later bytes of a UTF-8 character, and how many."""
        pieces = enumerate(map(self.token_bytes, range(self.size)))
        return {token: len(data) for token, data in pieces if data and all(0x80 <= byte < 0xC0 for byte in data)}

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        return self.encode_each([text], limit)[0]

    def encode_raw(self, text: str, limit: int | None = None) -> list[int]:
        """The ids of a prompt that its caller has templated, in which a spelled control token is that token."""
        pieces = self._control_pattern.split(text)
        spellings = pieces[1::2]
        if limit is not None and len(spellings) > limit:
            raise TokenLimitError(len(spellings), limit)
        ids, *runs = self.encode_each(pieces[::2], limit)
        for spelling, run in zip(spellings, runs, strict=True):
            ids += [self._controls[spelling], *run]
        return ids

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._controls, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def encode_each(self, texts: list[str], limit: int | None = None) -> list[list[int]]:
        """Encodes on all cores, and lets other Python threads run meanwhile.

        The library takes some 400 bytes for each token, so it is given a batch of pieces at a time. Once the texts have
        more than `limit` tokens in all, the rest is not read and TokenLimitError is raised.
        """
        total = sum(map(len, texts))
        encoded: list[list[int]] = [[] for _ in texts]
        characters = 0
        tokens = 0
        for batch in self._batches(texts):
            for (index, piece), ids in zip(batch, self._encode([piece for _, piece in batch]), strict=True):
                encoded[index] += ids
                characters += len(piece)
                tokens += len(ids)
            if limit is not None and tokens > limit and characters < total:
                raise TokenLimitError(tokens * total // characters, limit)
        return encoded

    def _encode(self, texts: list[str]) -> list[list[int]]:
        try:
            return [encoding.ids for encoding in self._plain.encode_batch_fast(texts, add_special_tokens=False)]
        except (TypeError, UnicodeError) as error:
            raise InputError("The text is not valid Unicode. Save or send it as UTF-8.") from error

    def _batches(self, texts: list[str]) -> Iterator[list[tuple[int, str]]]:
        """Pieces of the texts, each with the index of its text."""
        batch = []
        size = 0
        for index, text in enumerate(texts):
            start = 0
            while start < len(text):
                end = self._piece_end(text, start)
                batch.append((index, text[start:end]))
                size += end - start + _PIECE_OVERHEAD
                start = end
                if size >= _BATCH:
                    yield batch
                    batch = []
                    size = 0
        yield batch

    def _piece_end(self, text: str, start: int) -> int:
        """A place where cutting changes no token. Only a run of `_BATCH` characters without one is cut regardless."""
        last = min(len(text), start + _BATCH)
        place = start + _PIECE
        while boundary := _WORD_END.search(text, place, last):
            cut = boundary.end()
            before = text[cut - _MARGIN : cut]
            after = text[cut : cut + _MARGIN]
            left, right, whole = self._encode([before, after, before + after])
            if left + right == whole:
                return cut
            place = cut + _MARGIN
        return last

    def decode(self, ids: Iterable[int]) -> str:
        """Control tokens are spelled out, and ids that pad the vocabulary are left out."""
        return str(self._plain.decoder.decode([self.spellings.get(token, "") for token in ids]))


def token_classes(tokenizer: Tokenizer) -> np.ndarray:
    """Engram's class for each token, int32 [vocabulary], numbered in order of first appearance.

    Tokens that differ only in case, accents or white space share a class, and so look up the same rows.
    """
    classes = np.zeros(tokenizer.size, np.int32)
    numbers: dict[str, int] = {}
    for token, spelling in sorted(tokenizer.spellings.items()):
        text = tokenizer.decode([token])
        key = spelling if "\ufffd" in text else _fold(text)  # part of a character has no text to fold
        classes[token] = numbers.setdefault(key, len(numbers))
    return classes


def _fold(text: str) -> str:
    if text.isascii():
        key = text.lower()
    else:  # one character at a time, or a final sigma would be lowered differently
        key = "".join(c.lower() for c in unicodedata.normalize("NFKD", text) if unicodedata.category(c)[0] != "M")
    key = _BLANKS.sub(" ", key)
    return key if key == " " else key.strip(_WHITE_SPACE) or text

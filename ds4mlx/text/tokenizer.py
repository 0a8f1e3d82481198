"""A checkpoint's tokenizer. Text and control tokens are kept apart: no text ever encodes to a control token."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

import deepseek_recipe
import tokenizers

from ds4mlx.config import Config
from ds4mlx.errors import CheckpointError, InputError
from ds4mlx.text.tool_call_cache import ToolCallCache


class Tokenizer:
    """The byte-level BPE of `folder`/tokenizer.json, for the model that `config` describes."""

    def __init__(self, folder: Path, config: Config) -> None:
        self.config = config
        self.size = config.vocab_size
        self.tool_call_cache = ToolCallCache()
        self._path = Path(folder) / "tokenizer.json"
        source = ""
        try:
            source = self._path.read_text(encoding="utf-8-sig")
            document = json.loads(source)
            self._controls: dict[str, int] = {token["content"]: token["id"] for token in document["added_tokens"]}
            self._plain = tokenizers.Tokenizer.from_str(json.dumps(document | {"added_tokens": []}))
            self.native = deepseek_recipe.Tokenizer.from_str(source)
            spellings = document["model"]["vocab"] | self._controls
        except FileNotFoundError:
            raise CheckpointError(f"{self._path} is missing. Download it from the model's repository.") from None
        except Exception as error:  # tokenizers raises nothing narrower
            if source.startswith("version https://git-lfs"):
                raise CheckpointError(
                    f"{self._path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder."
                ) from None
            raise CheckpointError(f"{self._path} is not a usable tokenizer ({error}). Download it again.") from error
        self.spellings: dict[int, str] = {token: spelling for spelling, token in spellings.items()}
        if max(self.spellings, default=0) >= self.size:
            raise CheckpointError(
                f"{self._path} has {len(self.spellings):,} tokens and the model has {self.size:,}. "
                "Use the tokenizer.json from this model's repository."
            )
        self.bos_id = self.control("<｜begin▁of▁sentence｜>")
        self.eos_id = self.control("<｜end▁of▁sentence｜>")
        self.user_id = self.control("<｜User｜>")
        self.assistant_id = self.control("<｜Assistant｜>")
        self.think_id = self.control("<think>")
        self.dsml_id = self.control("｜DSML｜")
        if (
            config.generation.prompt_encoding == "v41"
        ):  # V4's tokenizer differs in little else, and would fail much later
            self.control("<｜System｜>")

    def control(self, spelling: str) -> int:
        """The id of a control token."""
        if spelling not in self._controls:
            raise CheckpointError(
                f"{self._path} has no {spelling} token. Use the tokenizer.json from this model's repository."
            )
        return self._controls[spelling]

    def encode(self, text: str) -> list[int]:
        return self.encode_each([text])[0]

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """Encodes on all cores, and lets other Python threads run meanwhile."""
        try:
            return [encoding.ids for encoding in self._plain.encode_batch_fast(texts, add_special_tokens=False)]
        except (TypeError, UnicodeError) as error:
            raise InputError("The text is not valid Unicode. Save or send it as UTF-8.") from error

    def decode(self, ids: Iterable[int]) -> str:
        """Control tokens are spelled out, and ids that pad the vocabulary are left out."""
        return str(self._plain.decoder.decode([self.spellings.get(token, "") for token in ids]))

"""Engram's token classes: tokens that differ only in case, accents or white space look up the same rows."""

import re
import unicodedata

import numpy as np

from ds4mlx.text.tokenizer import Tokenizer

_BLANKS = re.compile(r"[ \t\r\n]+")
# Unicode's White_Space. A bare str.strip would also take U+001C to U+001F, which the model's classes keep.
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


def token_classes(tokenizer: Tokenizer) -> np.ndarray:
    """int32 [vocabulary]: each token's class, numbered in order of first appearance."""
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

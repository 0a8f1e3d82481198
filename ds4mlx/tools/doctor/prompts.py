"""The checks' prompts: a ship's log of any length, with one number in it to be asked for."""

import random
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

from ds4mlx.config import Config
from ds4mlx.text.prompt import encode_prompt
from ds4mlx.text.tokenizer import Tokenizer

OPEN_QUESTION = "Explain at length how a lighthouse works."

_QUESTION = "\n\nWhat is the code? Give only the number."
_CREW = ("cook", "mate", "pilot", "captain", "carpenter", "surgeon", "boatswain", "purser")
_WORK = ("mended", "cleaned", "counted", "painted", "moved", "checked", "dried", "stowed")
_THINGS = ("nets", "lamps", "barrels", "ropes", "charts", "oars", "sails", "blankets")
_WEATHER = ("rain", "fog", "a calm", "a gale", "sleet", "sunshine")
_LEAST_TOKENS_A_SENTENCE = 8


class Question(NamedTuple):
    """A prompt, and the text that a right reply holds."""

    ids: list[int]
    answer: str


def retrieval_question(tokenizer: Tokenizer, length: int, seed: int = 0) -> Question:
    """A prompt of `length` tokens (or the shortest possible) that starts with a code and ends by asking for it."""
    draw = random.Random(f"{length} {seed}")
    code = str(draw.randrange(1000, 10_000))
    sentences = islice(_log(draw), 1 + length // _LEAST_TOKENS_A_SENTENCE)
    bare = encode_prompt(tokenizer, f"The code is {code}.{_QUESTION}", think=False).ids
    if length <= len(bare):
        return Question(bare, code)
    ids = encode_prompt(tokenizer, f"The code is {code}. {' '.join(sentences)}{_QUESTION}", think=False).ids
    ending = next(place for place in count() if ids[-1 - place] != bare[-1 - place])
    return Question(ids[: length - ending] + ids[-ending:], code)


def attention_limits(config: Config) -> dict[int, str]:
    """The lengths past which attention works in another way, shortest first, each with its name."""
    limits = {config.sliding_window: "window"}
    for layer in config.layers:
        if layer.indexes:
            limits.setdefault(config.index_topk * layer.ratio, "top-k limit")
        if config.candidates and layer.candidates == "makes":
            blocks = config.candidates
            limits.setdefault(blocks.topk_blocks * blocks.block_size * layer.ratio, "candidate limit")
    return dict(sorted(limits.items()))


def _log(draw: random.Random) -> Iterator[str]:
    while True:
        crew, work, things, weather = map(draw.choice, (_CREW, _WORK, _THINGS, _WEATHER))
        yield f"In {weather} the {crew} {work} the {things}."

"""Conversations as padded arrays of ids, with the replies marked."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from demo.conversations import Author, Conversation
from ds4mlx.options import GenerationOptions
from ds4mlx.text.prompt import InputProcessor
from ds4mlx.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Batch:
    ids: np.ndarray  # [B, T]
    spoken: np.ndarray  # [B, T]: true where the model itself would have generated the token


def encode(tokenizer: Tokenizer, conversation: Conversation) -> list[int]:
    """The very prompt that the engine would build, then the last reply."""
    *history, reply = conversation.messages
    options = GenerationOptions(think=conversation.think, tools=conversation.tools)
    ids = InputProcessor(tokenizer, tokenizer.config.max_position_embeddings).encode(history, options).ids
    if conversation.think:
        ids += [*tokenizer.encode(reply["reasoning_content"]), tokenizer.control("</think>")]
    return [*ids, *tokenizer.encode(reply["content"]), tokenizer.eos_id]


def stack(tokenizer: Tokenizer, sequences: list[list[int]]) -> Batch:
    ids = np.full((len(sequences), max(map(len, sequences))), tokenizer.eos_id)
    spoken = np.zeros(ids.shape, bool)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)] = sequence
        for turn in np.flatnonzero(ids[row] == tokenizer.assistant_id):
            spoken[row, turn + 2 : sequence.index(tokenizer.eos_id, turn) + 1] = True  # the prompt opens the turn
    return Batch(ids, spoken)


def batches(tokenizer: Tokenizer, author: Author, tokens: int, steps: int) -> Iterator[Batch]:
    """Batches of about `tokens` tokens. Drills come first, and fade out over the first two fifths of the steps."""
    drills = grouped(tokenizer, author, author.drill, tokens)
    talks = grouped(tokenizer, author, author.conversation, tokens)
    for step in range(steps):
        yield next(drills if author.chance(1 - step / (0.4 * steps)) else talks)


def grouped(tokenizer: Tokenizer, author: Author, draw: Callable[[], Conversation], tokens: int) -> Iterator[Batch]:
    """Endless batches, each of conversations of a similar length, so that little is padding."""
    while True:
        groups: list[list[list[int]]] = [[]]
        for sequence in sorted((encode(tokenizer, draw()) for _ in range(160)), key=len):
            if len(groups[-1]) * len(sequence) > tokens - len(sequence) // 2:
                groups.append([])
            groups[-1].append(sequence)
        author.shuffle(groups)
        yield from (stack(tokenizer, group) for group in groups)

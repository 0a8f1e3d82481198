"""What the turns of a conversation read through the expert cache, on routing that imitates V4.1-Flash's.

The routing has the reuse distances of a public trace of the real model (0xBakeer/deepseek-v41-flash-spark on GitHub),
and nothing else of it. LRU is the best policy for it by construction, so it cannot compare eviction rules.
"""

from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np

from ds4mlx.offload import cache as caching
from ds4mlx.offload.experts import ages_of

LAYERS = 40
EXPERTS = 384
CHOSEN = 6

# The share of choices that fall among a layer's most recently used experts, by how many of those are counted.
_RECENT = (0, 6, 12, 25, 50, 75, 100, 112.5, 125, 150, 200, 384)
_SHARE = (0, 0.33, 0.46, 0.585, 0.723, 0.805, 0.855, 0.875, 0.891, 0.917, 0.954, 1)


class Turn(NamedTuple):
    """The experts that a turn reads for its prompt and for its reply, and those that it copies."""

    prompt: float
    reply: float
    copies: float


def imitated_routing(tokens, seed=0):
    """Keys, [tokens, layer, chosen]."""
    random = np.random.default_rng(seed)
    keys = np.empty((tokens, LAYERS, CHOSEN), int)
    for layer in range(LAYERS):
        by_recency = (layer * EXPERTS + random.permutation(EXPERTS)).tolist()
        drawn = np.interp(random.random((tokens, CHOSEN)), _SHARE, _RECENT).astype(int)
        for token, wanted in enumerate(drawn.tolist()):
            ranks = []
            for rank in wanted:
                while rank in ranks:
                    rank = (rank + 1) % EXPERTS
                ranks.append(rank)
            keys[token, layer] = chosen = [by_recency[rank] for rank in ranks]
            for rank in sorted(ranks, reverse=True):
                del by_recency[rank]
            by_recency[:0] = chosen
    return keys


class _CountingSlots:
    """In place of `Slots`: it moves no bytes."""

    def __init__(self, forms, count, loader):
        self.count = count
        self.reads = 0
        self.copies = 0

    def read(self, slot, expert, priority):
        self.reads += 1

    def copy(self, slot, source):
        self.copies += 1

    def promote(self, slot):
        pass

    def is_from_disk(self, slot):
        return False


def mean_turn(keys, slots, prompt, reply, lead_in=1500):
    """The mean over the turns that follow `lead_in` decoded tokens. No guess is made, as there is no router."""
    layers = {str(layer): [[SimpleNamespace(form=None)]] * EXPERTS for layer in range(LAYERS)}
    with mock.patch.object(caching, "Slots", _CountingSlots):
        cache = caching.ExpertCache(layers, slots, None)
    counter = cache.slots

    def decode(tokens):
        for token in tokens.tolist():
            for layer, chosen in zip(cache.keys.values(), token, strict=True):
                cache.fetch(layer, chosen)

    decode(keys[:lead_in])
    turns = []
    for start in range(lead_in, len(keys) - prompt - reply, prompt + reply):
        counter.reads = 0
        counter.copies = 0
        cache.begin_prompt(prompt)
        for depth, layer in enumerate(cache.keys.values()):
            cache.fetch_for_prompt(layer, ages_of(keys[start : start + prompt, depth], 0))
        for_prompt = counter.reads
        decode(keys[start + prompt : start + prompt + reply])
        turns.append((for_prompt, counter.reads - for_prompt, counter.copies))
    return Turn(*np.mean(turns, axis=0).tolist())

"""What the turns of a conversation read through the expert cache, on routing that imitates V4.1-Flash's.

The routing has the reuse distances of a public trace of the real model (0xBakeer/deepseek-v41-flash-spark on GitHub),
and nothing else of it. LRU is the best policy for it by construction, so it cannot compare eviction rules.
"""

from typing import NamedTuple

import numpy as np

from ds4mlx.engine.memory.plan import TRACED_HITS, TRACED_SLOTS
from ds4mlx.offload.cache import ActivePrompt, ExpertCache, Usage
from ds4mlx.offload.experts import ages_of

LAYERS = 40
EXPERTS = 384
CHOSEN = 6


class Turn(NamedTuple):
    """The experts that a turn reads for its prompt and for its reply."""

    prompt: float
    reply: float


def imitated_routing(tokens, seed=0):
    """Keys, [tokens, layer, chosen]."""
    random = np.random.default_rng(seed)
    keys = np.empty((tokens, LAYERS, CHOSEN), int)
    for layer in range(LAYERS):
        by_recency = (layer * EXPERTS + random.permutation(EXPERTS)).tolist()
        drawn = (np.interp(random.random((tokens, CHOSEN)), TRACED_HITS, TRACED_SLOTS) / LAYERS).astype(int)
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

    def __init__(self, count):
        self.count = count
        self.filling = {}
        self.reads = 0

    def read(self, slot, expert, priority):
        self.reads += 1

    def copy(self, slot, other, source):
        pass

    def cancel_all(self):
        return []

    def reset(self):
        pass


def mean_turn(keys, slots, prompt, reply, borrowed=0, lead_in=1500):
    """The mean over the turns that follow `lead_in` decoded tokens. No guess is made, as there is no router.

    `borrowed` of the slots are in a second cache, which serves its share of the layers except in a long prompt.
    """
    usage = Usage({str(layer): [None] * EXPERTS for layer in range(LAYERS)})
    layers = list(usage.layers.values())
    main, second = (ExpertCache(usage, _CountingSlots(count)) for count in (slots - borrowed, borrowed))
    served = layers[: round(LAYERS * borrowed / slots)]

    def decode(tokens):
        for token in tokens.tolist():
            for layer, chosen in zip(layers, token, strict=True):
                (second if layer in served else main).fetch(layer, chosen)

    def prefill(tokens):
        active = ActivePrompt(len(tokens))
        if active.is_long:
            second.move_to(main, served)
        usage.begin(active)
        for depth, layer in enumerate(layers):
            cache = second if layer in served and not active.is_long else main
            cache.fetch_for_prompt(active, layer, ages_of(tokens[:, depth], 0))
        usage.end(active)
        main.move_to(second, served)

    def reads_of(work, tokens):
        before = main.slots.reads + second.slots.reads
        work(tokens)
        return main.slots.reads + second.slots.reads - before

    decode(keys[:lead_in])
    turns = []
    for start in range(lead_in, len(keys) - prompt - reply, prompt + reply):
        end = start + prompt
        turns.append((reads_of(prefill, keys[start:end]), reads_of(decode, keys[end : end + reply])))
    return Turn(*np.mean(turns, axis=0).tolist())

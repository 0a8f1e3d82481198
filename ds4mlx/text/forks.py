"""Where an agent's other prompts are likely to depart from this one.

The prefix cache learns such a place from the second prompt, which by then has had to start from the beginning. A
snapshot that the first prompt leaves there spares it that.
"""

import re
from bisect import bisect_right
from itertools import accumulate, islice, takewhile

from ds4mlx.text.tokenizer import Tokenizer

_FORKS = (
    re.compile(rb"^<env>|^ *Today's date", re.MULTILINE),  # tomorrow, and in another folder
    # The tool that starts subagents. They lack it, and in a plan mode it lists other agents.
    re.compile(rb'^\{"name": "(?i:task|agent)"', re.MULTILINE),
)
_EARLIEST = 1024  # a shorter prefix is not worth the work of a snapshot
_LATEST = 32_768


def likely_forks(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Lengths of prefixes of `ids`, all within its system prompt."""
    system = list(islice(takewhile(lambda token: token != tokenizer.user_id, ids), _LATEST))
    if not _EARLIEST <= len(system) < len(ids):
        return []
    pieces = list(map(tokenizer.token_bytes, system))
    text = b"".join(pieces)
    ends = list(accumulate(map(len, pieces)))
    forks = (bisect_right(ends, found.start()) for pattern in _FORKS if (found := pattern.search(text)))
    return [fork for fork in forks if fork >= _EARLIEST]

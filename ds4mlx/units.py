"""How counts and numbers of bytes are written, in messages and reports alike."""

import math


def format_bytes(count: float, *, round_up: bool = False) -> str:
    """A number of bytes in decimal units, as the Finder and the Hub show them: '7.9 GB', '510 GB'.

    Use `round_up` for an amount that the reader must provide, so that providing what is written is enough.
    """
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * scale:
            value = count / scale
            decimals = 1 if value < 99.95 else 0
            if round_up:
                value = math.ceil(value * 10**decimals) / 10**decimals
            return f"{value:.{decimals}f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    """'1 token', '4,096 tokens'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

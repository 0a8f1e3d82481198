"""Triple quotes around a message, or a command's argument, of several lines."""

import re

QUOTES = '"""'

_OPENING = re.compile(rf"\s*(?:/[A-Za-z]+\s+)?{QUOTES}")


def is_open(text: str) -> bool:
    """Whether what has been typed begins with triple quotes that are not closed yet. Pairs inside do not count."""
    return bool(_OPENING.match(text)) and text.count(QUOTES) % 2 == 1


def unquoted(text: str) -> str:
    """`text` without the triple quotes that enclose it. Pasted code that begins with a docstring stays as it is."""
    bare = text.strip()
    is_enclosed = bare.startswith(QUOTES) and bare.removeprefix(QUOTES).endswith(QUOTES)
    inner = bare.removeprefix(QUOTES).removesuffix(QUOTES)
    if is_enclosed and (QUOTES not in inner or (inner.startswith("\n") and inner.endswith("\n"))):
        return inner.strip("\n")
    return text

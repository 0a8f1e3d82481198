"""The size of a request's text, found without parsing it. Parsed JSON can take twenty times its bytes."""

import re

_BASE64 = re.compile(rb'(?:;base64,|"data": ?")(?=[^"]{256})')  # the start of a data URL's bytes, or of Anthropic's


def has_more_text(body: bytes | bytearray, limit: int) -> bool:
    """Whether over `limit` bytes of a JSON body lie outside strings of base64. It searches no more than that many."""
    place = 0
    while len(body) - place > limit:
        start = _BASE64.search(body, place, place + limit)
        if not start:
            return True
        limit -= start.end() - place
        place = body.find(b'"', start.end())
        if place < 0:  # it is cut off, as the parser will say
            break
    return False

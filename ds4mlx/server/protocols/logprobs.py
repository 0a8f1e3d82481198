"""Log probabilities in OpenAI's two shapes."""

from __future__ import annotations

from collections.abc import Iterable

from ds4mlx.outputs import TokenLogprob
from ds4mlx.text.json_values import Json


def token_entries(tokens: Iterable[TokenLogprob]) -> list[Json]:
    """As in Chat Completions and Responses."""
    return [_entry(token) | {"top_logprobs": list(map(_entry, token.top))} for token in tokens]


def legacy_columns(tokens: list[TokenLogprob], offsets: list[int]) -> Json:
    """As in Completions, where the alternatives include the token itself."""
    return {
        "tokens": [spelling(token.bytes) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [{spelling(each.bytes): each.logprob for each in (*token.top, token)} for token in tokens],
        "text_offset": offsets,
    }


def spelling(data: bytes) -> str:
    """A token's text. A part of a character is written out in OpenAI's way, so that no two tokens look alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _entry(token: TokenLogprob) -> Json:
    return {"token": spelling(token.bytes), "logprob": token.logprob, "bytes": list(token.bytes)}

"""Tokenizers and hand-written replies, for tests that need no model."""

import json

from ds4mlx.config import Config
from ds4mlx.text.reply import ReplyParser
from ds4mlx.text.tokenizer import Tokenizer

END = "<｜end▁of▁sentence｜>"
DSML = "｜DSML｜"
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": {"type": "object"}}}
    for name in ("read", "run")
]


def open_tokenizer(folder, **changes):
    return Tokenizer(folder, Config.from_dict(json.loads((folder / "config.json").read_text()) | changes))


def parameter(name, value, string="true"):
    return f'<{DSML} parameter name="{name}" string="{string}">{value}</{DSML} parameter>\n'


def invoke(name, *parameters):
    return f'<{DSML} invoke name="{name}">\n{"".join(parameters)}</{DSML} invoke>\n'


def calls(*invokes):
    return f"\n\n<{DSML} calls>\n{''.join(invokes)}</{DSML} calls>"


def sampled(tokenizer, text):
    """The ids of `text` as a model would write it, control tokens included."""
    return tokenizer.native.encode(text)


def respelled(tokenizer, ids, random):
    """The same bytes in other tokens: each is kept, or split into single bytes."""
    by_spelling = {spelling: token for token, spelling in tokenizer.spellings.items()}
    split = []
    for token in ids:
        spelling = tokenizer.spellings[token]
        keep = "｜" in spelling or "think>" in spelling or random.random() < 0.5
        split += [token] if keep else [by_spelling[byte] for byte in spelling]
    return split


def parse(tokenizer, prompt, ids):
    """The finished parser, and every piece that it gave."""
    parser, pieces = ReplyParser(tokenizer, prompt), []
    for token in ids:
        pieces += parser.push(token)
    return parser, pieces + parser.finish(ended=ids[-1] == tokenizer.eos_id)

"""Tokenizers and hand-written replies, for tests that need no model."""

from ds4mlx.options import GenerationOptions
from ds4mlx.text.reply import ReplyParser
from tests.support.scripted import DSML, END, calls, invoke, open_tokenizer, parameter, sampled  # noqa: F401

TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": {"type": "object"}}}
    for name in ("read", "run")
]


def respelled(tokenizer, ids, random):
    """The same bytes in other tokens: each is kept, or split into single bytes."""
    by_spelling = {spelling: token for token, spelling in tokenizer.spellings.items()}
    split = []
    for token in ids:
        spelling = tokenizer.spellings[token]
        keep = "｜" in spelling or "think>" in spelling or random.random() < 0.5
        split += [token] if keep else [by_spelling[byte] for byte in spelling]
    return split


def parse(tokenizer, prompt, ids, **options):
    """The finished parser, and every piece that it gave."""
    parser, pieces = ReplyParser(tokenizer, prompt, GenerationOptions(**options)), []
    for token in ids:
        pieces += parser.push(token)
    return parser, pieces + parser.finish(ended=ids[-1] == tokenizer.eos_id)

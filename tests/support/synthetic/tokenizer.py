"""A made-up tokenizer with the release's pipeline and control tokens, and the classes that Engram folds it into."""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from typing import Any

Json = dict[str, Any]

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
PAD = "<｜▁pad▁｜>"
NOISE = "<｜System｜>"
IMAGE = "<｜deepseek_image｜>"  # the release drafts from its System token
MARKERS = [
    NOISE, "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜", "<｜latest_reminder｜>",
    "<｜action｜>", "<｜query｜>", "<｜authority｜>", "<｜domain｜>", "<｜title｜>", "<｜read_url｜>",
    "<｜fim▁hole｜>", "<｜fim▁begin｜>", "<｜fim▁end｜>",
]  # fmt: skip
VISION_MARKERS = [IMAGE] + [f"<｜{s}{t}｜>" for t in ("polygon", "point", "box", "ref") for s in ("/", "")]
SPLITS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",  # Chinese and Japanese
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
LOOKALIKES = "The the THE café Café cafe é É ß ﬁ fi \uff21 中 文\n\n"  # tokens that Engram must fold together
CORPUS = LOOKALIKES * 8 + (
    "The user asks a question and the assistant thinks, then answers in the same language. "
    "You are a helpful assistant. You have access to a set of tools to help answer the question. "
    "Reasoning effort: the higher the value, the more thorough the reasoning. Hello, hello world! "
    "Tool calls invoke a function by name with a string parameter; the result is returned as JSON. "
    "What is the weather in the city today? It is raining there, and that is all for this test.\n"
    "    def main(): return value if true else false\n"
)


@functools.cache
def byte_symbols() -> list[str]:
    """The printable character that byte-level BPE uses for each byte."""
    spare = itertools.count(256)
    return [chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(spare)) for b in range(256)]


def learn_merges(count: int) -> list[tuple[str, str]]:
    """`count` merges: those the corpus supports, then letter strings as filler."""
    symbols = byte_symbols()
    words = [[symbols[b] for b in w.encode()] for w in re.findall(r" ?[^\W\d_]+|\n+| {2,}", CORPUS)]
    merges: dict[str, tuple[str, str]] = {}
    while len(merges) < count:
        pairs = Counter(p for w in words for p in itertools.pairwise(w))
        if not pairs:
            break
        left, right = max(pairs, key=pairs.__getitem__)
        merges.setdefault(left + right, (left, right))
        for word in words:
            for i in range(len(word) - 2, -1, -1):
                if word[i : i + 2] == [left, right]:
                    word[i : i + 2] = [left + right]
    letters = "etaoinshrdlucmfwygpbETAOIN"
    filler = ("".join(s) for n in itertools.count(2) for s in itertools.product(letters, repeat=n))
    while len(merges) < count:
        text = next(filler)
        merges.setdefault(text, (text[:-1], text[-1]))
    return list(merges.values())


def build_tokenizer(vocab_size: int) -> Json:
    """A byte-level BPE with the release's pipeline and control tokens."""
    first = [BOS, EOS, PAD]
    last = MARKERS + VISION_MARKERS
    smallest = len(first) + 256 + len(last)
    if vocab_size < smallest:
        raise ValueError(f"vocab_size must be at least {smallest}")
    merges = learn_merges(vocab_size - smallest)
    vocab = first + byte_symbols() + [a + b for a, b in merges]
    added = [*enumerate(first), *enumerate(last, len(vocab))]
    flags = {"single_word": False, "lstrip": False, "rstrip": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
    splits = [{"type": "Split", "pattern": {"Regex": r}, "behavior": "Isolated", "invert": False} for r in SPLITS]
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": i, "content": t, **flags, "normalized": t in MARKERS, "special": t not in MARKERS} for i, t in added
        ],
        "normalizer": {"type": "Sequence", "normalizers": []},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*splits, {**byte_level, "add_prefix_space": False, "use_regex": False}],
        },
        "post_processor": {**byte_level, "trim_offsets": False},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": None,
            "continuing_subword_prefix": None,
            "end_of_word_suffix": None,
            "fuse_unk": False,
            "byte_fallback": False,
            "vocab": {t: i for i, t in enumerate(vocab)},
            "merges": [f"{a} {b}" for a, b in merges],
        },
    }


def tokenizer_config(max_length: int) -> Json:
    def token(text: str) -> Json:
        flags = {"lstrip": False, "normalized": True, "rstrip": False, "single_word": False}
        return {"__type": "AddedToken", "content": text, **flags}

    return {
        "add_bos_token": False,
        "add_eos_token": False,
        "bos_token": token(BOS),
        "clean_up_tokenization_spaces": False,
        "eos_token": token(EOS),
        "legacy": True,
        "model_max_length": max_length,
        "pad_token": token(EOS),
        "sp_model_kwargs": {},
        "unk_token": None,
        "tokenizer_class": "PreTrainedTokenizerFast",
    }


def compressed_token_ids(tokenizer: Json) -> list[int]:
    """Each token's class when case, accents and surrounding blanks are ignored."""
    pieces = {i: t for t, i in tokenizer["model"]["vocab"].items()}
    pieces |= {t["id"]: t["content"] for t in tokenizer["added_tokens"]}
    byte_of = {c: b for b, c in enumerate(byte_symbols())}
    blanks = "".join(c for c in map(chr, range(0x3001)) if c.isspace() and c not in "\x1c\x1d\x1e\x1f")

    def key(piece: str) -> str:
        spelled = all(c in byte_of for c in piece)
        text = bytes(byte_of[c] for c in piece).decode(errors="replace") if spelled else piece
        if "\ufffd" in text:
            return piece
        split = unicodedata.normalize("NFKD", text)
        bare = "".join(c.lower() for c in split if not unicodedata.category(c).startswith("M"))
        bare = re.sub(r"[ \t\r\n]+", " ", bare)
        return bare if bare == " " else bare.strip(blanks) or text

    classes: dict[str, int] = {}
    return [classes.setdefault(key(pieces[i]), len(classes)) for i in range(len(pieces))]

"""The demo's tokenizer: byte-level BPE with the release's control tokens, learned on the demo's own conversations."""

import json
import re
from collections.abc import Iterator

import deepseek_recipe as recipe
import tokenizers

from demo.conversations import Author, Json
from tests.support.synthetic.tokenizer import BOS, EOS, MARKERS, PAD, VISION_MARKERS, build_tokenizer, byte_symbols

# A capital takes no leading space, so that a city is the same tokens in a question and in a tool call.
WORD = r" ?ds4mlx| ?[a-z_]+|[A-Z][A-Za-z]*|[0-9]| ?[!-/:-@\[-`{-~]+|\n+"


def boilerplate() -> list[str]:
    """The fixed stretches of text that DeepSeek's prompt format puts around efforts, tools, calls and results."""
    gap = "§"
    messages = [
        recipe.SystemMessage(gap),
        recipe.UserMessage(gap),
        recipe.AssistantMessage("", gap, [recipe.ToolCall("call", gap, json.dumps({gap: gap}))]),
        recipe.ToolMessage(gap, "call"),
    ]
    conversation = recipe.Conversation(messages, tools=[recipe.ToolDefinition(gap, gap, {gap: gap})])
    prompt = recipe.DeepseekV41Encoding().render_conversation(conversation).prompt
    gaps = [gap, "75", '"}}', *map(re.escape, [BOS, EOS, *MARKERS])]
    pieces = {piece for piece in re.split("|".join(gaps), prompt) if len(piece) > 3}
    return sorted(pieces, key=lambda piece: (-len(piece), piece))


def sample_text(author: Author) -> Iterator[str]:
    for _ in range(4000):
        conversation = author.conversation()
        yield from (json.dumps(tool["function"]["parameters"]) for tool in conversation.tools or ())
        yield from (tool["function"]["name"] for tool in conversation.tools or ())
        for message in conversation.messages:
            # Emoji and CJK stay single bytes, as the rare ones do in the release, so that streaming has to join them.
            yield re.sub(r"[^\0-~]", "\n", f"{message.get('reasoning_content', '')}\n{message['content']}")


def learn_tokenizer(size: int, author: Author) -> Json:
    """A tokenizer.json of `size` tokens, in which each piece of boilerplate is one: prompts stay short."""
    first = [BOS, EOS, PAD]
    last = MARKERS + VISION_MARKERS
    phrases = boilerplate()
    document = build_tokenizer(len(first) + 256 + len(last))
    phrase = "|".join(re.escape(piece).replace("\\\n", "\\n") for piece in phrases)
    split, *_, byte_level = document["pre_tokenizer"]["pretokenizers"]
    splits = [split | {"pattern": {"Regex": pattern}} for pattern in (phrase, f"{phrase}|{WORD}")]
    document["pre_tokenizer"]["pretokenizers"] = [*splits, byte_level]

    learner = tokenizers.Tokenizer.from_str(json.dumps(document | {"added_tokens": []}))
    symbols = byte_symbols()
    room = size - len(first) - len(phrases) - len(last)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=room, initial_alphabet=symbols, show_progress=False)
    learner.train_from_iterator((re.sub(phrase, "\n", text) for text in sample_text(author)), trainer)
    learned = json.loads(learner.to_str())["model"]

    vocab = [*first, *learned["vocab"], *("".join(symbols[b] for b in piece.encode()) for piece in phrases)]
    for token in document["added_tokens"]:
        token["id"] = (vocab + last).index(token["content"])
    document["model"] |= {
        "ignore_merges": True,  # a whole piece that is in the vocabulary needs no merges that lead to it
        "vocab": {token: i for i, token in enumerate(vocab)},
        "merges": [" ".join(pair) for pair in learned["merges"]],
    }
    return document

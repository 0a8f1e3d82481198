"""Models for the real sampler: one that wants to write a given text, and one that has no idea."""

import mlx.core as mx
import numpy as np

from ds4mlx.grammar import reply_grammar
from ds4mlx.grammar.constraint import Constraint
from ds4mlx.sampling import Sampler, SamplingParams
from ds4mlx.text.conversation import AnswerFormat, Conversation, Message
from ds4mlx.text.prompt import encode_conversation, encode_prompt
from tests.text.scripted import sampled


def tool(name, properties=None, required=(), strict=False, **keywords):
    parameters = {"type": "object", **keywords}
    if properties is not None:
        parameters |= {"properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def ask(tokenizer, **options):
    return encode_prompt(tokenizer, "Hi", **{"think": False} | options)


def ask_for(tokenizer, **answer_format):
    conversation = Conversation([Message("user", ["Hi"])], answer_format=AnswerFormat(**answer_format), think=False)
    return encode_conversation(tokenizer, conversation)


def can_write(tokenizer, prompt, text, **options):
    """Whether the sampler lets a model write `text`, or these ids."""
    constraint = Constraint(reply_grammar(tokenizer, prompt, **options))
    for token in sampled(tokenizer, text) if isinstance(text, str) else text:
        allowed = constraint.allowed()
        if (allowed is not None and not allowed[0, token]) or constraint.accept([token]) != [token]:
            return False
    return True


def babble(tokenizer, prompt, seed, *, bias=(), limit=3000, **options):
    """The ids that flat logits give. Tokens that close something are favoured, so that the reply ends."""
    closers = {token: 4.0 for token in range(tokenizer.size) if tokenizer.token_bytes(token) in CLOSERS}
    closers |= {tokenizer.dsml_id: 12.0, tokenizer.eos_id: 2.0}
    params = SamplingParams(seed=seed, logit_bias=closers | dict(bias))
    sampler = Sampler(params, tokenizer.size, prompt.ids, reply_grammar(tokenizer, prompt, **options))
    flat = mx.array(np.zeros((1, tokenizer.size), np.float32))
    ids = []
    while ids[-1:] != [tokenizer.eos_id] and len(ids) < limit:
        ids += sampler.accept(sampler.choose(flat).tolist())
    return ids


CLOSERS = b'"', b"}", b"]", b",", b"<", b"/", b"</"

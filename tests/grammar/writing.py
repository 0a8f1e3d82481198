"""Models for the real sampler: one that wants to write a given text, and one that has no idea."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from ds4mlx.grammar import reply_grammar
from ds4mlx.grammar.constraint import Constraint
from ds4mlx.options import GenerationOptions
from ds4mlx.sampling import Sampler
from ds4mlx.text.answers import AnswerFormat
from ds4mlx.text.conversation import Conversation, Message
from ds4mlx.text.prompt import InputProcessor
from tests.support.scripted import encode_prompt, sampled


def tool(name, properties=None, required=(), strict=False, **keywords):
    parameters = {"type": "object", **keywords}
    if properties is not None:
        parameters |= {"properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def ask(tokenizer, **options):
    return encode_prompt(tokenizer, "Hi", **{"think": False} | options)


def ask_for(tokenizer, **answer_format):
    conversation = Conversation([Message("user", ["Hi"])], answer_format=AnswerFormat(**answer_format), think=False)
    return InputProcessor(tokenizer, 1 << 20).encode_conversation(conversation)


def grammar_for(tokenizer, prompt, lenient=False, **options):
    return reply_grammar(tokenizer, replace(prompt, lenient=lenient), GenerationOptions(**options))


def sampler_for(tokenizer, prompt, **options):
    grammar = grammar_for(tokenizer, prompt, **options)
    return Sampler(GenerationOptions(**options), tokenizer.size, prompt.ids, grammar, tokenizer.eos_id)


def can_write(tokenizer, prompt, reply, **options):
    """Whether the sampler lets a model write a text, or these ids."""
    constraint = Constraint(grammar_for(tokenizer, prompt, **options))
    for token in sampled(tokenizer, reply) if isinstance(reply, str) else reply:
        allowed = constraint.allowed()
        if (allowed is not None and not allowed[0, token]) or constraint.accept([token]) != [token]:
            return False
    return True


def babble(tokenizer, prompt, seed, *, bias=(), limit=3000, **options):
    """The ids that flat logits give. Tokens that close something are favoured, so that the reply ends."""
    closers = {token: 4.0 for token in range(tokenizer.size) if tokenizer.token_bytes(token) in CLOSERS}
    closers |= {tokenizer.dsml_id: 12.0, tokenizer.eos_id: 2.0}
    sampler = sampler_for(tokenizer, prompt, seed=seed, logit_bias=closers | dict(bias), **options)
    flat = mx.array(np.zeros((1, tokenizer.size), np.float32))
    ids = []
    while ids[-1:] != [tokenizer.eos_id] and len(ids) < limit:
        ids += sampler.accept(sampler.choose(flat).tolist())
    return ids


CLOSERS = b'"', b"}", b"]", b",", b"<", b"/", b"</"

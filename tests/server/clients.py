"""One conversation through each API, held with the official clients in the way that an agent holds it."""

import json
from dataclasses import dataclass

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState


@dataclass
class Answer:
    text: str
    reasoning: str
    calls: list  # (id, name, arguments)
    reason: str
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int


class Conversation:
    """`tools` are Chat Completions functions. Every answer is added to the history as the client returned it."""

    def __init__(self, client, stream=False, tools=()):
        self.client, self.stream, self.history = client, stream, []
        self.tools = [tool["function"] for tool in tools]

    def say(self, text, /, **options):
        self.history.append({"role": "user", "content": text})
        return self.send(**options)

    def report(self, answer, result, **options):
        self.history += self.results([call[0] for call in answer.calls], result)
        return self.send(**options)


class Chat(Conversation):
    path, stop, called, cut = "/v1/chat/completions", "stop", "tool_calls", "length"
    limit = "max_completion_tokens"

    def results(self, ids, result):
        return [{"role": "tool", "tool_call_id": call_id, "content": result} for call_id in ids]

    def send(self, **options):
        tools = [{"type": "function", "function": tool} for tool in self.tools] or openai.omit
        request = {"model": "gpt-any", "messages": self.history, "tools": tools, "extra_body": options}
        if self.stream:
            state = ChatCompletionStreamState()
            for chunk in self.client.chat.completions.create(stream=True, **request):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = self.client.chat.completions.create(**request)
        message, usage = reply.choices[0].message, reply.usage
        self.history.append(message.model_dump(exclude_none=True))
        calls = [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
        counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
        reasoning = getattr(message, "reasoning_content", None) or ""
        return Answer(message.content or "", reasoning, calls, reply.choices[0].finish_reason, *counts)


class Responses(Conversation):
    path, stop, called, cut = "/v1/responses", "completed", "completed", "max_output_tokens"
    limit = "max_output_tokens"

    def results(self, ids, result):
        return [{"type": "function_call_output", "call_id": call_id, "output": result} for call_id in ids]

    def send(self, **options):
        tools = [{"type": "function", **tool} for tool in self.tools]
        request = {"model": "gpt-any", "input": self.history, "tools": tools, "extra_body": options}
        if self.stream:
            with self.client.responses.stream(**request) as stream:
                events = list(stream)
            reply = events[-1].response
            assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == reply.output_text
        else:
            reply = self.client.responses.create(**request)
        self.history += [item.model_dump(exclude_none=True, warnings=False) for item in reply.output]
        reasoning = "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.content)
        calls = [(i.call_id, i.name, json.loads(i.arguments)) for i in reply.output if i.type == "function_call"]
        reason, usage = reply.incomplete_details.reason if reply.incomplete_details else reply.status, reply.usage
        counts = usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens
        return Answer(reply.output_text, reasoning, calls, reason, *counts)


class Messages(Conversation):
    path, stop, called, cut = "/v1/messages", "end_turn", "tool_use", "max_tokens"
    limit = "max_tokens"

    def results(self, ids, result):
        return [
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": i, "content": result} for i in ids]}
        ]

    def send(self, **options):
        tools = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in self.tools
        ]
        request = {"model": "claude-any", "max_tokens": 2000, "messages": self.history, "tools": tools}
        if self.stream:
            with self.client.messages.stream(**request, extra_body=options) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.client.messages.create(**request, extra_body=options)
        self.history.append({"role": "assistant", "content": reply.content})
        text, reasoning = (
            "".join(getattr(block, kind) for block in reply.content if block.type == kind)
            for kind in ("text", "thinking")
        )
        calls = [(block.id, block.name, block.input) for block in reply.content if block.type == "tool_use"]
        cached = reply.usage.cache_read_input_tokens
        counts = reply.usage.input_tokens + cached, cached, reply.usage.output_tokens
        return Answer(text, reasoning, calls, reply.stop_reason, *counts)


APIS = [Chat, Responses, Messages]
STATUS_ERRORS = openai.APIStatusError, anthropic.APIStatusError


def connect(api, url, key="unused"):
    options = {"api_key": key, "max_retries": 0, "timeout": 300}
    plain = {"trust_env": False, "verify": False}  # no proxy of this machine's, and no certificates to load
    if api is Messages:
        return anthropic.Anthropic(base_url=url, http_client=anthropic.DefaultHttpxClient(**plain), **options)
    return openai.OpenAI(base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(**plain), **options)

"""The output of OpenAI's Responses API."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from itertools import count
from typing import Any, Self

from ds4mlx.outputs import TokenLogprob
from ds4mlx.server.protocols.options import option
from ds4mlx.server.protocols.writer import (
    ChoiceOptions,
    OutputBlock,
    ResponseOptions,
    ResponseWriter,
    logprob_entries,
    server_event,
)
from ds4mlx.text.json_values import Json, as_list, as_object, as_text, first_given, well_formed
from ds4mlx.text.prompt import Prompt

_EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
_SUMMARIES = "auto", "concise", "detailed"
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc"}
# The tools that the API defines and the client runs, each with the field that holds a call's arguments as an object.
_ARGUMENT_FIELDS = {"tool_search": "arguments", "shell": "action", "local_shell": "action", "apply_patch": "operation"}


class ResponsesWriter(ResponseWriter):
    """The writer of an OpenAI response."""

    id_prefix = "resp_"

    def __init__(self, options: ResponseOptions, choice: ChoiceOptions) -> None:
        super().__init__(options, choice)
        self._sequence_numbers = count()
        self._settings = _settings(options.body, choice.prompt)
        # Many clients show only summaries. The model writes none, so those that ask for one get the whole reasoning.
        self._has_summary = self._settings["reasoning"]["summary"] is not None

    def open(self) -> str:
        """The openai client takes no event before response.created."""
        waiting = self._response("in_progress")
        return self._event("created", response=waiting) + self._event("in_progress", response=waiting)

    def keep_alive_event(self) -> str:
        """Codex's idle timer ignores comments."""
        return self.progress_event({})

    def progress_event(self, fields: Json) -> str:
        short: Json = self._response("in_progress") | {"instructions": None, "tools": []}
        return self._event("in_progress", response=short, **fields)

    def failure_event(self, error: Json) -> str:
        """The openai client looks for `error`, and Codex for a failed response."""
        cause = {"code": "server_error", "message": error["error"]["message"]}
        return self._event("failed", response=self._response("failed") | {"error": cause}, **error)

    def block_start_events(self, block: OutputBlock) -> str:
        if block.tool.kind in _ARGUMENT_FIELDS:  # such an item is not valid without its arguments
            return ""
        events = self._output_event("added", status="in_progress")
        if block.kind != "call":
            events += self._content_event("content_part.added", part=_part(block))
        if block.kind == "reasoning":
            events += self._summary_event("part.added", part=_summary(block))
        return events

    def block_delta_events(self, block: OutputBlock, text: str, logprobs: Sequence[TokenLogprob]) -> str:
        if block.kind == "reasoning":
            return self._content_event("reasoning_text.delta", delta=text) + self._summary_event(
                "text.delta", delta=text
            )
        if block.kind == "text":
            return self._content_event("output_text.delta", delta=text, logprobs=logprob_entries(logprobs))
        return self._item_event("function_call_arguments.delta", delta=text) if block.tool.kind == "function" else ""

    def block_stop_events(self, block: OutputBlock) -> str:
        if block.kind == "reasoning":
            events = self._summary_event("text.done", text=block.text)
            events += self._summary_event("part.done", part=_summary(block))
            events += self._content_event("reasoning_text.done", text=block.text)
        elif block.kind == "text":
            events = self._content_event("output_text.done", text=block.text, logprobs=logprob_entries(block.logprobs))
        elif block.tool.kind == "function":
            events = self._item_event("function_call_arguments.done", arguments=block.text)
        elif block.tool.kind == "custom":
            events = self._item_event("custom_tool_call_input.delta", delta=block.freeform_input)
            events += self._item_event("custom_tool_call_input.done", input=block.freeform_input)
        else:
            events = self._output_event("added", status="in_progress")
        if block.kind != "call":
            events += self._content_event("content_part.done", part=_part(block))
        return events + self._output_event("done", status=self._status(block))

    def finish_events(self) -> str:
        response = self.document([self])
        return self._event(response["status"], response=response, **self.timings)

    def document(self, writers: Sequence[Self]) -> Json:
        stats = self.stats
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        }
        result = {"output": self.output(), "usage": usage, **self.timings}
        if self.is_cut_off and stats.generated_tokens:  # a request that only fills the cache is complete
            details = {"reason": "max_output_tokens", **self.finish_detail}
            return self._response("incomplete") | result | {"incomplete_details": details}
        return self._response("completed") | result | {"completed_at": int(time.time())}

    def output(self) -> list[Json]:
        """The response's items. If the reply was cancelled or has failed, those so far but for an unfinished call."""
        blocks = self.blocks
        if blocks and blocks[-1].kind == "call" and not self.is_done:
            blocks = blocks[:-1]
        return [self._item(index, self._status(block)) for index, block in enumerate(blocks)]

    def _response(self, status: str) -> Json:
        header = {"id": self.id, "object": "response", "created_at": self.options.created, "model": self.options.model}
        return header | {"status": status, "output": []} | self._settings

    def _status(self, block: OutputBlock) -> str:
        is_last_text = block is self.blocks[-1] and block.kind != "call"
        return "incomplete" if self.is_done and is_last_text and self.is_cut_off else "completed"

    def _item(self, index: int, status: str) -> Json:
        block = self.blocks[index]
        is_open = status == "in_progress"
        item: Json = {"id": self._item_id(index), "status": status}
        content = [] if is_open else [_part(block)]
        if block.kind == "reasoning":
            summary = [_summary(block)] if self._has_summary and not is_open else []
            return {
                "type": "reasoning",
                **item,
                "content": content,
                "summary": summary,
                "encrypted_content": item["id"],
            }
        if block.kind == "text":
            phase = "commentary" if self.has_calls else "final_answer"
            return {"type": "message", **item, "role": "assistant", "phase": phase, "content": content}
        item["call_id"] = block.call_id
        kind = block.tool.kind
        if kind == "tool_search":
            item["execution"] = "client"
        if kind in _ARGUMENT_FIELDS:
            return {"type": f"{kind}_call", **item, _ARGUMENT_FIELDS[kind]: json.loads(block.text)}
        item["name"] = block.tool.declared_name
        if block.tool.namespace:
            item["namespace"] = block.tool.namespace
        if kind == "custom":
            return {"type": "custom_tool_call", **item, "input": "" if is_open else block.freeform_input}
        return {"type": "function_call", **item, "arguments": block.text}

    def _item_id(self, index: int) -> str:
        block = self.blocks[index]
        kind = block.tool.kind if block.kind == "call" else block.kind
        return f"{_ID_PREFIXES.get(kind, 'tc')}_{self.options.id}_{index}"

    def _output_event(self, stage: str, status: str) -> str:
        index = len(self.blocks) - 1
        return self._event(f"output_item.{stage}", output_index=index, item=self._item(index, status))

    def _content_event(self, kind: str, **fields: Any) -> str:
        return self._item_event(kind, content_index=0, **fields)

    def _summary_event(self, kind: str, **fields: Any) -> str:
        return self._item_event(f"reasoning_summary_{kind}", summary_index=0, **fields) if self._has_summary else ""

    def _item_event(self, kind: str, **fields: Any) -> str:
        index = len(self.blocks) - 1
        return self._event(kind, item_id=self._item_id(index), output_index=index, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        name = f"response.{kind}"
        return server_event({"type": name, **fields, "sequence_number": next(self._sequence_numbers)}, name)


def is_stored(body: Json) -> bool:
    """Whether later requests may name this request's response and its items."""
    return body.get("store") is not False


def _part(block: OutputBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "annotations": [], "logprobs": logprob_entries(block.logprobs), "text": block.text}


def _summary(block: OutputBlock) -> Json:
    return {"type": "summary_text", "text": block.text}


def _settings(body: Json, prompt: Prompt) -> Json:
    """The fields in which a response repeats its request, and those that are empty until it ends."""
    defaults: Json = {
        **dict.fromkeys(("instructions", "max_output_tokens", "max_tool_calls", "previous_response_id")),
        **dict.fromkeys(("prompt_cache_key", "safety_identifier", "user")),
        **{"temperature": 1.0, "top_p": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
        **{"top_logprobs": 0, "metadata": {}},
    }
    given = {name: well_formed(body[name]) for name in defaults if first_given(body.get(name)) is not None}
    effort = option(body, "reasoning.effort")
    summary = option(body, "reasoning.summary", "reasoning.generate_summary")
    text_format = as_object(option(body, "text.format")) or {"type": "text"}
    return {
        **defaults,
        **given,
        **dict.fromkeys(("completed_at", "content_filters", "error", "incomplete_details", "moderation", "usage")),
        **{"background": False, "prompt_cache_retention": None, "service_tier": "default", "truncation": "disabled"},
        "store": is_stored(body),
        "tools": [_flat_tool(tool) for tool in as_list(first_given(well_formed(body.get("tools"))))],
        "tool_choice": _tool_choice(body, prompt),
        "parallel_tool_calls": prompt.parallel_tool_calls,
        "reasoning": {
            "effort": effort if effort in _EFFORTS else None,
            "summary": summary if summary in _SUMMARIES else None,
        },
        "text": {"format": well_formed(text_format), "verbosity": None},
    }


def _flat_tool(declaration: Json) -> Json:
    """A declaration in this API's shape, though it may have come in that of Chat Completions."""
    kind = as_text(declaration.get("type")) or "function"
    return (as_object(declaration.get(kind)) or declaration) | {"type": kind}


def _tool_choice(body: Json, prompt: Prompt) -> Json | str:
    given = as_object(body.get("tool_choice"))
    is_own_spelling = given.get("type") in ("function", "custom", "allowed_tools") and given["type"] not in given
    return well_formed(given) if is_own_spelling else prompt.tool_choice

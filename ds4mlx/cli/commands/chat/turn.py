"""A turn of a chat while its reply comes in."""

from ds4mlx import outputs as events
from ds4mlx.cli.commands.chat.transcript import Message
from ds4mlx.outputs import Done, Event


class Turn:
    """A prompt, and its reply so far. A retry or an edit leaves the earlier answer in place until it has its own."""

    def __init__(self, prompt: list[Message], before: list[Message]) -> None:
        """`before` is the conversation as it stands without this turn."""
        replaces_answer = len(prompt) < len(before) and bool(before[-1]["content"])
        self.prompt = prompt
        self.is_retry = replaces_answer and before[: len(prompt)] == prompt
        self.is_edit = replaces_answer and not self.is_retry
        self.reasoning: list[str] = []
        self.text: list[str] = []
        self._finished = False

    def add(self, event: Event) -> None:
        if isinstance(event, events.Reasoning):
            self.reasoning.append(event.text)
        elif isinstance(event, events.Text):
            self.text.append(event.text)
        self._finished = isinstance(event, Done)

    def applied_to(self, before: list[Message]) -> list[Message]:
        """The conversation with this turn, as far as it has come."""
        if self.is_retry and not self.text:
            return before
        if self.is_edit and not (self.text or self._finished):
            return [*before, self.prompt[-1]]
        reply = {"role": "assistant", "content": "".join(self.text)}
        if self.reasoning:
            reply["reasoning_content"] = "".join(self.reasoning)
        return [*self.prompt, reply] if self.reasoning or self.text or self._finished else self.prompt

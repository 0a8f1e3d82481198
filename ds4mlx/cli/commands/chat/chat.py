"""One conversation with one engine: its messages, its settings, and its file."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds4mlx.cli.commands.chat import library
from ds4mlx.cli.commands.chat.front import Front
from ds4mlx.cli.commands.chat.transcript import Message
from ds4mlx.cli.options import shown
from ds4mlx.cli.ui.status import early_end, status_line
from ds4mlx.cli.ui.wording import counted
from ds4mlx.engine.events import Done, Stats
from ds4mlx.engine.machine import awake
from ds4mlx.errors import ContextError, SessionFileError
from ds4mlx.text import events

if TYPE_CHECKING:
    from ds4mlx import Engine, Session

MAKE_ROOM = "/undo drops the last turn, /new starts afresh, and `ds4mlx chat --resume --context N` plans for more."


class Chat:
    """`messages` changes only when there is an answer to keep, so a failed or cancelled turn loses nothing."""

    def __init__(
        self,
        engine: Engine,
        front: Front,
        model: dict[str, Any],
        options: dict[str, Any],
        *,
        saving: bool,
        reasoning: bool,
    ) -> None:
        self.engine = engine
        self.front = front
        self.saving = saving
        self.shows_reasoning = reasoning
        self.options = options
        self._model = model
        self._flags = dict(options)
        self._begin(engine.session(), [], library.new_path())

    def _begin(self, session: Session, messages: list[Message], path: Path, *, named: bool = False) -> None:
        self._session = session
        self.messages = messages
        self.path = path
        self._named = named
        self._saved_at = library.changed_at(path)
        self.unanswered: list[Message] | None = None  # the whole prompt of a turn that gave no answer
        self.attachments: dict[Path, str] = {}  # for the next message
        self.stats: Stats | None = None

    def new(self) -> None:
        """Keeps the system prompt and the settings."""
        self._begin(self.engine.session(), self.messages[:1] if self.system else [], library.new_path())

    def resume(self, saved: library.SavedChat) -> None:
        self._begin(self.engine.restore(saved.path), saved.messages, saved.path, named=saved.notes.get("named", True))
        self.options = saved.notes.get("options", {}) | self._flags
        self.front.say(f"Resumed {saved.path.stem}: {counted(len(self.messages), 'message')}.")
        self.front.replay(self.messages)

    @property
    def system(self) -> str | None:
        return self.messages[0]["content"] if self.messages and self.messages[0]["role"] == "system" else None

    def set_system(self, text: str) -> None:
        def with_it(messages: list[Message]) -> list[Message]:
            rest = [message for message in messages if message["role"] != "system"]
            return [{"role": "system", "content": text}, *rest] if text else rest

        self.messages = with_it(self.messages)
        self.unanswered = self.unanswered and with_it(self.unanswered)
        self.save()

    @property
    def room(self) -> int:
        """About how many tokens the next message may have, after its files."""
        texts = [*(message["content"] for message in self.messages), *self.attachments.values()]
        return self.engine.context - sum(map(len, self.engine.tokenizer.encode_each(texts)))

    def last_prompt(self) -> list[Message]:
        """The conversation up to the user's latest message; empty if there is none."""
        asked = [index for index, message in enumerate(self.messages) if message["role"] == "user"]
        return self.unanswered or (self.messages[: asked[-1] + 1] if asked else [])

    def summary(self) -> str:
        """What bears on the next message."""
        parts = [f"+ {path.name}" for path in self.attachments] + [self.engine.name]
        parts += (f"{name.replace('_', '-')} {shown(value)}" for name, value in self.options.items())
        return " · ".join(parts if self.saving else [*parts, "not saved"])

    def send(self, text: str) -> None:
        content = "".join(self.attachments.values()) + text
        self.attachments = {}
        self.answer([*self.messages, {"role": "user", "content": content}])

    def answer(self, prompt: list[Message]) -> None:
        self.unanswered = prompt
        context = self.engine.context
        reasoning: list[str] = []
        text: list[str] = []
        view = self.front.reply(lambda: status_line(self._session.stats, context), reasoning=self.shows_reasoning)
        try:
            with awake(), view, closing(self._session.stream_generate(prompt, **self.options)) as stream:
                for event in stream:
                    view.show(event)
                    if isinstance(event, events.Reasoning | events.Text):
                        (text if isinstance(event, events.Text) else reasoning).append(event.text)
        except ContextError as error:
            unsent = "That message was not sent. /undo takes it back with any files, and /edit changes it. After that,"
            raise ContextError(f"{error}\n{unsent} {MAKE_ROOM}") from error
        except BaseException:
            if text:  # what the user has seen of an answer is part of the conversation
                self._keep(prompt, reasoning, text)
            raise
        assert isinstance(event, Done)
        if text or len(prompt) > len(self.messages) or not self.messages[-1]["content"]:
            self._keep(prompt, reasoning, text)
        else:
            self.front.say("That gave no answer, so the earlier one stays.", style="yellow")
            self.unanswered = None
        if reason := early_end(event.reply, context, self.options.get("max_tokens")):
            full = event.reply.stats.prompt_tokens + event.reply.stats.generated_tokens >= context
            self.front.say(f"{reason} {MAKE_ROOM}" if full else reason, style="yellow")
        self.front.say(status_line(event.reply.stats, context))

    def _keep(self, prompt: list[Message], reasoning: list[str], text: list[str]) -> None:
        reply = {"role": "assistant", "content": "".join(text)}
        self.messages = [*prompt, reply | {"reasoning_content": "".join(reasoning)} if reasoning else reply]
        self.unanswered = None
        self.stats = self._session.stats
        self.save()

    def save(self) -> None:
        """After each change. A failure is only reported: the conversation is still here, and /export can write it."""
        if not self.saving or not (self._saved_at or any(message["role"] == "user" for message in self.messages)):
            return
        if library.changed_at(self.path) not in (0, self._saved_at):
            self.path = library.new_path()
            self._named = False
            self.front.say(f"Another window has changed this chat. This one goes on as {self.path.stem}.")
        try:
            self._write(self.path, self._named)
        except SessionFileError as error:
            self.front.say(f"This turn is not saved: {error}", style="yellow")

    def save_as(self, path: Path) -> None:
        """Go on under a name. An earlier name of the user's keeps its copy; one that we made up does not."""
        self._write(path, named=True)
        if not self._named and path != self.path:
            self.path.unlink(missing_ok=True)
        self.path = path
        self._named = True

    def _write(self, path: Path, named: bool) -> None:
        self._session.messages = self.messages
        self._session.notes = {"model": self._model, "options": self.options, "named": named}
        self._session.save(path)
        self._saved_at = library.changed_at(path)

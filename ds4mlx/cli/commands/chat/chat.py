"""One conversation with a model: its messages, its settings, and its turns."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from ds4mlx import chats
from ds4mlx.attachments import Attachment, user_content
from ds4mlx.chats import ChatFile, Message, SavedChat
from ds4mlx.cli.commands.chat.ui import ChatUI
from ds4mlx.cli.opening import AnyEngine, cache_dirs
from ds4mlx.cli.options import shown
from ds4mlx.cli.ui.status import early_end, status_line
from ds4mlx.engine.machine import awake
from ds4mlx.errors import ContextError, Error, InputError
from ds4mlx.options import GenerationOptions
from ds4mlx.outputs import Done, Event, Reasoning, Reply, Stats, Text
from ds4mlx.settings import read_settings
from ds4mlx.streams import ReplyStream
from ds4mlx.units import counted

MAKE_ROOM = "/undo drops the last turn, /new starts afresh, and `ds4mlx chat --resume --context N` plans for more."
SAVE_SECONDS = 10  # between saves of a reply under way: what a crash can cost


class OpenTurn:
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
        if isinstance(event, Reasoning):
            self.reasoning.append(event.text)
        elif isinstance(event, Text):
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

    def is_replaceable_after(self, error: BaseException) -> bool:
        """Whether the user's next message should take this turn's place, now that `error` has ended its reply."""
        is_unwanted = isinstance(error, KeyboardInterrupt | InputError)  # it was stopped or refused
        return not self.text and (self.is_edit or (is_unwanted and not self.is_retry))


class Chat:
    """A conversation that is on disk before the model sees it. Only its messages are saved: the engine caches state."""

    def __init__(
        self,
        engine: AnyEngine,
        ui: ChatUI,
        model: dict[str, Any],
        flags: dict[str, Any],
        *,
        cache_dir: Path | None,
        reasoning: bool,
    ) -> None:
        """`model` is saved, to open it again. `flags` are generation options. With no `cache_dir`, nothing is saved."""
        self.engine = engine
        self.ui = ui
        self.saving = cache_dir is not None
        self.shows_reasoning = reasoning
        self.own_options = flags  # those that are saved with the chat
        self._flags = flags
        self._settings = read_settings(GenerationOptions)
        self._cache_dir = cache_dir
        self._model = model
        self._begin([], None)

    def _begin(self, messages: list[Message], saved: SavedChat | None) -> None:
        self.file = ChatFile(saved, self._cache_dir)
        self.messages = messages
        self.turn: OpenTurn | None = None  # under way, or else one with no answer, which the next message replaces
        self.attachments: list[Attachment] = []  # for the next message
        self.stats: Stats | None = None
        self._written: tuple[Any, ...] | None = None  # the messages and notes that this window last wrote
        self._warned_of: list[Message] | None = None  # the transcript that the user has been told is not saved

    def new(self) -> None:
        """Start another chat with the same system prompt and settings."""
        self.leave()
        self._begin(self.messages[:1] if self.system else [], None)

    def resume(self, saved: SavedChat) -> None:
        self.leave()
        self._begin(saved.messages, saved)
        self.own_options = saved.notes.get("options", {}) | self._flags
        self.shows_reasoning &= not saved.notes.get("hide_reasoning")
        if saved.damage:
            self.ui.say(f"{saved.path} is damaged, and has lost {saved.damage}.", style="yellow")
        self.ui.say(f"Resumed {saved.name}: {counted(len(self.messages), 'message')}.")
        self.ui.replay(self.messages)
        if self.messages and (self.messages[-1]["role"] == "user" or not self.messages[-1]["content"]):
            self.ui.say("The last message has no answer. /retry answers it, and /undo takes it back.")

    @property
    def options(self) -> dict[str, Any]:
        """The generation options for the next reply."""
        return self._settings | self.own_options

    @property
    def transcript(self) -> list[Message]:
        """The messages, with the open turn as far as it has come."""
        return self.turn.applied_to(self.messages) if self.turn else self.messages

    @property
    def system(self) -> str | None:
        return self.messages[0]["content"] if self.messages and self.messages[0]["role"] == "system" else None

    def set_system(self, text: str) -> None:
        self.messages = chats.with_system(self.messages, text)
        if self.turn:
            self.turn.prompt = chats.with_system(self.turn.prompt, text)
        self.save()

    def last_prompt(self) -> list[Message]:
        """The conversation up to the user's latest message; empty if there is none."""
        messages = self.turn.prompt if self.turn else self.messages
        asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
        return messages[: asked[-1] + 1] if asked else []

    def summary(self) -> str:
        """What bears on the next message."""
        parts = [f"+ {attachment.name}" for attachment in self.attachments] + [self.engine.name]
        parts += (f"{name.replace('_', '-')} {shown(value)}" for name, value in self.options.items())
        return " · ".join(parts if self.saving and not self.file.failing else [*parts, "not saved"])

    def attach(self, attachments: list[Attachment], *, is_sent_now: bool = False) -> None:
        """Add all of these to the next message or, if one does not fit the context, none."""
        kept = [attachment for attachment in self.attachments if attachment not in attachments]
        room = self.engine.status.context - self.engine.count_tokens([*self.messages, _message("", kept)])
        empty = self.engine.count_tokens([_message("", [])])
        lines = []
        for attachment in attachments:
            tokens = self.engine.count_tokens([_message("", [attachment])]) - empty
            if tokens >= room:
                raise InputError(
                    f"{attachment.name} is too large: it takes {tokens:,} tokens, and the context has room for "
                    f"{max(room, 0):,}. Give a part of it, start afresh with /new, or use a larger --context."
                )
            room -= tokens
            when = "" if is_sent_now else " will go with your next message"
            lines.append(f"{attachment.name} ({attachment.summary}, {counted(tokens, 'token')}){when}.")
            lines += filter(None, [attachment.notice])
        self.attachments = kept + attachments
        self.ui.say("\n".join(lines))

    def send(self, text: str) -> None:
        message = _message(text, self.attachments)
        self.attachments = []
        if self.turn:
            self.forget(self.turn.prompt[-1], successor=text)
        self.answer([*self.messages, message])

    def undo(self) -> None:
        """Take back the last turn, on disk too. If it is an edit with no answer, the turn that it edits stays."""
        *earlier, last = self.last_prompt()
        if not (self.turn and self.turn.is_edit):
            self.messages = earlier
        self.turn = None
        self.forget(last)
        self.save()
        self.ui.say(f"Took back “{chats.title([last])}”.")

    def forget(self, message: Message, successor: str = "") -> None:
        """Remove a message from the prompt cache on disk and the input history, unless `successor` repeats it."""
        is_repeated = bool(successor) and chats.typed_words(message) in successor
        if self.saving and not is_repeated:
            self.file.forget([message])

    def answer(self, prompt: list[Message]) -> None:
        self.turn = turn = OpenTurn(prompt, self.messages)
        self.save()
        try:
            reply = self._reply(turn)
        except ContextError as error:
            unsent = "That message was not sent. /undo takes it back with any files, and /edit changes it. After that,"
            raise ContextError(f"{error}\n{unsent} {MAKE_ROOM}") from error
        except Error as error:
            if not isinstance(error, InputError):
                error.add_note("The conversation is kept. /retry answers its last message, here or after --resume.")
            raise
        context = self.engine.status.context
        if turn.is_retry and not turn.text:
            self.ui.say("That gave no answer, so the earlier one stays.", style="yellow")
        if reason := early_end(reply, context, self.options.get("max_tokens")):
            is_full = reply.stats.prompt_tokens + reply.stats.generated_tokens >= context
            self.ui.say(f"{reason} {MAKE_ROOM}" if is_full else reason, style="yellow")
        self.ui.say(status_line(reply.stats, context))

    def _reply(self, turn: OpenTurn) -> Reply:
        """Generate and show the turn's reply. However that ends, what has been shown is saved."""
        try:
            stream = self.engine.submit(turn.prompt, self.options | {"cache_tag": self.file.tag})
            with stream, awake():
                self.file.cache_dirs |= cache_dirs(self.engine)
                self._show(stream, turn)
        except BaseException as error:
            if not turn.is_replaceable_after(error):
                self._close_turn()
            raise
        else:
            self._close_turn()
        finally:
            self.save()
        return stream.result()

    def _show(self, stream: ReplyStream, turn: OpenTurn) -> None:
        with self.ui.reply(stream, self.engine.status.context, reasoning=self.shows_reasoning) as view:
            saved_at = time.monotonic()
            for event in stream:
                turn.add(event)
                view.show(event)
                self.stats = stream.stats
                if time.monotonic() - saved_at > SAVE_SECONDS:
                    self.save()
                    saved_at = time.monotonic()

    def _close_turn(self) -> None:
        self.messages = self.transcript
        self.turn = None

    def save(self) -> None:
        """Write what has changed. A chat has no file until it has a message."""
        contents = self.transcript, self._notes()
        is_due = self.file.failing or contents != self._written
        if self.saving and is_due and (self.last_prompt() or self.file.path.exists()):
            self._written = ()  # so that `close` writes again if this is cut short
            self.file.write(*contents)
            self._written = contents

    def save_as(self, name: str) -> None:
        self.file.rename(name, self.transcript, self._notes())

    def close(self) -> None:
        """Finish a save that a signal has cut short, or that the disk has refused."""
        if self._written is not None:
            self.save()

    def leave(self) -> None:
        """`close`, at the user's wish. If that would lose turns, someone who is typing has to ask twice."""
        self.close()
        if self.file.failing and self.ui.interactive and self._warned_of != self.transcript:
            self._warned_of = self.transcript
            raise InputError(
                "This chat cannot be saved, so its last turns would be lost. Make room on the disk, or write it to "
                "another with /export FILE. To leave it all the same, do that again."
            )

    def _notes(self) -> dict[str, Any]:
        return {"model": self._model, "options": self.own_options, "hide_reasoning": not self.shows_reasoning}


def _message(text: str, attachments: list[Attachment]) -> Message:
    return {"role": "user", "content": user_content(text, attachments)}

"""One conversation with a model: its messages, its settings, and its turns."""

from __future__ import annotations

import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds4mlx.cli.commands.chat import library
from ds4mlx.cli.commands.chat.chat_file import ChatFile
from ds4mlx.cli.commands.chat.front import Front
from ds4mlx.cli.commands.chat.transcript import Message, title
from ds4mlx.cli.commands.chat.turn import Turn
from ds4mlx.cli.options import shown
from ds4mlx.cli.remote import RemoteEngine, RemoteSession
from ds4mlx.cli.ui.status import early_end, status_line
from ds4mlx.cli.ui.wording import counted
from ds4mlx.engine.machine import awake
from ds4mlx.errors import ContextError, Error, InputError
from ds4mlx.kv_cache.conversation import Conversation
from ds4mlx.outputs import Done, Reply, Stats
from ds4mlx.text.content import user_content

if TYPE_CHECKING:
    from ds4mlx import Engine, Session

MAKE_ROOM = "/undo drops the last turn, /new starts afresh, and `ds4mlx chat --resume --context N` plans for more."
SAVE_SECONDS = 10  # between saves of a reply under way: what a crash can cost


class Chat:
    """A conversation that is on disk before the model sees it.

    It holds the messages itself. Of the engine it needs a stream of events and a count of tokens, so a server will do.
    An engine in this process also saves its state beside the messages, which spares the next run a prefill.
    """

    def __init__(
        self,
        engine: Engine | RemoteEngine,
        front: Front,
        model: dict[str, Any],
        options: dict[str, Any],
        *,
        prefixes: Path | None,
        reasoning: bool,
    ) -> None:
        """`model` is saved, to open it again. `prefixes` is the prompt cache's folder, or None to save nothing."""
        self.engine = engine
        self.front = front
        self.saving = prefixes is not None
        self.shows_reasoning = reasoning
        self.options = options
        self._prefixes = prefixes or Path()
        self._model = model
        self._flags = dict(options)
        self._begin(engine.session(), [], None)

    def _begin(
        self, session: Session | RemoteSession, messages: list[Message], saved: library.SavedChat | None
    ) -> None:
        self._saved: Conversation | None = None  # what this window last wrote
        self._warned_of: list[Message] | None = None  # the transcript that the user has been told is not saved
        self._session = session
        self._local = None if isinstance(session, RemoteSession) else session
        self.file = ChatFile(saved, self._prefixes, keeps_state=self._local is not None)
        self.messages = messages
        self.turn: Turn | None = None  # under way, or else one with no answer, which the next message replaces
        self.attachments: dict[Path, str | dict[str, Any]] = {}  # for the next message: texts, and parts for images
        self.stats: Stats | None = None

    def new(self) -> None:
        """Keeps the system prompt and the settings."""
        self.leave()
        self._begin(self.engine.session(), self.messages[:1] if self.system else [], None)

    def resume(self, saved: library.SavedChat) -> None:
        self.leave()
        if isinstance(self.engine, RemoteEngine):
            self._begin(self.engine.session(), saved.messages, saved)
            if saved.damage:  # which `restore` says for itself
                self.front.say(f"{saved.path} is damaged, and has lost {saved.damage}.", style="yellow")
        else:
            self._begin(self.engine.restore(saved.path), saved.messages, saved)
        self.options = saved.notes.get("options", {}) | self._flags
        self.shows_reasoning &= not saved.notes.get("hide_reasoning")
        self.front.say(f"Resumed {saved.path.stem}: {counted(len(self.messages), 'message')}.")
        self.front.replay(self.messages)
        if self.messages and not (self.messages[-1]["role"] != "user" and self.messages[-1]["content"]):
            self.front.say("The last message has no answer. /retry answers it, and /undo takes it back.")

    @property
    def transcript(self) -> list[Message]:
        """The messages, with the open turn as far as it has come."""
        return self.turn.applied_to(self.messages) if self.turn else self.messages

    @property
    def system(self) -> str | None:
        return self.messages[0]["content"] if self.messages and self.messages[0]["role"] == "system" else None

    def set_system(self, text: str) -> None:
        def with_it(messages: list[Message]) -> list[Message]:
            rest = [message for message in messages if message["role"] != "system"]
            return [{"role": "system", "content": text}, *rest] if text else rest

        self.messages = with_it(self.messages)
        if self.turn:
            self.turn.prompt = with_it(self.turn.prompt)
        self.save()

    @property
    def room(self) -> int:
        """About how many tokens the next message may have, after its files."""
        return self.engine.context - self.engine.count_tokens([*self.messages, self._next_message("")])

    def count_tokens(self, content: Any) -> int:
        """The tokens that some content adds to a message."""
        with_it, without = (self.engine.count_tokens([{"role": "user", "content": each}]) for each in (content, ""))
        return with_it - without

    def last_prompt(self) -> list[Message]:
        """The conversation up to the user's latest message; empty if there is none."""
        messages = self.turn.prompt if self.turn else self.messages
        asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
        return messages[: asked[-1] + 1] if asked else []

    def summary(self) -> str:
        """What bears on the next message."""
        parts = [f"+ {path.name}" for path in self.attachments] + [self.engine.name]
        parts += (f"{name.replace('_', '-')} {shown(value)}" for name, value in self.options.items())
        return " · ".join(parts if self.saving and not self.file.failing else [*parts, "not saved"])

    def send(self, text: str) -> None:
        message = self._next_message(text)
        self.attachments = {}
        self.answer([*self.messages, message])

    def undo(self) -> None:
        """Take back the last turn. If that is an edit with no answer, the turn that it was to replace stays."""
        *earlier, last = self.last_prompt()
        if not (self.turn and self.turn.is_edit):
            self.messages = earlier
        self.turn = None
        self.save()
        self.front.say(f"Took back “{title([last])}”.")

    def _next_message(self, text: str) -> Message:
        files = [each for each in self.attachments.values() if isinstance(each, str)]
        images = [each for each in self.attachments.values() if not isinstance(each, str)]
        return {"role": "user", "content": user_content("".join(files) + text, images)}

    def answer(self, prompt: list[Message]) -> None:
        self.turn = turn = Turn(prompt, self.messages)
        self.save()
        try:
            reply = self._stream(turn)
        except ContextError as error:
            unsent = "That message was not sent. /undo takes it back with any files, and /edit changes it. After that,"
            raise ContextError(f"{error}\n{unsent} {MAKE_ROOM}") from error
        except Error as error:
            if not isinstance(error, InputError):
                error.add_note("The conversation is kept. /retry answers its last message, here or after --resume.")
            raise
        except KeyboardInterrupt:
            self.save(with_state=bool(turn.text))
            raise
        self.save(with_state=True)
        context = self.engine.context
        if turn.is_retry and not turn.text:
            self.front.say("That gave no answer, so the earlier one stays.", style="yellow")
        if reason := early_end(reply, context, self.options.get("max_tokens")):
            full = reply.stats.prompt_tokens + reply.stats.generated_tokens >= context
            self.front.say(f"{reason} {MAKE_ROOM}" if full else reason, style="yellow")
        self.front.say(status_line(reply.stats, context))

    def _stream(self, turn: Turn) -> Reply:
        """Show the reply. However that ends, what has been shown is saved before the screen is touched again."""
        session = self._session
        showing = self.front.reply(
            lambda: status_line(session.stats, self.engine.context), reasoning=self.shows_reasoning
        )
        replaceable = False
        with awake(), showing as view:
            try:
                with closing(session.stream_generate(turn.prompt, **self.options)) as stream:
                    saved_at = time.monotonic()
                    for event in stream:
                        turn.add(event)
                        view.show(event)
                        if time.monotonic() - saved_at > SAVE_SECONDS:
                            self.save()
                            saved_at = time.monotonic()
            except BaseException as error:
                is_unwanted = isinstance(error, KeyboardInterrupt | InputError)  # it was stopped or refused
                replaceable = not turn.text and (turn.is_edit or (is_unwanted and not turn.is_retry))
                raise
            finally:
                if not replaceable:
                    self.messages = self.transcript
                    self.turn = None
                if turn.text or turn.reasoning:
                    self.stats = session.stats
                self.save()
        assert isinstance(event, Done)
        return event.reply

    def save(self, *, with_state: bool = False) -> None:
        """Write what has changed. A chat has no file until it has a message."""
        conversation = self._conversation()
        session = self._local if with_state else None
        is_due = session or self.file.failing or conversation != self._saved
        if self.saving and is_due and (self.last_prompt() or self.file.path.exists()):
            self._saved = Conversation()  # so that `close` writes again if this is cut short
            self.file.write(conversation, session)
            self._saved = conversation

    def save_as(self, path: Path) -> None:
        self.file.rename(path, self._conversation(), self._local)

    def close(self) -> None:
        """Finish a save that a signal has cut short, or that the disk has refused."""
        if self._saved is not None:
            self.save()

    def leave(self) -> None:
        """`close`, at the user's wish. If that would lose turns, someone who is typing has to ask twice."""
        self.close()
        if self.file.failing and self.front.interactive and self._warned_of != self.transcript:
            self._warned_of = self.transcript
            raise InputError(
                "This chat cannot be saved, so its last turns would be lost. Make room on the disk, or write it to "
                "another with /export FILE. To leave it all the same, do that again."
            )

    def _conversation(self) -> Conversation:
        notes = {"model": self._model, "options": self.options, "hide_reasoning": not self.shows_reasoning}
        return Conversation(self.transcript, notes)

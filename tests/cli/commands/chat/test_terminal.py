"""The chat in a real pseudo-terminal, on scripted tokens."""

import base64
import json
import re
import termios
from signal import SIGKILL, SIGTERM

import pytest

from ds4mlx import chats
from ds4mlx.cli.commands.chat.editor import HINT
from tests.cli.scripted import command
from tests.support.pseudo_terminal import PseudoTerminal

STATUS = re.compile(r"^[\d.]+ tok/s · context [\d,]+ / [\d,]+", re.MULTILINE)


class Window(PseudoTerminal):
    def ready(self):
        self.wait_for(HINT)
        self.prompt_at = self.text().rindex("\n> ") + 1  # noted while it is empty: a long input scrolls it away
        return self

    def enter(self, keys):
        """Type a line and wait for the next prompt. Returns what appeared since the last empty one."""
        before, prompts = self.prompt_at, self.output.count(b"\x1b[?2004h")
        self.type(keys + "\r")
        self.wait_until(lambda: self.output.count(b"\x1b[?2004h") >= prompts + 2)
        return self.ready().text()[before : self.prompt_at - 1]

    def say(self, reply):
        self.paste(f"say {json.dumps(reply)}")
        return self.enter("")

    def cell(self, word):
        """The first cell of the last place where `word` is shown."""
        y, line = [(y, line) for y, line in enumerate(self.lines()) if word in line][-1]
        return self.rows()[y][line.index(word)]


@pytest.fixture
def start(v41_tiny):
    windows = []

    def start(*flags, **settings):
        windows.append(Window(command(v41_tiny, "chat", *flags), **settings))
        return windows[-1].ready()

    yield start
    for window in windows:
        window.child.close(force=True)


def test_a_first_chat(start):
    window = start()
    assert "a toy" in window.text() and "ds4mlx chat v4.1" in window.text()
    shown = window.say("Some **strong** words\n```python\nimport os\n```")
    assert "┊ Let me see.\n\nSome strong words\n── python" in shown and STATUS.search(shown)
    assert window.cell("Let me see").blink  # which stands for dim
    assert window.cell("strong").bold and not window.cell("words").bold
    assert window.cell("import").fg == "blue"
    window.enter("/think hide")
    assert "Let me see" not in window.enter("again")
    window.type("\x04")
    assert window.exit_status() == 0 and f"ds4mlx chat --resume {chats.latest().name}" in window.text()


@pytest.mark.slow
def test_a_paste_of_500_lines_is_one_message(start):
    window = start()
    window.paste("\n".join(f"/line {n}" for n in range(500)).removeprefix("/"))
    window.wait_for("/line 499")
    shown = window.enter("")
    assert "messages=1 lines=500" in shown and "… 500 lines" in shown


def test_ctrl_c_in_prefill_in_decode_and_at_the_prompt(start):
    window = start()
    window.type("stall\r")
    window.wait_for("Reading ━━━━━━━━━")
    window.type("\x03")
    assert "Stopped. /retry" in window.ready().text() and "Reading" not in window.text()
    window.type("ramble\r")
    window.wait_for("ramble 3\n")
    window.type("\x03")
    window.ready().type("never mind")
    window.wait_for("never mind")
    window.type("\x03")
    assert "messages=3 lines=1 last='hello'" in window.ready().enter("hello")  # with the half answer, without the stall
    assert "^C" not in window.text() and "Traceback" not in window.text()


@pytest.mark.slow
def test_what_is_pasted_during_a_reply_waits_as_one_message(start):
    window = start()
    window.paste(f"say {json.dumps('word ' * 400)}")
    window.type("\r")
    window.wait_for("┊ Let me see")
    window.paste("one\ntwo")
    window.type("\r")
    window.wait_for("messages=3 lines=2")


@pytest.mark.slow
def test_emoji_and_cjk_stream_whole(start):
    window = start()
    text = "你好。世界。👋 " * 30
    shown = window.say(text)
    assert "".join(shown.split("Let me see.")[1].split()).startswith("".join(text.split()))
    assert "\ufffd" not in window.output.decode()


def test_markup_and_escape_codes_stay_text(start, tmp_path):
    window, hostile = start(), "[bold]x[/bold] \x1b[31m\x1b]0;T\x07"
    assert "\n[bold]x[/bold] ␛[31m␛]0;T␇\n" in window.say(hostile)
    (tmp_path / "[red]\x1b[31m.txt").write_text(hostile)
    window.paste(f"/read {tmp_path}/[red]\x1b[31m.txt")
    assert "[red]␛[31m.txt (" in window.enter("")
    window.paste(hostile)
    assert "> [bold]x[/bold] ␛[31m␛]0;T␇" in window.enter("")
    assert window.screen.title == "" and not any(cell.fg == "red" for row in window.rows() for cell in row)


@pytest.mark.slow
def test_a_long_reply_reaches_the_scrollback_once_and_nothing_is_wiped(start):
    window = start("--no-think", lines=12, columns=40)
    code = [f"line_{n} = {n}" for n in range(40)]
    table = [f"| row{n} | {n} |" for n in range(30)]
    prose = " ".join(f"word{n}" for n in range(120))  # one paragraph, taller than the screen
    window.say("\n".join(["```py", *code, "x" * 100, "```", "| a | b |", "|-|-|", *table, "", prose]))
    shown = window.text().split(" in all\n")[1]
    expected = [f"{kind}{n}" for kind, count in (("line_", 40), ("row", 30), ("word", 120)) for n in range(count)]
    assert re.findall(r"(?:line_|row|word)\d+", shown) == expected
    assert "x" * 100 in shown.replace("\n", "") and "Writing" not in shown
    assert not re.search(rb"\x1b\[(2J|3J|\?1049h)", window.output)


@pytest.mark.slow
def test_a_full_context_a_notice_and_a_failure_leave_the_chat_usable(start):
    window = start("--context", "300", "--no-think", columns=200)
    assert "the context of 300 tokens is full. /undo" in window.enter("ramble")
    assert "That message was not sent. /undo" in window.enter("more")
    window.enter("/new")
    shown = window.enter("warn")
    assert all(f"\n{line}\n" in shown for line in ("before the notice", "ds4mlx: a notice", "and after it"))
    assert "half an answer\n\nThe disk is gone." in window.enter("fail")
    assert "messages=5" in window.enter("still there?")


@pytest.mark.slow
def test_several_lines_editing_completion_and_history(start, tmp_path):
    window = start()
    assert "lines=3" in window.enter("one\\\rtwo\x1b\rthree")
    window.type("/edit\r")
    window.wait_for("Editing your last message")
    assert "messages=1 lines=3" in window.enter("!") and r"two\nthree!" in window.text()
    (tmp_path / "notes.md").write_text("A note.")
    window.type("/rea")
    window.wait_for("add text files")
    window.type("\t")
    window.wait_for("> /read")
    window.type(f" {tmp_path}/no")
    window.wait_for("notes.md")
    assert "will go with your next message" in window.enter("\t")
    window.enter("remember me")
    later = start()
    later.type("\x1b[A")
    later.wait_for("> remember me")


@pytest.mark.slow
def test_no_color_and_no_save(start, home):
    window = start("--no-save", env={"NO_COLOR": "1"})
    window.say("# Title\n```python\nimport os\n```")
    window.enter("/nonsense")
    assert {(cell.fg, cell.bg) for row in window.rows() for cell in row} == {("default", "default")}
    window.type("/quit\r")
    assert window.exit_status() == 0 and not list(home.iterdir())


@pytest.mark.slow
def test_the_terminal_is_left_as_it_was_found(v41_tiny):
    with Window(["sh", "-c", '"$@"; echo left; read line', "sh", *command(v41_tiny, "chat")]) as window:
        window.ready().enter("hello")
        window.type("\x04")
        window.wait_for("left")
        inputs, _, _, local, *_ = termios.tcgetattr(window.child.child_fd)
        assert inputs & termios.ICRNL and local & termios.ECHO and local & termios.ICANON
        assert window.output.rindex(b"\x1b[?2004l") > window.output.rindex(b"\x1b[?2004h")


@pytest.mark.slow
def test_modified_enters_triple_quotes_and_escape(start):
    window = start("--no-think")
    for key in "\x1b\r", "\x1b\n", "\x1b[13;2u", "\x1b[27;2;13~", "\x1b[13;5u":
        assert r"last='up\ndown'" in window.enter(f"up{key}down")
    assert r"last='/one\n\ntwo'" in window.enter('"""/one\r\rtwo"""')
    window.type("hang so far\r")
    window.wait_for("SO FAR")
    window.type("nxt\x1b[D\x1b[D")  # arrows begin with Esc too
    assert "Stopped." not in window.text()
    window.type("\x1b")
    window.wait_for("> nxt")
    window.type("e\r")
    window.wait_for("messages=15 lines=1 last='next'")
    assert "Stopped." in window.text()


@pytest.mark.slow
def test_a_resize_in_mid_reply_doubles_nothing(start):
    window = start("--no-think")
    words = [f"w{number}" for number in range(60)]
    window.type(f"hang {' '.join(words)}\r")
    window.wait_for("W59")
    for columns in 50, 100:
        window.resize(columns)
        window.wait_until(lambda c=columns: any(c - 5 < len(line) <= c for line in window.lines() if line[:3] == "W0 "))
    window.type("\x03")
    assert re.findall(r"W\d+", window.ready().text()) == [word.upper() for word in words]
    assert "Writing" not in window.text() and not window.screen.cursor.hidden


@pytest.mark.parametrize(
    "ending", ["close", *(pytest.param(each, marks=pytest.mark.slow) for each in (SIGTERM, SIGKILL))]
)
def test_what_was_said_outlives_a_closed_window_or_a_signal(start, run, scripted, ending):
    window = start()
    window.enter("first")
    window.type("hang so far\r")
    window.wait_for("SO FAR")
    if ending == "close":
        window.child.ptyproc.fileobj.close()  # the system then sends SIGHUP
    else:
        window.child.kill(ending)
    window.child.wait()
    _, _, asked, *reply = chats.latest().messages
    assert asked["content"] == "hang so far"
    if ending == SIGKILL:
        assert "The last message has no answer" in run("chat", "--resume", stdin="more").err
        assert [message["content"] for message in scripted.requests[0][0][2:]] == ["hang so far", "more"]
    else:
        assert reply[0]["content"].startswith("SO FAR") and reply[0]["reasoning_content"] == "Let me see."
    if ending == SIGTERM:
        assert window.child.exitstatus == 128 + SIGTERM
        resumed = start("--resume").text()
        assert "> hang so far" in resumed and "SO FAR" in resumed


@pytest.mark.slow
def test_tab_ends_the_thinking_and_copy_reaches_the_terminal(start):
    window = start("--max-tokens", 20_000, env={"SSH_CONNECTION": "a"})
    window.type("ponder\r")
    window.wait_for("Tab answers now")
    window.type("\t")
    window.wait_for("Writing")
    window.type("\x03")
    window.ready().say("a\tb")
    assert "Copied 1 line" in window.enter("/copy") and b"\x1b]52;c;" + base64.b64encode(b"a\tb") in window.output


@pytest.mark.slow
def test_the_editor_writes_a_message_and_ctrl_v_keeps_the_draft(start):
    window = start(env={"VISUAL": """sh -c 'echo " and more" >> "$0"'"""})
    window.type("draft\x16")
    window.wait_for("> /paste")
    window.wait_for("> draft")
    window.type("\x18\x05")
    window.wait_for("last='draft and more'")

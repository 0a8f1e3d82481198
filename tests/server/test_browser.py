"""The page's jobs in Chromium: a visitor's at a scripted server, and the owner's through `ds4mlx chat --web`."""

import io
import itertools
import os
import sys
import threading
from contextlib import ExitStack

import pytest
from PIL import Image
from playwright.sync_api import expect

from ds4mlx import chats, processes
from ds4mlx.attachments import read_attachment, user_content
from ds4mlx.cli import main
from tests.cli.scripted import command
from tests.support.browser import ask, chromium, chromium_path, send, wait_for_reply, web_chat
from tests.support.scripted import END, sampled

pytestmark = pytest.mark.slow

CODE = "def f(x):\n\treturn x < 2"
REPLY = (
    f"## Plan\n\n1. **one**\n2. `two`\n\n| a | b |\n|---|--:|\n| {'wide' * 30} | 2 |\n\n```python\n{CODE}\n```\n\nDone."
)
TRANSFER = """([kind, files]) => {
    const data = new DataTransfer();
    for (const [name, bytes] of files) data.items.add(new File([new Uint8Array(bytes)], name));
    const init = {bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data};
    document.activeElement.dispatchEvent(kind === "drop" ? new DragEvent(kind, init) : new ClipboardEvent(kind, init));
}"""


@pytest.fixture(scope="module")
def browser():
    if not chromium_path():
        (pytest.fail if os.environ.get("CI") and sys.platform == "linux" else pytest.skip)("no Chromium on the PATH")
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens an address in a new profile. The test fails if a script fails, or anything is loaded from elsewhere."""
    faults = []

    def visit(url, **options):
        context = stack.enter_context(browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options))
        page = context.new_page()
        own = url.partition("/#")[0], "data:"
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        page.on("console", lambda message: "Security Policy" in message.text and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(url)
        return page

    with ExitStack() as stack:
        yield visit
    assert not faults


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    return tmp_path / "home"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def draft(page):
    return page.get_by_label("Message", exact=True)


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def colour(page):
    return page.evaluate("getComputedStyle(document.body).backgroundColor")


def test_a_reply_streams_as_markdown_after_its_progress_and_can_be_copied(served, visit):
    engine = served.engine
    go_on = threading.Event()

    def script(_):
        start, end = REPLY.split("\treturn")
        yield from sampled(engine.tokenizer, f"A thought.</think>{start}\tret")
        go_on.wait(60)
        yield from sampled(engine.tokenizer, f"urn{end}{END}")

    engine.script = script
    engine.executor.hold_prefill = True
    page = visit(served.server.url, viewport={"width": 360, "height": 640})
    send(page, "Hello")
    expect(page.locator(".activity")).to_contain_text("Reading ")
    assert 0 < page.get_by_role("progressbar").evaluate("bar => bar.position") < 1
    engine.executor.hold_prefill = False
    expect(page.locator("pre .nf")).to_have_text("f")  # while the block is still open
    expect(page.locator("li strong")).to_have_text("one")
    go_on.set()
    expect(page.locator(".markdown > p")).to_have_text("Done.")
    expect(page.locator("#stats")).to_contain_text("tok/s")
    expect(page.get_by_text("A thought.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("A thought.")).to_be_visible()
    button(page, "Copy code").click()
    assert clipboard(page) == CODE
    page.evaluate("Object.defineProperty(window, 'reader', {value: navigator.clipboard})")
    page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined})")  # as over plain HTTP
    button(page, "Copy reply").click()
    assert page.evaluate("reader.readText()") == REPLY
    assert page.evaluate("[document.body, scroller].map(node => node.scrollWidth)") == [360, 360]
    light = colour(page)
    page.emulate_media(color_scheme="dark")
    assert colour(page) != light


def test_stop_answer_now_retry_and_edit_work_by_keyboard(served, visit):
    engine = served.engine

    def endless(start):
        lines = (sampled(engine.tokenizer, f"line {n}\n\n") for n in itertools.count())
        engine.script = lambda _: itertools.chain(
            sampled(engine.tokenizer, start), itertools.chain.from_iterable(lines)
        )

    engine.executor.step_seconds = 0.005
    endless("</think>")
    page = visit(served.server.url)
    send(page, "First")
    expect(page.get_by_text("line 30")).to_be_in_viewport()
    page.keyboard.press("Escape")
    wait_for_reply(page)
    served.wait_until_idle()

    engine.executor.hold_prefill = True
    button(page, "Retry").press("Enter")
    expect(page.locator(".activity")).to_be_visible()
    button(page, "Stop").press("Enter")
    expect(page.get_by_text("line 30")).to_be_visible()  # the earlier answer stays
    served.wait_until_idle()

    engine.reset()
    page.keyboard.press("ArrowUp")
    expect(draft(page)).to_have_value("First")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("changed")
    page.keyboard.press("Enter")
    expect(page.locator(".markdown")).to_have_text(["Hello."])
    assert "First\nchanged" in served.prompt and "line" not in served.prompt
    wait_for_reply(page)

    engine.executor.samples = True
    engine.executor.step_seconds = 0.02
    endless("")
    send(page, "Ponder")
    button(page, "Answer now").press("Enter")
    expect(page.locator(".markdown").last).to_contain_text("line")
    page.keyboard.press("Escape")
    wait_for_reply(page)
    served.wait_until_idle()

    engine.reset()
    button(page, "Think").press("Space")
    ask(page, "Quick")
    assert served.options.think is False


def test_dropped_and_pasted_files_reach_the_model_and_names_and_replies_stay_text(serve, v41_vision, visit):
    served = serve(v41_vision)
    markup = '<img src="/a.png" onerror="document.title = 1">'
    served.engine.script = (
        f"{markup}</think>{markup} ![b]({served.server.url}/b.png) <script>document.title = 2</script>{END}"
    )
    Image.new("RGB", (40, 30), "red").save(png := io.BytesIO(), "PNG")
    page = visit(served.server.url)
    expect(draft(page)).to_be_focused()
    page.evaluate(TRANSFER, ["drop", [[markup, list("café".encode("utf-16"))], ["a.zip", [80, 75, 3, 4, 0]]]])
    expect(page.get_by_role("alert")).to_contain_text("a.zip cannot be read")
    page.evaluate(TRANSFER, ["paste", [["red.png", list(png.getvalue())]]])
    expect(page.get_by_alt_text("red.png")).to_be_visible()
    with page.expect_request("**/page/reply") as request:
        reply = ask(page, markup)
    files = [read_attachment("café".encode(), markup), read_attachment(png.getvalue())]
    assert request.value.post_data_json["messages"][0]["content"] == user_content(markup, files)
    assert "café" in served.prompt and served.engine.calls[-1]["request"].images
    expect(reply.get_by_role("link")).to_have_text("b")
    expect(page.locator(".user .name")).to_have_text(markup)
    expect(reply).to_contain_text(markup)
    assert page.locator("#messages :is(img, script)").count() == 1 and page.title() == "ds4mlx"


def test_a_visitor_gives_the_key_gets_a_refused_message_back_and_hears_when_the_server_has_gone(serve, visit):
    served = serve(api_key="sesame", context=64)
    page = visit(served.server.url)
    for key, heading in ("guess", "This server needs a key"), ("sesame", "That key is wrong"):
        expect(page.get_by_role("dialog", name=heading)).to_be_visible()
        page.keyboard.type(key + "\n")
    ask(page, "word " * 100)
    expect(page.get_by_role("alert")).to_contain_text("context")
    expect(draft(page)).to_have_value("word " * 100)
    expect(page.locator("article")).to_have_count(0)
    expect(page.get_by_role("navigation")).to_be_hidden()
    served.server.stop()
    served.running.result()
    ask(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("stopped answering")
    expect(button(page, "Retry")).to_be_visible()


def test_the_owners_page_shares_the_terminals_chats_and_no_one_else_sees_them(home, v41_tiny, visit, tmp_path):
    opener = tmp_path / "browser"
    opener.write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    opener.chmod(0o700)
    terminal = chats.ChatFile(None)
    begun = [{"role": "user", "content": "From the terminal"}, {"role": "assistant", "content": "An **answer**"}]
    terminal.write(begun, {})
    with web_chat(
        command(v41_tiny, "chat", "--web", "--resume", "--system", "Be brief.", "--context", 4096), opener
    ) as (process, link):
        page = visit(link)
        expect(page.locator("strong")).to_have_text("answer")
        expect(ask(page, "From the page")).to_contain_text("messages=4")
        chat = chats.latest()
        assert chat.path == terminal.path and chat.messages[-1]["reasoning_content"] == "Let me see."
        assert "#" not in page.url and not page.context.cookies()

        chats.ChatFile(chat).write([*chat.messages, *begun], chat.notes)
        page.evaluate("dispatchEvent(new Event('focus'))")
        expect(page.locator("strong")).to_have_count(2)
        send(page, "ramble")
        expect(page.locator(".markdown").last).to_contain_text("ramble 3")
        page.goto(link.partition("#")[0] + "?again")  # as a closed tab does, this ends the page in mid-reply
        page.wait_for_function(
            "() => (dispatchEvent(new Event('focus')), messages.textContent.includes('ramble 3'))", polling=200
        )

        page.set_viewport_size({"width": 360, "height": 640})
        button(page, "New chat").click()
        expect(page.locator("#welcome")).to_be_visible()
        ask(page, "x " * 5000)  # refused, so it leaves no chat
        expect(page.get_by_role("alert")).to_contain_text("context")
        ask(page, "Another chat")
        button(page, "Saved chats").click()
        expect(page.locator("#chats .chat")).to_have_text(["Another chat", "From the terminal"])
        page.keyboard.type("the page")
        expect(page.locator("#chats .chat")).to_have_count(1)
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator(".user").first).to_contain_text("From the terminal")

        stranger = visit(link)
        expect(stranger.get_by_role("alert")).to_contain_text("used already")
        assert stranger.request.post(link.partition("#")[0] + "page/chats/search", data={"text": ""}).status == 401
        assert (tmp_path / "opened").read_text().strip() == link
    assert process.returncode == 130 and not processes.running()


def test_the_page_outlives_its_server_and_edited_or_deleted_text_leaves_the_disk(home, visit, monkeypatch):
    def on_disk(text):
        return any(text.encode() in path.read_bytes() for path in home.rglob("*") if path.is_file())

    def prefixes():
        return set(home.rglob("*.prefix.safetensors"))

    as_large = "import sys, ds4mlx.background as b, ds4mlx.cli as c; b.LARGE_MODEL_BYTES = 0; sys.exit(c.main())"
    flags = "--no-think", "--max-tokens", "8", "--expert-slots", "24"
    with ExitStack() as stack:
        stack.callback(lambda: [processes.stop(server) for server in processes.running_servers()])
        _, link = stack.enter_context(web_chat([sys.executable, "-c", as_large, "chat", "demo", "--web", *flags]))
        page = visit(link)
        ask(page, "My password is swordfish. " * 12)
        expect(page.locator("#stats")).to_contain_text("% expert hits")
        expect(page.locator("#stats")).to_contain_text("B of memory")
        (server,) = processes.running_servers()
        assert processes.stop_if_idle(server)  # an open page does not hold it
        first = prefixes()
        assert first and on_disk("swordfish")

        button(page, "Edit").click()
        expect(ask(page, "What is ds4mlx?")).to_contain_text("ds4mlx")
        assert len(processes.running_servers()) == 1 and not on_disk("swordfish") and not first & prefixes()

        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Thanks!\n")))
        assert main(["chat", "--resume"]) == 0
        page.reload()
        expect(page.locator(".user .plain")).to_have_text(["What is ds4mlx?", "Thanks!"])
        button(page, "Delete What is ds4mlx?").click()
        expect(page.locator("#chats .chat")).to_have_count(0)
    assert not chats.paths() and not prefixes() and not on_disk("What is ds4mlx?")

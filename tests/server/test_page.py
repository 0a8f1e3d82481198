"""The page's routes, its Markdown and its saved chats, without a browser."""

import re

import pytest

from ds4mlx import InputError, chats, file_parts
from ds4mlx.chats import ChatFile
from ds4mlx.server.errors import ApiError
from ds4mlx.server.page.markdown import MAX_CHARACTERS, render
from ds4mlx.server.page.owner import Entrance, SavedChats

HI = {"messages": [{"role": "user", "content": "Hi"}], "settings": {}, "tag": None, "id": "1", "stream": True}
DOCUMENT = """# Title

1. one

   more of one
2. two
   - inner

A paragraph
that goes on.
| a | b |
|--:|---|
| 1 | 2 |

```python
x = 1

y = 2
```
> quoted\r
> twice 👋

The end."""


def test_the_files_need_no_key_and_their_policy_allows_no_other_source(serve):
    served = serve(api_key="sesame")
    index = served.open("/", None, method="GET").getresponse()
    policy = index.getheader("content-security-policy")
    assert "default-src 'none'" in policy and set(re.findall(r" ([^ ;]*[':*][^ ;]*)", policy)) == {
        "'none'",
        "'self'",
        "data:",
    }
    names = re.findall(r'"(static/[\w.]+)"', index.read().decode())
    assert {served.open(f"/{name}", None, method="GET").getresponse().status for name in names} == {200}
    assert served.ask("/static/..%2fcalls.py", None, method="GET")[0] == 404
    for call in "start", "reply", "markdown", "attach", "end_thinking":
        assert served.ask(f"/page/{call}", {})[0] == 401


def test_the_page_may_call_the_address_that_it_came_from(serve):
    served = serve(api_key="sesame")
    headers = {"Host": "192.0.2.1:8080", "x-api-key": "sesame"}
    assert served.ask("/page/start", {}, headers | {"Origin": "http://192.0.2.1:8080"})[0] == 200
    assert served.ask("/page/start", {}, headers | {"Origin": "http://192.0.2.1:8081"})[0] == 403


def test_a_shared_server_has_no_saved_chats_and_keeps_visitors_out_of_the_owners_cache(serve):
    served = serve(secret="owner", defaults={"temperature": 0.25})
    assert served.ask("/page/chats/search", {"text": ""}, {"x-api-key": "owner"})[0] == 404
    served.engine.submit(HI["messages"], {}).result()
    assert served.events("/page/reply", HI)[-1]["stats"]["cached_tokens"] == 0
    assert served.options.temperature == 0.25


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("reply", HI | {"messages": "Hi"}, "messages"),
        ("reply", HI | {"settings": {"files": ["notes.txt"]}}, "no option called files"),
        ("reply", HI | {"settings": {"cache_salt": None}}, "no option called cache_salt"),
        ("attach", {"name": "notes.txt", "url": __file__}, "data URL"),
        ("markdown", {"text": "a"}, "is_whole"),
    ],
)
def test_a_wrong_call_is_refused_with_its_cause(served, path, body, cause):
    status, answer = served.ask(f"/page/{path}", body)
    assert status == 400 and cause in answer["error"]["message"]


@pytest.mark.parametrize("size", [1, 7])
def test_markdown_in_pieces_is_the_whole_and_only_its_last_blocks_are_sent_again(size):
    html = rest = ""
    longest = 0
    for start in range(0, len(DOCUMENT), size):
        blocks = render(rest + DOCUMENT[start : start + size], is_whole=False)
        html, rest = html + blocks["settled"], blocks["rest"]
        longest = max(longest, len(rest))
    assert html + render(rest, is_whole=True)["settled"] == render(DOCUMENT, is_whole=True)["settled"]
    assert longest < len(DOCUMENT) / 2
    assert '<td class="right">1</td>' in html and '<span class="mi">2</span>' in html


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("<b>a</b> &amp; __init__ \\(x\\)", "<p>&lt;b&gt;a&lt;/b&gt; &amp;amp; __init__ \\(x\\)</p>"),
        ("![a](https://example.com/a.png)", '<p>!<a href="https://example.com/a.png">a</a></p>'),
        ("[a](javascript:b) [c](/page/start)", "<p>[a](javascript:b) [c](/page/start)</p>"),
        ('```"><i>\n<i>\n```', '<pre data-language="&quot;&gt;&lt;i&gt;"><code>&lt;i&gt;\n</code></pre>'),
    ],
)
def test_markup_in_a_reply_stays_text(text, html):
    assert render(text, is_whole=True)["settled"].strip() == html


def test_too_much_markdown_is_refused():
    with pytest.raises(InputError, match="1,000,000 characters"):
        render("a" * (MAX_CHARACTERS + 1), is_whole=True)


def test_only_the_ticket_gives_the_key_and_only_once():
    entrance = Entrance()
    with pytest.raises(ApiError):
        entrance.enter("é")
    assert entrance.enter(entrance.ticket) == {"key": entrance.key}
    with pytest.raises(ApiError):
        entrance.enter(entrance.ticket)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    return SavedChats({"source": "demo"}, {"seed": 1}, set)


def turns(*texts):
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]


def test_a_chat_that_both_sides_add_to_keeps_the_turns_of_both(saved):
    terminal = ChatFile(None)
    terminal.write(turns("a", "b"), {"options": {"seed": 2, "think": False}, "hide_reasoning": True})
    opened = saved.open(terminal.path.stem)
    assert opened["settings"] == {"seed": 1, "think": False}
    terminal.write(turns("a", "b", "terminal"), {"hide_reasoning": True})
    file = saved.save(opened["file"], turns("a", "b", "page"), {})["file"]
    assert saved.save(file, turns("a", "b", "page", "c"), {})["file"]["name"] == file["name"]
    assert chats.read(terminal.path).messages == turns("a", "b", "terminal")
    fork = chats.find(file["name"])
    assert fork.messages == turns("a", "b", "page", "c") and fork.notes["hide_reasoning"]


def test_a_save_that_fails_is_reported_and_the_next_one_keeps_the_name_and_the_tag(saved):
    chats.folder().parent.mkdir()
    chats.folder().touch()
    failed = saved.save(None, turns("a"), {})
    chats.folder().unlink()
    again = saved.save(failed["file"], turns("a", "b"), {})
    assert (failed["is_saved"], again["is_saved"]) == (False, True)
    assert chats.find(failed["file"]["name"]).notes["tag"] == failed["file"]["tag"]


def test_a_chats_name_leads_nowhere_outside_its_folder(saved):
    file = {"name": "../outside", "tag": "", "revision": ""}
    for call in lambda: saved.open(file["name"]), lambda: saved.delete(file["name"]), lambda: saved.save(file, [], {}):
        with pytest.raises(InputError, match="no slash"):
            call()


def test_a_file_becomes_the_parts_that_the_terminal_would_send(served):
    status, answer = served.ask("/page/attach", {"name": "a.txt", "url": "data:,one%0Atwo"})
    assert (status, answer["summary"], answer["parts"]) == (200, "2 lines", file_parts(b"one\ntwo", "a.txt"))

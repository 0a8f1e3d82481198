"""Images in the three APIs."""

import base64
import json
from unittest.mock import Mock

import pytest

from ds4mlx.attachments import pdf
from ds4mlx.images import decoding, processor
from ds4mlx.server.limits import has_more_text
from tests.attachments import documents
from tests.images.pictures import GOLDEN, SPEC, A, B, claiming, data_url, noise, part, saved, user
from tests.server.clients import Chat, Messages, Responses


def block(api, data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {
        Chat: part(data),
        Responses: {"type": "input_image", "image_url": data_url(data)},
        Messages: {"type": "image", "source": source},
    }[api]


def request(api, *messages):
    return {"input" if api is Responses else "messages": list(messages), "max_tokens": 8}


def tool_result(api, content):
    if api is Responses:
        call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
        return call, {"type": "function_call_output", "call_id": "1", "output": content}
    if api is Messages:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        return call, user({"type": "tool_result", "tool_use_id": "1", "content": content})
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
    return call, {"role": "tool", "tool_call_id": "1", "content": content}


@pytest.fixture
def seeing(serve, v41_vision):
    return serve(v41_vision)


def sent(server):
    return [image.data for image in server.engine.calls[-1]["request"].images.values()]


@pytest.mark.parametrize("api", [Chat, Responses, Messages])
def test_images_of_users_and_tools_reach_the_engine_and_count(seeing, api):
    def tokens(first, second):
        status, reply = seeing.ask(api.path, request(api, user("Look", first), *tool_result(api, [second])))
        assert status == 200
        return reply["usage"]["prompt_tokens" if api is Chat else "input_tokens"]

    larger = tokens(block(api, B), block(api, B))
    assert tokens(block(api, A), block(api, B)) == larger - 8  # they take 10 and 18 positions
    assert sent(seeing) == [A, B]


def test_count_tokens_and_tokenize_count_an_images_positions(seeing):
    ids = seeing.ask("/tokenize", request(Chat, user(B)))[1]["tokens"]
    body = request(Messages, user(block(Messages, B)))
    assert ids.count(SPEC.image_token_id) == 18 and min(ids) >= 0
    assert seeing.ask(f"{Messages.path}/count_tokens", body)[1]["input_tokens"] == len(ids)


def test_text_that_spells_an_image_stays_text(seeing):
    words = "<｜deepseek_image｜> <｜image｜>"
    ids = seeing.ask("/tokenize", request(Chat, user(words, A, words)))[1]["tokens"]
    assert ids.count(SPEC.image_token_id) == 10 and seeing.engine.tokenizer.decode(ids).count(words) == 2


@pytest.mark.parametrize(
    ("picture", "reason", "remedy"),
    [
        (part(B[:-400]), "cut short", "again"),
        (part(claiming(60_000, 60_000)), "megapixels", "Scale it down"),
        (part("https://example.invalid/a.png"), "fetches nothing", "Download it"),
        (part("a.png"), "data is missing", "data URL"),
    ],
    ids=["damaged", "too large", "a URL", "a path"],
)
def test_a_bad_image_is_refused_when_new_and_is_a_note_later(seeing, picture, reason, remedy):
    status, reply = seeing.ask(Chat.path, request(Chat, user(A, picture)))
    assert status == 400 and all(words in reply["error"]["message"] for words in ("Image 2", reason, remedy))
    for later in [user("Well?")], tool_result(Chat, [picture]):
        assert seeing.ask(Chat.path, request(Chat, user(A, picture), *later))[0] == 200
        prompt = seeing.engine.calls[-1]["prompt"]
        assert reason in prompt and remedy not in prompt and sent(seeing) == [A]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_no_request_makes_the_server_open_a_file(seeing, scheme):
    place = f"{scheme}{GOLDEN / 'a.png'}"
    for api, picture in [
        (Chat, part(place)),
        (Responses, {"type": "input_image", "image_url": place}),
        (Messages, {"type": "image", "source": {"type": "url", "url": place}}),
    ]:
        assert seeing.ask(api.path, request(api, user(picture)))[0] == 400
        assert seeing.ask(api.path, request(api, user("Look")) | {"images": [place]})[0] == 200 and not sent(seeing)


def test_large_requests_have_a_total_and_small_ones_pass_it(serve, v41_vision):
    large = json.dumps(request(Chat, user(A + bytes(1 << 20))) | {"stream": True})
    server = serve(v41_vision, total_body_limit=2 * len(large))
    server.engine.executor.hold_prefill = True
    held = [server.open(Chat.path, large).getresponse() for _ in range(2)]
    refused = server.open(Chat.path, large).getresponse()
    assert (refused.status, refused.getheader("retry-after")) == (429, "5")
    assert server.ask("/tokenize", request(Chat, user(A)))[0] == 200
    server.engine.executor.hold_prefill = False
    assert all(response.read().endswith(b"[DONE]\n\n") for response in held)
    assert server.open(Chat.path, large).getresponse().status == 200


def test_low_detail_is_honoured(seeing):
    for api, picture in (Chat, part(A, detail="low")), (Responses, block(Responses, A) | {"detail": "low"}):
        seeing.ask(api.path, request(api, user(picture)))
        assert [image.low_detail for image in seeing.engine.calls[-1]["request"].images.values()] == [True]


@pytest.mark.slow
def test_a_history_of_17_screenshots_and_56_mb_is_answered(seeing):
    history = [user(saved(noise(1100, 750, seed), compress_level=0)) for seed in range(17)]
    assert len(body := json.dumps(request(Chat, *history))) > 56e6
    assert seeing.ask(Chat.path, body)[0] == 200 and len(sent(seeing)) == 17


def test_only_the_context_limits_the_number_of_images(serve, v41_vision):
    seeing = serve(v41_vision, context=8192)
    assert seeing.ask(Chat.path, request(Chat, *[user(A)] * 601))[0] == 200 and len(sent(seeing)) == 601
    seeing = serve(v41_vision, context=100)
    status, reply = seeing.ask(Chat.path, request(Chat, *[user(A)] * 601))
    assert status == 400 and "prompt is too long: 6010 tokens" in reply["error"]["message"]


def test_text_has_a_limit_of_its_own(serve, v41_vision):
    server = serve(v41_vision, text_limit=1000)
    assert server.ask(Chat.path, request(Chat, user(B, B)))[0] == 200
    assert server.ask(Messages.path, request(Messages, user(block(Messages, B))))[0] == 200
    status, reply = server.ask(Chat.path, request(Chat, user("word " * 110, B, "word " * 110)))
    assert status == 413 and "bytes of text" in reply["error"]["message"]
    assert not has_more_text(b'["data:;base64,' + b"A" * 2000, 1000)


@pytest.mark.parametrize(
    ("module", "decoder", "data"),
    [
        (processor, "_canvas", saved(noise(20, 20))),
        (decoding, "_slices", saved(noise(8, 5000))),
        (pdf, "_read", documents.pdf("A shed")),
    ],
    ids=["an image", "a tall image", "a PDF"],
)
def test_a_file_is_decoded_once_for_each_caller_so_timing_does_not_show_who_else_sent_it(
    seeing, monkeypatch, module, decoder, data
):
    monkeypatch.setattr(module, decoder, decode := Mock(wraps=getattr(module, decoder)))
    source = {"type": "base64", "data": base64.b64encode(data).decode()}
    body = request(Messages, user({"type": "document", "source": source}))

    def is_decoded(key):
        decode.reset_mock()
        assert seeing.ask(f"{Messages.path}/count_tokens", body, {"x-api-key": key})[0] == 200
        return decode.called

    assert [is_decoded(key) for key in "abab"] == [True, True, False, False]

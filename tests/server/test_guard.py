"""Hosts, origins and keys."""

import pytest

from ds4mlx import InputError
from ds4mlx.server.server import Settings, listen
from tests.server.clients import STATUS_ERRORS, Chat, Messages

HI = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "Studio.local:1"}, 200),
        ({"Host": "pages.example"}, 403),
        ({"Host": "localhost.pages.example"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "https://pages.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_foreign_hosts_and_origins_are_refused(serve, headers, status):
    served = serve(names=["studio.local"])
    assert served.ask(Chat.path, HI, headers)[0] == status
    assert len(served.engine.calls) == (status == 200)


@pytest.mark.parametrize("name", ["studio.local:8080", "http://Studio.local:8080/"])
def test_an_allowed_host_may_be_given_as_clients_write_it(serve, name):
    assert serve(names=[name]).ask(Chat.path, HI, {"Host": "studio.local:8080"})[0] == 200


def test_a_key_is_taken_in_either_header(serve):
    served = serve(api_key="sesame")
    for api in Chat, Messages:
        assert api(served.client(api, key="sesame")).say("Hi").text == "Hello."
        with pytest.raises(STATUS_ERRORS, match="401"):
            api(served.client(api, key="sesam")).say("Hi")
    assert served.ask("/v1/models", None, {"x-api-key": "é"}, method="GET")[0] == 401
    assert served.ask(Chat.path, HI, {"Host": "192.0.2.1:8080", "x-api-key": "sesame"})[0] == 200
    assert served.ask("/health", None, method="GET")[0] == 200


@pytest.mark.parametrize(("origin", "allowed"), [("tauri://localhost", True), ("https://pages.example", False)])
def test_an_origin_that_is_let_in_passes_a_browsers_preflight(serve, origin, allowed):
    served = serve(api_key="sesame")
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,content-type"}
    preflight = served.open(Chat.path, None, asks | {"origin": origin}, method="OPTIONS").getresponse()
    request = served.open(Chat.path, HI, {"origin": origin, "x-api-key": "sesame"}).getresponse()
    for response in preflight, request:
        seen = response.status, response.getheader("access-control-allow-origin")
        assert seen == ((200, origin) if allowed else (403, None))


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        ("vscode-webview://0f3k9a7c", 200),
        ("app://obsidian.md", 200),
        ("app://other.example", 403),
        ("https://obsidian.md", 403),
        ("chrome-extension://abcdef", 403),
    ],
)
def test_a_desktop_apps_origin_can_be_let_in_and_a_refusal_names_the_origin(serve, origin, status, caplog):
    caplog.set_level("INFO", "ds4mlx.server")
    served = serve(names=["vscode-webview://*", "app://obsidian.md/"])
    seen, reply = served.ask(Chat.path, HI, {"Origin": origin})
    assert seen == status and (status == 200 or origin in reply["error"]["message"])
    assert (origin in caplog.text) == (status == 403)


@pytest.mark.parametrize("name", ["*", "https://*", "HTTP://*", "*://*", "*.example"])
def test_no_pattern_lets_web_sites_in(name):
    with pytest.raises(InputError, match="web sites"):
        listen(Settings(port=0, names=[name]))


def test_the_owners_secret_is_a_key_too(serve):
    served = serve(api_key="sesame", secret="owner")
    assert served.ask(Chat.path, HI, {"x-api-key": "owner"})[0] == 200


def test_only_requests_with_one_key_share_prefixes_and_only_the_owners_share_with_its_commands(serve):
    served = serve(secret="owner")
    served.engine.submit(HI["messages"], {}).result()  # as a chat does

    def is_cached(key, **options):
        usage = served.ask(Chat.path, HI | options, {"authorization": f"Bearer {key}"})[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [is_cached(key) for key in ("", "a", "b", "owner")] == [False, False, False, True]
    assert [is_cached(key) for key in ("", "a")] == [True, True]
    assert [is_cached(key, cache_salt="x") for key in ("a", "owner", "a")] == [False, False, True]


@pytest.mark.parametrize("path", ["/ds4mlx/generate", "/ds4mlx/count", "/ds4mlx/end_thinking"])
def test_the_private_routes_take_only_the_owners_secret(serve, path):
    served = serve(api_key="sesame", secret="owner")
    body = {"prompt": "Hi", "options": {}}
    assert [served.open(path, body, {"x-api-key": key}).getresponse().status for key in ("sesame", "owner")] == [
        403,
        200,
    ]

"""The part of the Hugging Face Hub that ds4mlx uses, on a loopback port. Import the `hub` fixture to use it."""

import hashlib
import json
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest

MODEL = "someone/tiny-model"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # the last is main
        self.requests = 0
        self.downloads = Counter()  # of whole files
        self.dropping = set()  # files whose downloads break off
        self.reachable = self.honours_ranges = True
        self.before_download = lambda name: None

    def publish(self, folder, **extra):
        files = {path.name: path.read_bytes() for path in folder.iterdir()} | extra
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = files
        return commit

    def handle_error(self, request, address):
        pass  # a client that hangs up


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        if not hub.reachable:
            return None
        listing = re.fullmatch(rf"/api/models/{MODEL}(?:/revision/(.+))?", path)
        file = re.fullmatch(rf"/(?:{MODEL}/resolve|storage)/([^/]+)/(.+)", path)
        if not (match := listing or file):
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        commit = list(hub.commits)[-1] if match[1] in (None, "main") else match[1]
        if commit not in hub.commits:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if listing:
            siblings = [_describe(name, data) for name, data in hub.commits[commit].items()]
            return self._reply(200, {}, json.dumps({"id": MODEL, "sha": commit, "siblings": siblings}).encode())
        if file[2] not in hub.commits[commit]:
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        return self._file(commit, file[2], stored=path.startswith("/storage"))

    do_HEAD = do_GET

    def _file(self, commit, name, stored):
        hub, data = self.server, self.server.commits[commit][name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if name.endswith(".safetensors") and not stored:  # as on the Hub, large files are elsewhere
            moved = {"Location": f"{hub.url}/storage/{commit}/{name}", "X-Linked-Size": len(data)}
            return self._reply(302, headers | moved)
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and hub.honours_ranges:
            return self._reply(206, headers, data[int(span[1]) : int(span[2]) + 1])
        downloading = self.command == "GET" and not span
        if downloading:
            hub.before_download(name)
            hub.downloads[name] += name not in hub.dropping
        return self._reply(200, headers, data, cut=downloading and name in hub.dropping)

    def _reply(self, status, headers, body=b"", cut=False):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


def _describe(name, data):
    lfs = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 134}
    return {"rfilename": name, "size": len(data), "lfs": lfs if name.endswith(".safetensors") else None}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty Hub, which huggingface_hub takes for the real one, with an empty cache and no waits between retries."""
    from huggingface_hub import constants, file_download
    from huggingface_hub.utils import _http

    with MockHub() as server:
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        for module in file_download, _http:
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

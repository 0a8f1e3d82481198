"""The part of the Hugging Face Hub that ds4mlx uses, on loopback ports. The `hub` fixture gives one."""

import hashlib
import json
import re
import socket
import threading
from collections import Counter
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

MODEL = "someone/tiny-model"

_BLOCK = 1 << 16
_PAGE = 10


class MockHub:
    """As on the real one, large files are served by another origin, under signed URLs.

    A test may set `intercept(request)`, which returns True if it has answered, and `before_block(request, offset)`,
    which may raise ConnectionError to cut a reply. A request has `path`, `headers`, `name`, `start` and `reply`.
    """

    def __init__(self, servers):
        self.url = servers.enter_context(_Server(self)).url
        self.storage_url = servers.enter_context(_Server(self)).url
        self.models = {}  # for each id, its commits' files; the last commit is main
        self.requests = 0
        self.downloads = Counter()  # how often each file's download began
        self.sent = Counter()  # each file's bytes
        self.dropping = set()  # files whose downloads break off half way
        self.reachable = True
        self.ranges = "honoured"  # or "ignored", or "unlabelled": sent with a 200
        self.signature = 0  # raise it to expire the signed URLs
        self.intercept = lambda request: False
        self.before_block = lambda request, offset: None
        self.lock = threading.Lock()
        self._digests = {}

    def publish(self, folder=None, model=MODEL, **extra):
        paths = [path for path in folder.rglob("*") if path.is_file()] if folder else []
        commit = f"{sum(map(len, self.models.values())) + 1:040x}"
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths} | extra
        self.models.setdefault(model, {})[commit] = files
        self._digests |= {(commit, name): _digest(name, data) for name, data in files.items()}
        return commit

    def entry(self, model, commit, name):
        size = len(self.models[model][commit][name])
        entry = {"type": "file", "path": name, "size": size, "oid": self._digests[commit, name]}
        if _is_large(name):
            entry |= {"oid": "0" * 40, "lfs": {"oid": entry["oid"], "size": size, "pointerSize": 134}}
        return entry


def _is_large(name):
    return name.endswith(".safetensors")


def _digest(name, data):
    if not isinstance(data, bytes):
        return data.digest
    return (hashlib.sha256(data) if _is_large(name) else hashlib.sha1(b"blob %d\0" % len(data) + data)).hexdigest()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), _Request)
        self.hub = hub
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # a client that hangs up, or a cut


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BLOCK)  # what is counted as sent has left
        hub = self.server.hub
        hub.requests += 1
        self.is_storage = self.server.url == hub.storage_url
        path = unquote(urlsplit(self.path).path)
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/(.+))?", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path)
        self.name = file and file[4]
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.start = span and int(span[1])
        if not hub.reachable:
            raise ConnectionError
        if hub.intercept(self):
            return None
        if not (match := api or file) or match[1] not in hub.models:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        model, kind, revision = match.groups()[:3]
        commit = list(hub.models[model])[-1] if revision in (None, "main") else revision
        if commit not in hub.models[model]:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.models[model][commit]
        if kind == "tree":
            return self._listing([hub.entry(model, commit, name) for name in files])
        if api:  # with no sizes, as on some mirrors
            info = {"id": model, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, {}, json.dumps(info).encode())
        if self.name not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        entry = hub.entry(model, commit, self.name)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{entry.get("lfs", entry)["oid"]}"'}
        if _is_large(self.name) and not self.is_storage:
            moved = f"{hub.storage_url}{urlsplit(self.path).path}?signature={hub.signature}"
            if span:  # such an address serves only that range
                moved = moved.replace("?", f"?range={span[0]}&")
            return self.reply(302, headers | {"Location": moved, "X-Linked-Size": entry["size"]})
        signed = parse_qs(urlsplit(self.path).query)
        if self.is_storage and signed.get("signature") != [str(hub.signature)]:
            return self.reply(403)
        if signed.get("range") not in (None, [self.headers.get("Range")]):
            return self.reply(403)
        return self._file(files[self.name], span, headers)

    do_HEAD = do_GET

    def _listing(self, entries):
        parts = urlsplit(self.path)
        start = int(parse_qs(parts.query).get("cursor", [0])[0])
        stop = start + _PAGE
        more = {"Link": f'<{self.server.url}{parts.path}?cursor={stop}>; rel="next"'} if entries[stop:] else {}
        return self.reply(200, more, json.dumps(entries[start:stop]).encode())

    def _file(self, data, span, headers):
        hub = self.server.hub
        status = 200
        offsets = range(len(data))
        if span and hub.ranges != "ignored":
            offsets = offsets[int(span[1]) : int(span[2]) + 1]
        if span and hub.ranges == "honoured":
            status = 206
            headers["Content-Range"] = f"bytes {offsets.start}-{offsets.stop - 1}/{len(data)}"
        self.reply(status, {"Content-Length": len(offsets)} | headers)
        end = len(data) // 2 if self.name in hub.dropping and hub.downloads[self.name] else len(data)
        for offset in offsets[::_BLOCK] if self.command == "GET" else ():
            hub.before_block(self, offset)
            block = data[offset : max(offset, min(offset + _BLOCK, offsets.stop, end))]
            self.wfile.write(block)
            with hub.lock:
                hub.sent[self.name] += len(block)
            if offset + len(block) < min(offset + _BLOCK, offsets.stop):
                raise ConnectionError

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
        return True

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty Hub, which this process and its children take for the real one, and a machine with no models."""
    from huggingface_hub import close_session, constants

    from ds4mlx.hub import transfer

    fill = transfer._fill

    def counted(remote, stream, *rest):  # to a server, a small file's download looks like a read of its header
        hub.downloads.update([remote.name] if stream == remote.stream else [])
        fill(remote, stream, *rest)

    with ExitStack() as servers:
        hub = MockHub(servers)
        monkeypatch.setattr(transfer, "_fill", counted)
        cache = str(tmp_path / "hub-cache")
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "XDG_DATA_HOME": str(tmp_path / "data-home"),
        }.items():
            monkeypatch.setenv(name, value)
        yield hub
        close_session()


@pytest.fixture
def impatient(monkeypatch):
    """Gives up at the first failure, not after two minutes."""
    monkeypatch.setattr("ds4mlx.hub.repository.PATIENCE", 0)

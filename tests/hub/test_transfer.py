"""One file's download, over a network and from servers that misbehave."""

import errno
import hashlib
import itertools
import os
import random
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import suppress

import httpx2
import pytest
from huggingface_hub import close_session, constants
from huggingface_hub.errors import HfHubHTTPError

from ds4mlx import DownloadError, ResourceError
from ds4mlx.hub import HubModel, Repository, repository, transfer
from ds4mlx.hub.transfer import PartialFile, fetch_file
from tests.hub.mock import MODEL

NAME = "model.safetensors"
DATA = random.Random(0).randbytes(6_000_001)
PIECE = 1 << 19


class Repeated:
    """A file of any size that takes no memory. Its period is a prime, so a misplaced range changes its hash."""

    PERIOD = DATA[:1_000_003]

    def __init__(self, size, digest=None):
        self.size = size
        hasher = hashlib.sha256()
        for offset in range(0, 0 if digest else size, len(self.PERIOD)):
            hasher.update(self.PERIOD[: size - offset])
        self.digest = digest or hasher.hexdigest()

    def __len__(self):
        return self.size

    def __getitem__(self, span):
        start = span.start % len(self.PERIOD)
        head = self.PERIOD[start : start + span.stop - span.start]
        return head + self.PERIOD[: span.stop - span.start - len(head)]


@pytest.fixture
def target(tmp_path):
    return tmp_path / "files" / NAME


@pytest.fixture
def fetch(hub, target, monkeypatch):
    """Downloads the one file of the Hub, in small pieces, and checks that nothing else is left."""
    monkeypatch.setattr(transfer, "PIECE", PIECE)
    monkeypatch.setattr(repository, "_LONGEST_PAUSE", 0.01)
    hub.publish(**{NAME: DATA})

    def fetch(advance=lambda count: None):
        fetch_file(Repository(HubModel(MODEL)), NAME, target, advance)
        assert target.read_bytes() == DATA
        assert list(target.parent.iterdir()) == [target]

    return fetch


def at_offsets(offsets, action):
    """A `before_block` that acts once on the block at each of these offsets."""
    left = set(offsets)

    def before_block(request, offset):
        if hit := {p for p in list(left) if offset <= p < offset + 65536}:
            left.remove(min(hit))
            action(request)

    before_block.left = left
    return before_block


def cut(request):
    raise ConnectionError


def test_several_ranges_arrive_at_once_and_each_byte_once(hub, fetch):
    everyone = threading.Barrier(transfer.CONNECTIONS, timeout=60)
    hub.before_block = at_offsets([i * PIECE for i in range(transfer.CONNECTIONS)], lambda request: everyone.wait())
    counts = []
    fetch(lambda count: counts.append((count, threading.current_thread())))
    assert not everyone.broken and not hub.before_block.left
    assert hub.sent[NAME] == len(DATA)
    assert sum(count for count, _ in counts) == len(DATA) and min(count for count, _ in counts) >= 0
    assert {thread for _, thread in counts} == {threading.current_thread()}


def test_fifty_cuts_cost_nothing(hub, fetch):
    hub.before_block = at_offsets(random.Random(1).sample(range(len(DATA)), 50), cut)
    fetch()
    assert not hub.before_block.left
    assert hub.sent[NAME] == len(DATA)


def test_a_later_run_continues_inside_the_file(hub, fetch, target, impatient):
    hub.dropping = {NAME}
    with pytest.raises(DownloadError, match=f"{NAME} stopped.*same byte"):
        fetch()
    held = PartialFile(target, len(DATA)).written_bytes
    assert held > 0 and not target.exists()
    hub.dropping = set()
    counts = []
    fetch(counts.append)
    assert sum(counts) == len(DATA) - held


@pytest.mark.parametrize("seed", range(20))
def test_a_journal_never_claims_bytes_that_a_power_cut_lost(target, monkeypatch, seed):
    monkeypatch.setattr(transfer, "PIECE", 100)
    rng = random.Random(seed)
    data = rng.randbytes(950)
    with PartialFile(target, len(data)) as file:
        for index, piece in enumerate(file.pieces):
            file.append(index, data[piece.start : min(piece.stop, piece.start + rng.randrange(150))])
        unsynced = [range(piece.start, file.missing(i).start) for i, piece in enumerate(file.pieces) if file.missing(i)]
    assert PartialFile(target, len(data)).written_bytes == file.written_bytes
    with file.data_path.open("r+b") as damaged:
        for offsets in filter(None, unsynced):
            damaged.seek(offset := rng.choice(offsets))
            damaged.write(bytes([data[offset] ^ 1]))
        damaged.truncate(rng.choice([len(data), rng.randrange(len(data))]))
    with PartialFile(target, len(data)) as file:
        for index in range(len(file.pieces)):
            file.append(index, data[file.missing(index).start : file.missing(index).stop])
        file.finish()
    assert target.read_bytes() == data


@pytest.mark.parametrize("name", [NAME, "config.json"])
def test_a_wrong_byte_is_caught_and_the_file_named(hub, target, name):
    commit = hub.publish(**{name: DATA})
    hub.models[MODEL][commit][name] = DATA[:77] + bytes([DATA[77] ^ 1]) + DATA[78:]
    with pytest.raises(DownloadError, match=f"{name} arrived damaged"):
        fetch_file(Repository(HubModel(MODEL)), name, target, id)
    assert not list(target.parent.iterdir())


def test_an_empty_file(hub, target):
    hub.publish(LICENSE=b"")
    fetch_file(Repository(HubModel(MODEL)), "LICENSE", target, id)
    assert target.read_bytes() == b""


def test_an_expired_address_is_renewed_and_the_same_byte_follows(hub, fetch):
    hub.before_block = at_offsets([1_000_000, 4_000_000], lambda request: setattr(hub, "signature", hub.signature + 1))
    fetch()
    assert hub.signature == 2 and hub.sent[NAME] == len(DATA)


def test_storage_that_keeps_refusing_does_not_blame_the_token(hub, fetch, impatient):
    hub.intercept = lambda request: request.is_storage and request.reply(403)
    with pytest.raises(DownloadError, match="storage answered 403") as caught:
        fetch()
    assert not any(word in str(caught.value) for word in ("token", "login", "signature"))


def test_a_server_that_sends_a_range_with_200(hub, fetch):
    hub.ranges = "unlabelled"
    hub.before_block = at_offsets([2_000_000], cut)
    encodings = set()
    hub.intercept = lambda request: request.name and encodings.add(request.headers["Accept-Encoding"])
    fetch()
    assert not hub.before_block.left and encodings == {"identity"}


def test_a_server_without_ranges_is_named(hub, fetch, impatient):
    hub.ranges = "ignored"
    with pytest.raises(DownloadError, match="ignores range requests"):
        fetch()


def test_the_hub_is_asked_once_for_a_file_and_with_no_range(hub, fetch):
    asked = []

    def intercept(request):
        if request.name and not request.is_storage:
            asked.append((request.command, request.headers["Range"]))

    hub.intercept = intercept
    fetch()
    assert asked == [("HEAD", None)]


def test_a_redirect_within_the_hub_is_followed(hub, target):
    hub.publish(LICENSE=b"MIT")

    def intercept(request):
        if request.name and "moved" not in request.path:
            return request.reply(307, {"Location": f"{request.path}?moved"})
        return False

    hub.intercept = intercept
    assert Repository(HubModel(MODEL)).read("LICENSE") == b"MIT"


def test_a_server_that_ignores_one_range_corrupts_nothing(hub, fetch):
    ignored = []

    def intercept(request):
        if request.is_storage and request.start == PIECE and not ignored:
            ignored.append(request)
            return request.reply(200, {}, DATA)
        return False

    hub.intercept = intercept
    fetch()
    assert ignored


@pytest.mark.parametrize("fault", ["silent", "trickling"])
def test_a_stuck_connection_is_replaced(hub, fetch, monkeypatch, fault):
    monkeypatch.setattr(*((repository, "TIMEOUT") if fault == "silent" else (transfer, "REQUEST_SECONDS")), 0.5)
    finished = threading.Event()

    def dawdle(request):
        for offset in range(request.start, request.start + PIECE):
            if finished.wait(0.02):
                break
            if fault == "trickling":
                request.wfile.write(DATA[offset : offset + 1])
        raise ConnectionError

    hub.before_block = at_offsets([3 * PIECE], dawdle)
    try:
        fetch()
    finally:
        finished.set()
    assert not hub.before_block.left


def test_rate_limits_and_server_errors_are_waited_out(hub, fetch):
    refusals = {"api": [(503, {}), (429, {"Retry-After": 1})], "file": [(500, {}), (429, {}), (502, {})]}

    def intercept(request):
        with suppress(IndexError):
            return request.reply(*refusals["file" if request.name else "api"].pop())

    hub.intercept = intercept
    began = time.monotonic()
    fetch()
    assert time.monotonic() - began >= 1 and not any(refusals.values())


@pytest.fixture
def timed(monkeypatch):
    """A retrier on a clock that only its own waits advance, and the list of those waits."""
    waits = []
    monkeypatch.setattr(repository, "time", type("Clock", (), {"monotonic": lambda: sum(waits)}))
    retrier = repository.Retrier()
    monkeypatch.setattr(retrier.cancelled, "wait", lambda seconds: waits.append(max(seconds, 1e-6)))
    return retrier, waits


def refusal(headers):
    response = httpx2.Response(429, headers=headers, request=httpx2.Request("GET", "http://127.0.0.1"))
    return HfHubHTTPError("limited", response=response)


@pytest.mark.parametrize("headers", [{"RateLimit": '"resolvers";r=0;t=249'}, {"Retry-After": "250"}])
def test_a_stated_rate_limit_is_waited_out_and_uses_up_no_patience(timed, headers, caplog):
    retrier, waits = timed
    failures = [repository.TransientError("a hiccup"), refusal(headers), refusal(headers)]

    def request():
        if failures:
            raise failures.pop()
        return "answered"

    assert retrier.call(request) == "answered"
    assert waits[:2] == [250, 250] and "a pause of 250 seconds" in caplog.text


def test_a_rate_limit_that_never_ends_is_given_an_hour(timed):
    retrier, waits = timed

    def request():
        raise refusal({"Retry-After": "300"})

    with pytest.raises(HfHubHTTPError):
        retrier.call(request)
    assert sum(waits) == 3600


def test_it_gives_up_after_two_minutes_without_progress(timed, caplog):
    retrier, waits = timed

    def request():
        if 100 < sum(waits) < 110:
            retrier.note_progress()
            progressed.append(sum(waits))
        raise repository.TransientError("it is down")

    progressed = []
    with pytest.raises(repository.TransientError):
        retrier.call(request)
    assert sum(waits) == pytest.approx(progressed[-1] + 120)
    assert "Waiting for the Hub: it is down" in caplog.text


def test_a_missing_file_is_not_waited_for(hub, fetch):
    hub.intercept = lambda request: request.name and request.reply(404, {"X-Error-Code": "EntryNotFound"})
    with pytest.raises(DownloadError, match="answered 404"):
        fetch()


def test_the_token_goes_to_the_hub_alone(hub, fetch, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    seen = []
    hub.intercept = lambda request: seen.append((request.is_storage, request.headers["Authorization"]))
    fetch()
    assert set(seen) == {(False, "Bearer hf_made_up"), (True, None)}
    assert seen.count((False, "Bearer hf_made_up")) == 3  # the commit, the listing, and one redirect for all ranges


def test_a_full_disk_is_named_and_loses_nothing(hub, fetch, monkeypatch):
    pwrite = os.pwrite

    def full(descriptor, data, offset):
        if offset > 3_000_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(descriptor, data, offset)

    with monkeypatch.context() as patch, pytest.raises(ResourceError, match="disk is full"):
        patch.setattr(os, "pwrite", full)
        fetch()
    counts = []
    fetch(counts.append)
    assert sum(counts) < len(DATA)


def test_a_file_of_100_gb_is_fetched_like_any_other(hub, target):
    data = Repeated(101_500_000_000, digest="0" * 64)
    hub.publish(**{NAME: data})
    published = Repository(HubModel(MODEL))
    assert b"".join(published.files[NAME].stream(10**11, 10**11 + 99)) == data[10**11 : 10**11 + 99]

    def interrupt(count):
        if count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch_file(published, NAME, target, interrupt)
    assert PartialFile(target, len(data)).written_bytes


class Proxy(socketserver.BaseRequestHandler):
    """SOCKS5 or HTTP, to the mock Hub's two ports and nowhere else."""

    def handle(self):
        client = self.request
        first = client.recv(65536)
        if first[0] == 5:
            client.sendall(b"\5\0")
            port = int.from_bytes(client.recv(262)[-2:], "big")
            client.sendall(b"\5\0\0\1" + bytes(6))
            first = b""
        else:
            port = int(first.split(b":")[2].partition(b"/")[0])
        assert port in self.server.ports
        self.server.used.add(port)
        with socket.create_connection(("127.0.0.1", port)) as upstream, suppress(OSError):
            upstream.sendall(first)
            while data := (source := select.select([client, upstream], [], [])[0][0]).recv(65536):
                (upstream if source is client else client).sendall(data)


@pytest.mark.parametrize("scheme", ["socks5", "http"])
def test_a_proxy_is_used(hub, fetch, monkeypatch, scheme):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.daemon_threads = True
        proxy.ports = {int(url.rpartition(":")[2]) for url in (hub.url, hub.storage_url)}
        proxy.used = set()
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{proxy.server_address[1]}")
        close_session()
        try:
            fetch()
        finally:
            proxy.shutdown()
    assert proxy.used == proxy.ports


CHILD = """
import resource, sys
from pathlib import Path
from ds4mlx.hub import HubModel, Repository
from ds4mlx.hub.transfer import fetch_file
fetch_file(Repository(HubModel(sys.argv[1])), sys.argv[2], Path(sys.argv[3]), id)
if sys.platform == "linux":  # where ru_maxrss starts from the parent's
    print(1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
else:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.slow
def test_fifty_kills_each_cost_under_16_mb_and_memory_stays_small(hub, target):
    data = Repeated(2_000_000_000)
    hub.publish(**{NAME: data})
    command = [sys.executable, "-c", CHILD, MODEL, NAME, str(target)]
    rng = random.Random(2)
    wasted = [0]
    for _ in range(50):
        point = hub.sent[NAME] + rng.randrange(40_000_000)
        with subprocess.Popen(command) as child:
            hub.before_block = lambda *_, child=child, point=point: hub.sent[NAME] >= point and child.kill()
        assert child.returncode == -9
        wasted.append(hub.sent[NAME] - PartialFile(target, len(data)).written_bytes)
    hub.before_block = lambda *_: None
    peak = int(subprocess.run(command, check=True, capture_output=True).stdout)
    wasted.append(hub.sent[NAME] - len(data))
    worst = max(after - before for before, after in itertools.pairwise(wasted))
    print(f"Fetched again: {worst:,} bytes at most, {wasted[-1] // 50:,} on average. Peak memory: {peak:,} bytes.")
    assert worst <= 16_000_000 and peak < 500_000_000
    with target.open("rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest() == data.digest
    assert list(target.parent.iterdir()) == [target]
    target.unlink()

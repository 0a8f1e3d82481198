"""The registry of running processes, their leases, and starting programs."""

import fcntl
import os
import subprocess
import sys

import pytest

from ds4mlx import processes
from ds4mlx.processes import Registration, registry_folder, running, running_servers

URL = "http://127.0.0.1:1"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_a_record_is_private_and_lasts_as_long_as_its_block():
    assert running() == []
    with Registration() as registration:
        registration.update(url=URL, secret="sesame")
        assert [server.is_loading for server in running_servers()] == [True]
        registration.update(context=8)
        (server,) = running_servers()
        assert (server.pid, server.secret, server.is_loading) == (os.getpid(), "sesame", False)
        assert not any(path.stat().st_mode & 0o077 for path in (registry_folder(), *registry_folder().iterdir()))
    assert not list(registry_folder().iterdir())


def test_the_records_of_one_process_make_one_entry():
    with Registration() as server, Registration() as first, Registration() as second:
        server.update(url=URL)
        first.update(memory=3)
        second.update(memory=4)
        assert [(process.url, process.memory) for process in running()] == [(URL, 7)]


def test_a_crashed_processs_record_is_not_trusted():
    crash = "import os, ds4mlx.processes as p\nwith p.Registration() as r: r.update(url='u'); os._exit(0)"
    subprocess.run([sys.executable, "-c", crash], check=True)
    assert list(registry_folder().glob("*.json"))
    assert running() == []
    assert not list(registry_folder().iterdir())


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 2, "process": {"pid": 1, "command": ""}}', '{"version": 1, "process": {}}']
)
def test_a_record_that_is_damaged_or_of_another_version_is_passed_over(text):
    with Registration() as registration:
        registration.update(url=URL)
        next(registry_folder().glob("*.json")).write_text(text)
        assert running() == []


def test_a_server_is_idle_from_the_end_of_its_last_use_and_is_not_ended_before():
    with Registration() as registration:
        registration.update(url=URL)
        (server,) = running_servers()
        os.utime(server.lease, (0, 0))
        assert processes.idle_seconds(server.lease) > 1e9
        with processes.in_use(server.lease), processes.in_use(server.lease):
            assert processes.idle_seconds(server.lease) is None and not processes.stop_if_idle(server)
        assert processes.idle_seconds(server.lease) < 1000
    with pytest.raises(OSError), processes.in_use(server.lease):
        pass


def test_a_lock_that_is_never_released_is_not_waited_for(tmp_path):
    with processes.locked(tmp_path / "lock", fcntl.LOCK_EX):
        with pytest.raises(BlockingIOError), processes.locked(tmp_path / "lock", fcntl.LOCK_SH, wait=0.02):
            pass
        with processes.taking_turns(tmp_path / "lock", wait=0.02):
            pass


def test_a_program_is_started_without_a_fork(monkeypatch):
    monkeypatch.setattr(subprocess, "_fork_exec", None)
    assert processes.spawn(["sh", "-c", "exit 3"], stdin=subprocess.DEVNULL).wait() == 3

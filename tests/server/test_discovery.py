import subprocess
import sys
from dataclasses import replace

import pytest

from ds4mlx.server.discovery import ServerRecord, announcement, running_servers, servers_folder

RECORD = ServerRecord(1, "http://127.0.0.1:1", "sesame")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_a_record_is_private_and_lasts_as_long_as_its_server():
    assert running_servers() == []
    with announcement() as publish:
        publish(RECORD)
        assert [record.is_loading for record in running_servers()] == [True]
        publish(loaded := replace(RECORD, folder="/models/a", context=8))
        assert running_servers() == [loaded]
        assert not any(path.stat().st_mode & 0o077 for path in (servers_folder(), *servers_folder().iterdir()))
    assert not list(servers_folder().iterdir())


def test_a_crashed_servers_record_is_not_trusted():
    crash = f"import os\nfrom ds4mlx.server.discovery import *\nwith announcement() as p: p({RECORD!r}); os._exit(0)"
    subprocess.run([sys.executable, "-c", crash], check=True)
    assert list(servers_folder().glob("*.json"))
    assert running_servers() == []
    assert not list(servers_folder().iterdir())


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2, "server": {"pid": 1, "url": ""}}'])
def test_a_record_of_another_version_is_passed_over(text):
    with announcement() as publish:
        publish(RECORD)
        next(servers_folder().glob("*.json")).write_text(text)
        assert running_servers() == []

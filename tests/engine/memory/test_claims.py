"""Loads beside other processes, planned for the release on a 128 GB Mac."""

import os
from contextlib import contextmanager

import pytest

import ds4mlx
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.engine.memory.claims import claiming
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.memory.plan import make_plan
from ds4mlx.folders import cache_folder
from ds4mlx.records import publishing

pytestmark = pytest.mark.slow

MAC = Budget.of_mac("128GB")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@contextmanager
def server_holding(nbytes):
    with publishing(cache_folder() / "memory") as publish:
        publish({"version": 1, "claim": {"pid": 1, "command": "ds4mlx serve", "model": "Flash", "bytes": nbytes}})
        yield


def test_a_second_load_takes_what_is_left_or_says_who_holds_the_rest(hollow, monkeypatch, caplog):
    with Checkpoint(hollow) as checkpoint:
        sizes = Footprint.of(checkpoint)

    def load():
        return claiming("Flash", MAC, lambda budget: make_plan(sizes, budget))

    with server_holding(50 * 10**9), load() as plan:
        assert plan.total + 50e9 <= MAC.working_set and "(process 1) holds 50.0 GB for Flash" in caplog.text
    monkeypatch.setattr("sys.argv", ["/usr/bin/ds4mlx", "chat", "--system", "A secret"])
    pid = os.getpid()
    with load() as whole:
        assert whole.budget == MAC
        monkeypatch.setattr(os, "getpid", lambda: pid + 1)
        with pytest.raises(ds4mlx.ResourceError, match=rf"`ds4mlx chat` \(process {pid}\) holds .* End that"), load():
            pass
    assert not list((cache_folder() / "memory").iterdir())


def test_load_refuses_before_it_reads_weights_and_the_demo_always_fits(hollow, monkeypatch):
    with server_holding(10**13):
        ds4mlx.load().close()
        monkeypatch.setattr(Budget, "here", lambda memory: MAC)
        monkeypatch.setattr("ds4mlx.engine.loading._Loader.build", None)
        with pytest.raises(ds4mlx.ResourceError, match=r"`ds4mlx serve` \(process 1\).*`ds4mlx stop`"):
            ds4mlx.load(hollow)

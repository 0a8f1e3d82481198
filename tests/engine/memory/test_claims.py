"""Loads beside other processes, planned for the release on a 128 GB Mac."""

import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest

import ds4mlx
from ds4mlx import processes
from ds4mlx.checkpoint.checkpoint import Checkpoint
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.engine.memory.claims import claiming
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.memory.plan import make_plan

MAC = Budget.of_mac("128GB")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@contextmanager
def server_holding(nbytes, pid=1, **fields):
    with processes.Registration() as registration:
        registration.update(pid=pid, command="ds4mlx serve", model="Flash", memory=nbytes, url="http://a", **fields)
        yield registration


@pytest.mark.slow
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
    assert not processes.running()


@pytest.mark.slow
def test_load_refuses_before_it_reads_weights_and_the_demo_always_fits(hollow, monkeypatch):
    with server_holding(10**13):
        ds4mlx.load().close()
        monkeypatch.setattr(Budget, "here", lambda memory: MAC)
        monkeypatch.setattr("ds4mlx.engine.loading.ModelLoader._read_weights", None)
        with pytest.raises(ds4mlx.ResourceError, match=r"`ds4mlx serve` \(process 1\).*`ds4mlx stop`"):
            ds4mlx.load(hollow)


def claim_all():
    """A load whose plan takes the whole of any budget."""
    return claiming("Flash", MAC, lambda budget: SimpleNamespace(total=budget.bytes, budget=budget))


def test_two_holders_count_by_their_sum():
    with server_holding(20 * 10**9), server_holding(30 * 10**9, pid=2), claim_all() as plan:
        assert plan.total == MAC.working_set - 50 * 10**9


@pytest.mark.parametrize(
    ("nbytes", "idle_minutes", "is_used", "is_ended"),
    [(50e9, 15, False, True), (50e9, 15, True, False), (50e9, None, False, False), (1e9, 15, False, False)],
)
def test_a_load_ends_only_an_idle_background_server_in_its_way(monkeypatch, nbytes, idle_minutes, is_used, is_ended):
    with server_holding(int(nbytes), idle_minutes=idle_minutes) as server:
        monkeypatch.setattr(processes, "stop", lambda _: server.__exit__())
        with processes.in_use(server.lease) if is_used else nullcontext(), claim_all() as plan:
            assert (not processes.running_servers()) == is_ended
            assert (plan.budget == MAC) == (is_ended or nbytes == 1e9)

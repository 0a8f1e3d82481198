"""Servers that commands start, share and end. The demo stands in for a large model."""

import json
import os
import plistlib
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

import ds4mlx
from ds4mlx import hub, processes
from ds4mlx.background import ServerSpec, log_path, using_server
from ds4mlx.processes import running_servers

SHORT = "--no-think", "--max-tokens", 2


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr("ds4mlx.background.LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr("ds4mlx.load", lambda *_, **__: pytest.fail("the command loaded the model itself"))


@pytest.fixture(autouse=True)
def _nothing_left_running(home):
    yield
    for server in running_servers():
        processes.stop(server)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def status_of(server, key):
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("GET", "/v1/models", headers={"x-api-key": key})
        return connection.getresponse().status


@pytest.mark.slow
def test_two_commands_load_the_model_once_and_its_server_exits_when_idle(run, large):
    first = run("generate", "demo", "-p", "Hello", *SHORT)
    (server,) = running_servers()
    second = run("generate", "demo", "-p", "Hello", "--context", 100, "--dtype", "bfloat16", *SHORT)
    assert "in a background server" in first.err and "background" not in second.err
    assert (first.status, second.status, running_servers()) == (0, 0, [server])
    assert (status_of(server, server.secret), status_of(server, "guess")) == (200, 401)
    assert os.getsid(server.pid) == server.pid and "Serving" in log_path().read_text()
    (report,) = json.loads(run("ps", "--json").out)
    assert (report["model"], report["pid"]) == (hub.DEMO_NAME, server.pid)
    wait_until(lambda: "idle, 15 min left" in run("ps").out)
    os.utime(server.lease, (0, time.time() - 15 * 60))
    wait_until(lambda: not running_servers())
    assert run("ps").out == "No model is in memory.\n"


@pytest.mark.slow
def test_commands_that_start_at_once_start_one_server():
    def use(_):
        with using_server(ServerSpec(hub.ModelRef()), hub.find(hub.ModelRef()), start=True) as server:
            return server.pid

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(use, range(3)))) == len(running_servers()) == 1


@pytest.mark.slow
def test_a_server_that_cannot_load_gives_its_error_to_the_command(run, large):
    result = run("generate", "demo", "-p", "Hello", "--memory", "1MB")
    assert result.status == 1 and result.err.count("error:") == 1 and "this model needs" in result.err
    assert not running_servers()


@pytest.mark.slow
def test_a_detached_server_is_the_default_model_until_its_weights_change(run, tmp_path, monkeypatch):
    folder = shutil.copytree(hub.DEMO, tmp_path / "mine")
    reader, writer = os.pipe()
    os.set_inheritable(writer, True)  # as after a shell's `3>&1`
    assert "Serving mine at" in run("serve", folder, "--detach", "--port", 0).out
    os.close(writer)
    os.set_blocking(reader, False)
    with os.fdopen(reader, "rb") as pipe:
        assert pipe.read() == b""  # and not None, which would mean that the server holds it open
    (server,) = running_servers()
    assert server.idle_minutes is None and server.url in run("generate", "-p", "Hello", *SHORT).err
    os.utime(next(folder.glob("*.safetensors")))
    result = run("generate", folder, "-p", "Hello", *SHORT)
    assert result.status == 0 and server.url not in result.err


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
@pytest.mark.parametrize("command", [["serve", "--port", "0"], ["generate", "-p", "Hi"]], ids=["serve", "generate"])
def test_a_signal_during_a_load_unwinds_it(command, number):
    program = f"""
import os, sys, time, ds4mlx, ds4mlx.cli
def load(*_, **__):
    try:
        os.kill(os.getpid(), {int(number)})
        time.sleep(60)
    finally:
        os.kill(os.getpid(), {int(number)})
        print("unwired")
ds4mlx.load = load
sys.exit(ds4mlx.cli.main())
"""
    done = subprocess.run([sys.executable, "-c", program, *command], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (128 + number, "unwired\n") and not running_servers()


@pytest.mark.slow
def test_a_server_without_a_cache_folder_runs_and_a_closed_window_ends_it_in_good_order(home):
    (home / "cache").write_text("")  # as good as a full or read-only disk
    command = [sys.executable, "-m", "ds4mlx", "serve", "demo", "--port", "0", "--no-disk-cache"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        lines = [server.stderr.readline(), server.stderr.readline()]
        server.send_signal(signal.SIGHUP)
    assert "will not find this server" in lines[0] and lines[1].startswith("Serving") and server.returncode == 0


def test_a_server_starts_at_login_until_that_is_undone(run, home, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr("ds4mlx.cli.commands.serve.sys", type("sys", (), {"platform": "darwin"}))
    assert run("serve", "demo", "--port", 9, "--at-login").status == 0
    (file,) = (home / "Library" / "LaunchAgents").iterdir()
    job = plistlib.loads(file.read_bytes())
    assert job["RunAtLoad"] and job["WorkingDirectory"] == "/" and not file.stat().st_mode & 0o077
    assert Path(job["StandardErrorPath"]).exists()
    served = []
    monkeypatch.setattr("ds4mlx.cli.commands.serve._serve", lambda _, settings, __: served.append(settings.port))
    monkeypatch.setattr("ds4mlx.cli.commands.serve._leave_parent", lambda: None)
    run(*job["ProgramArguments"][4:])
    assert served == [9] and run("serve", "--no-at-login").status == 0 and not file.exists()


@pytest.mark.slow
def test_an_engine_that_outlives_its_server_starts_another(large):
    with ds4mlx.connect("demo") as engine:
        first = engine.server
        processes.stop(first)
        assert ds4mlx.generate(engine, "Hello", max_tokens=2).token_ids
    assert running_servers() == [engine.server] and engine.server.secret != first.secret


@pytest.mark.slow
def test_the_demo_leaves_no_server_running(run):
    assert run("generate", "demo", "-p", "Hello", *SHORT).status == 0 and not running_servers()
    with ds4mlx.connect() as engine:
        assert engine.count_tokens("Hello") and running_servers()
    assert not running_servers()

"""Checkpoints that many tests share, and a private home for whatever the product stores."""

import gc
import json
import os
import shutil
import signal
import sys
import uuid
from pathlib import Path

import pytest

from tests.checkpoint.small import scratch_copy, small  # noqa: F401
from tests.hub.mock import hub, impatient  # noqa: F401
from tests.support.make_checkpoint import make_checkpoint, make_hollow_release

os.environ.setdefault("MLX_ENABLE_TF32", "0")  # `load` sets it too, but tests use MLX before they load
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` ignores Ctrl-C, for our children too
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and `nohup` ignores a closed window

DATA = Path(__file__).parent / "data"

# No test uses TLS, and each HTTP client would spend 0.1 s on loading the system's certificates.
os.environ.pop("SSL_CERT_FILE", None)
os.environ["SSL_CERT_DIR"] = str(DATA)

# Hundreds of tests start Python, and without bytecode each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

if sys.platform == "linux":  # or MLX's CPU thread preempts Python for each small operation that it is handed
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    """The tests' modules and the SDKs that they import live to the end, so the garbage collector need not scan them."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def _nothing_remembered(private_home, tmp_path_factory):
    """Commands remember their model and their chats, which must not reach the next test."""
    # The `monkeypatch` fixture would end after `mac` from here, and so put the virtual Mac's own patches back.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.getbasetemp() / "data" / uuid.uuid4().hex))
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_warm_up():
    """On a Mac, real or virtual, every `load` would build every kernel variant. Here they are built as they are met."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ds4mlx.engine.loading.warm_up", lambda *_: None)
        yield


@pytest.fixture
def warms_up(monkeypatch):
    """`load` warms up as it does for users."""
    from ds4mlx.engine.warmup import warm_up

    monkeypatch.setattr("ds4mlx.engine.loading.warm_up", warm_up)


def _built(tmp_path_factory, name, seed):
    folder = tmp_path_factory.mktemp(name)
    make_checkpoint(json.loads((DATA / f"{name}.json").read_text()), folder, seed)
    return folder


@pytest.fixture(scope="session")
def v41_tiny(tmp_path_factory):
    """The 12-layer checkpoint of the goldens, rebuilt byte for byte from its seed. Copy it before changing it."""
    return _built(tmp_path_factory, "v41-tiny", 41)


@pytest.fixture(scope="session")
def v41_vision(tmp_path_factory):
    """The 6-layer checkpoint of the image goldens, whose images take at most 20 positions."""
    return _built(tmp_path_factory, "v41-vision-tiny", 44)


@pytest.fixture(scope="session")
def v41_blind(v41_vision, tmp_path_factory):
    """The same without its vision tower's shard, as version 0.1 downloaded models."""
    folder = shutil.copytree(v41_vision, tmp_path_factory.mktemp("blind") / "model")
    next(folder.glob("model-00001-*")).unlink()
    return folder


@pytest.fixture(scope="session")
def deep_narrow(tmp_path_factory):
    """The release's 40-layer schedule, window, top-k and cache widths, with everything else small."""
    return _built(tmp_path_factory, "deep-narrow", 0)


@pytest.fixture(scope="session")
def hollow(tmp_path_factory):
    """All of the release's tensors, as file holes."""
    folder = tmp_path_factory.mktemp("hollow")
    make_hollow_release(folder)
    return folder


@pytest.fixture(scope="session")
def v4_tiny():
    return DATA / "v4-tiny"


def _require_simulator_tools():
    from tests.support import mslsim

    if reason := mslsim.missing_tools():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no Metal here, and {reason}")


@pytest.fixture(scope="session")
def _simulator():
    """One for the whole run, so that each kernel is loaded once."""
    from tests.support import mslsim

    _require_simulator_tools()
    return mslsim.Simulator()


@pytest.fixture
def gpu(request):
    """Somewhere to run kernels: real Metal (None), or else the simulator, in all three thread orders."""
    import mlx.core as mx

    if mx.metal.is_available():
        yield None
    else:
        with request.getfixturevalue("_simulator").installed() as simulator:
            yield simulator


@pytest.fixture
def simulator(gpu):
    """For what only the simulator can tell, such as the bytes that a kernel loads."""
    return gpu or pytest.skip("needs the simulator; this machine has real Metal")


@pytest.fixture
def mac(request):
    """A virtual Mac that is switched on. `@pytest.mark.mac("128GB", dry=True)` gives `VirtualMac` its arguments."""
    import mlx.core as mx

    from tests.support.virtual_mac import VirtualMac

    if mx.metal.is_available():
        pytest.skip("needs the virtual Mac; this machine has real Metal")
    _require_simulator_tools()
    marker = request.node.get_closest_marker("mac", pytest.mark.mac.mark)
    with VirtualMac(*marker.args, **marker.kwargs) as mac:
        yield mac

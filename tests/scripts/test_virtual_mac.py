"""The virtual Mac behaves, and fails, where MLX's Metal back end and macOS do."""

import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import simulate
from ds4mlx.metal.errors import to_numpy
from tests.support.virtual_mac import VirtualMac

MIB = 1 << 20
KILLED = r"^\[METAL\] Command buffer execution failed: Impacting Interactivity \(.*\)\.$"


def doubled(x, name="twice", body="o[i] = 2 * x[i];", group=32):
    kernel = mx.fast.metal_kernel(name, ["x"], ["o"], f"uint i = thread_position_in_grid.x; {body}")
    sizes = {"grid": (x.size, 1, 1), "threadgroup": (group, 1, 1)}
    return kernel(inputs=[x], output_shapes=[x.shape], output_dtypes=[x.dtype], **sizes)[0]


def filled(nbytes):
    """An array that takes one new buffer of this size."""
    array = mx.arange(nbytes // 4, dtype=mx.int32)
    mx.eval(array)
    mx.synchronize()
    return array


def test_a_kernel_is_lazy_and_is_replayed_by_compile(mac):
    traces = []
    step = mx.compile(lambda x: traces.append(1) or doubled(doubled(x) + 1))
    results = [step(mx.arange(8.0) + shift) for shift in (0, 1)]
    assert (mac.counts.builds, mac.counts.launches) == (0, 0)
    assert [result.tolist() for result in results] == [[*range(2, 34, 4)], [*range(6, 38, 4)]]
    assert (mac.counts.builds, mac.counts.launches, len(traces)) == (1, 4, 1)


def test_a_small_input_is_another_build(mac):
    mx.eval([doubled(mx.ones(size)) for size in (8, 9, 7, 1)])
    assert mac.built == ["twice", "twice"]


def test_strided_and_earlier_inputs_arrive_whole(request):
    earlier = filled(256).astype(mx.float32).reshape(8, 8)
    mx.eval(earlier)
    request.getfixturevalue("mac")
    for x in earlier, earlier[::2].T, earlier[4:], mx.broadcast_to(earlier[0], (3, 8)):
        assert doubled(x).tolist() == (2 * x).tolist()


def test_any_thread_may_launch(mac):
    def work(shift):
        with mx.stream(mx.new_stream(mx.default_device())):
            return mx.compile(doubled)(mx.arange(64.0) + shift).sum().item()

    with ThreadPoolExecutor(4) as pool, mac.simulator.recording() as launches:
        assert list(pool.map(work, range(16))) == [4032 + 128 * shift for shift in range(16)]
    assert len(launches) == 16 and mac.counts.builds == 1


def test_builds_and_thread_limits_fail_in_eval(mac):
    mac.fail_build("planted")
    x = mx.ones(8)
    for result, complaint in (doubled(x, "a_planted_one"), "planted"), (doubled(x, body="o[i] = y;"), "undeclared"):
        with pytest.raises(RuntimeError, match=rf"^\[metal::Device\] Unable to build .*\n.*error: .*{complaint}"):
            mx.eval(result)
    too_wide = doubled(x, group=1025)
    with pytest.raises(ValueError, match=r"Thread group size \(1025\)"):
        mx.eval(too_wide)
    assert doubled(x).tolist() == [2] * 8


def test_a_killed_command_buffer_raises_once_and_leaves_garbage(mac):
    mac.kill_command_buffer(min_rows=16, after=1)
    mx.eval(doubled(mx.ones(8)), doubled(mx.ones(16)))
    lost = doubled(mx.ones(16))
    mx.async_eval(lost)
    with pytest.raises(RuntimeError, match=KILLED):
        lost.tolist()
    assert mx.isnan(lost).all()
    assert doubled(mx.ones(16)).tolist() == [2] * 16


def test_numpy_swallows_a_failure_that_to_numpy_raises(mac):
    mac.kill_command_buffer(times=2)
    assert np.isnan(np.array(doubled(mx.ones(16)))).all()
    with pytest.raises(RuntimeError, match=KILLED):
        to_numpy(doubled(mx.ones(16)))


@pytest.mark.parametrize("in_thread", [False, True])
def test_work_goes_on_after_many_kills(mac, in_thread):
    def work():
        mac.kill_command_buffer(kernel="doomed", times=None)
        for length in range(100, 140):
            x = doubled(mx.ones(8), "doomed")
            for _ in range(length):
                x = x + 1
            with pytest.raises(RuntimeError, match=KILLED):
                mx.eval(x)
        mac.clear_faults()
        return doubled(mx.ones(8), "doomed").tolist()

    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(work).result() if in_thread else work()) == [2] * 8


@pytest.mark.mac(checked=True)
def test_a_checked_mac_reports_a_stray_load(mac):
    with pytest.raises(RuntimeError, match=r"kernel\.metal:\d+: out-of-bounds read"):
        mx.eval(doubled(mx.ones(8), body="o[i] = x[i + 1];"))


def test_a_planted_lack_of_memory(mac):
    mac.refuse_memory(min_bytes=MIB, after=1)
    filled(MIB)
    filled(MIB // 2)
    with pytest.raises(RuntimeError, match=rf"^\[malloc\] Unable to allocate {MIB} bytes\.$"):
        filled(MIB)
    assert filled(MIB)[-1] == MIB // 4 - 1


@pytest.mark.mac(dry=True)
def test_the_device_has_its_limits_and_a_dry_run_may_reach_them(mac):
    info = mx.device_info()
    assert (info["memory_size"], info["max_recommended_working_set_size"]) == (64 << 30, 55_662_776_156)
    with pytest.raises(ValueError, match="wired limit"):
        mx.set_wired_limit(55_662_776_157)

    def gibibytes(count):
        product = mx.ones((count << 14, 1)) @ mx.ones((1, 1 << 14))
        mx.eval(product)
        return product

    with pytest.raises(RuntimeError, match="maximum allowed buffer size"):
        gibibytes(40)
    held = gibibytes(36)
    assert mx.get_active_memory() >> 30 == 36 and not held[-1].any()
    with pytest.raises(RuntimeError, match="Unable to allocate"):
        gibibytes(36)
    assert doubled(mx.ones(8), body="not Metal").tolist() == [0] * 8


def test_freed_buffers_are_reused_until_memory_is_tight(mac):
    def new_buffers_in_a_round():
        before = mac.counts
        for size in MIB, 2 * MIB:
            filled(size)
        return (mac.counts - before).new_buffers

    assert [new_buffers_in_a_round() for _ in range(3)] == [2, 0, 0]
    assert mx.get_cache_memory() >> 20 == 3
    mx.clear_cache()
    mx.set_memory_limit(mx.get_active_memory() + 2 * MIB)
    assert [new_buffers_in_a_round() for _ in range(3)] == [2, 2, 2]


def test_buffers_are_wired_while_they_fit_under_the_limit_and_until_they_leave_the_cache(mac):
    earlier = filled(4 * MIB)
    mx.set_wired_limit(8 * MIB)  # of which MLX's heap takes 1 MiB
    assert mac.wired_bytes == earlier.nbytes
    later = [filled(2 * MIB), filled(2 * MIB)]
    assert mac.wired_bytes == 6 * MIB
    later.clear()
    assert mac.wired_bytes == 6 * MIB
    mx.clear_cache()
    assert (mac.wired_bytes, mac.counts.wiring_changes) == (4 * MIB, 3)
    assert mx.set_wired_limit(4 * MIB) == 8 * MIB and not mac.wired_bytes


def test_a_ban_fails_every_later_launch(mac):
    mac.ban()
    for name in "one", "another":
        with pytest.raises(RuntimeError, match="SubmissionsIgnored"):
            mx.eval(doubled(mx.ones(8), name))


@pytest.mark.parametrize("call", ["platform.platform()", "subprocess.run(['/bin/true'])", "os.fork()"])
def test_ds4mlx_may_spawn_but_not_fork(mac, call):
    scope = {"__name__": "ds4mlx.engine"}
    exec("import os, platform, subprocess; subprocess.run(['/bin/true'], close_fds=False)", scope)
    with pytest.raises(AssertionError, match=r"ds4mlx\.engine forks"):
        exec(call, scope)


def test_quantized_products_sum_in_float32(mac):
    weights = mx.quantize(mx.ones((32, 4096)), mode="mxfp4")
    product = mx.quantized_matmul(mx.ones((1, 4096), mx.bfloat16), *weights, mode="mxfp4")
    assert product.dtype == mx.bfloat16 and product.tolist() == [[4096] * 32]


def test_only_ds4mlx_is_told_of_macos_and_all_is_put_back(simulator):
    def seen_by(module):
        question = "import platform, sys; answer = sys.platform, platform.mac_ver()[0]"
        exec(question, scope := {"__name__": module})
        return scope["answer"]

    def state():
        return seen_by("ds4mlx.engine"), mx.default_device(), resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    before = state()
    with VirtualMac(version="15.1"):
        assert state() == (("darwin", "15.1"), mx.gpu, 256)
        assert seen_by("numpy") == ("linux", "") and not hasattr(os, "posix_fadvise")
        survivor = filled(MIB)
    assert state() == before and hasattr(os, "posix_fadvise") and type(sys) is type(os)
    assert survivor[-1] == MIB // 4 - 1


@pytest.mark.parametrize(("flags", "message"), [(["--mac", "lots"], "like 64GB"), (["--dry"], "need --mac")])
def test_bad_flags_are_named(simulator, capsys, flags, message):
    with pytest.raises(SystemExit):
        simulate.main([*flags, "plan"])
    assert message in capsys.readouterr().err

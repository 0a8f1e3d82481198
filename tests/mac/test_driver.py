"""What ds4mlx must not do to macOS's GPU driver: change the wired set at each request, retry killed work, or fork."""

import mlx.core as mx
import pytest

from ds4mlx.engine import machine

MIB = 1 << 20


def filled(nbytes):
    array = mx.arange(nbytes // 4, dtype=mx.int32)
    mx.eval(array)
    mx.synchronize()
    return array


def churn(mac):
    """How many buffers join or leave the wired set while temporaries of many sizes come and go."""
    before = mac.counts
    for power in range(8, 26):
        filled(1 << power)
    mx.clear_cache()
    return (mac.counts - before).wiring_changes


@pytest.mark.parametrize("small_arrays", [0, 100])
def test_freezing_keeps_every_weight_wired_and_admits_nothing_more(mac, small_arrays):
    with machine.wired():
        weights = [filled(256 * MIB), *(filled(300) for _ in range(small_arrays))]
        assert churn(mac)
        machine.freeze_wired()
        assert mac.wired_bytes >= sum(array.nbytes for array in weights)
        assert churn(mac) == 0
    assert mac.wired_bytes == 0


def test_weights_stay_wired_and_frozen_until_the_last_engine_closes(mac):
    first = machine.wired()
    first.__enter__()
    weights = [filled(256 * MIB)]
    machine.freeze_wired()
    with machine.wired():
        weights.append(filled(512 * MIB))
        machine.freeze_wired()
        assert mac.wired_bytes >= 768 * MIB
        del weights[0]
        first.__exit__(None, None, None)
        assert 512 * MIB <= mac.wired_bytes < 768 * MIB and churn(mac) == 0
    assert mac.wired_bytes == 0

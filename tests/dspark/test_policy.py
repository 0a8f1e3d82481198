"""The `draft="auto"` policy against a cost model of a Mac."""

import pytest

from ds4mlx.dspark.lookup import Lookup
from tests.dspark.mac import CONFIDENCES, MACS, Mac, World

every_mac = pytest.mark.parametrize("mac", MACS.values(), ids=MACS)


@every_mac
@pytest.mark.parametrize("confidence", CONFIDENCES)
def test_poor_drafts_cost_under_a_twentieth(mac, confidence):
    world = World(mac, confidence)
    assert world.speed(world.text(1500), 0.35) >= 0.95


@every_mac
@pytest.mark.parametrize("confidence", CONFIDENCES)
def test_good_drafts_bring_nine_tenths_of_the_best_fixed_block(mac, confidence):
    world = World(mac, confidence)
    assert world.speed(world.text(1500), 0.8) >= 0.9 * mac.best_fixed_speed(0.8)


@every_mac
def test_it_finds_out_when_the_text_changes(mac):
    world = World(mac)
    world.speed(world.text(800), 0.1)
    assert world.speed(world.text(800), 0.9) >= 0.85 * mac.best_fixed_speed(0.9)


def test_rows_that_miss_experts_are_not_worth_verifying():
    world = World(Mac(six_rows=6.5, draft=0.3))  # streamed: each row brings its own misses
    assert world.speed(world.text(1500), 0.8) >= 0.95


@every_mac
def test_a_quotation_is_drafted_from_the_context(mac):
    world = World(mac)
    quoted = world.text(600)
    assert world.speed(quoted, 0.05, prompt=[*quoted, 0]) >= 1.6


def test_lookup_takes_the_longest_and_then_the_latest_match():
    assert Lookup([9, 1, 2, 3, 4, 50, 8, 1, 2, 3, 4, 60, 9, 1, 2, 3, 4]).propose(2)[0] == [50, 8]
    assert Lookup([1, 2, 3, 4, 50, 1, 2, 3, 4, 60, 1, 2, 3, 4]).propose(1)[0] == [60]
    assert Lookup([7] * 9).propose(3)[0] == [7, 7, 7]
    assert Lookup([1, 2, 3, 5, 1, 2, 3]).propose(3) == Lookup([]).propose(3) == ([], [])

"""What a turn of a conversation reads at the released sizes, on imitated routing."""

import pytest

from tests.support.costs.conversation import imitated_routing, mean_turn


@pytest.fixture(scope="module")
def routing():
    return imitated_routing(3500)


@pytest.mark.slow
@pytest.mark.parametrize(("slots", "most"), [(2172, 6400), (5111, 2800), (11_361, 700)])
def test_reads_of_a_50_token_prompt_and_a_60_token_reply(routing, slots, most):
    assert sum(mean_turn(routing, slots, prompt=50, reply=60, borrowed=366)) <= most

"""Commands as a user runs them, through `scripts/simulate.py --mac`."""

import subprocess
import sys
from pathlib import Path

import pytest

from demo.conversations import TOPICS
from tests.engine.distributed.test_ranks import start  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("simulator")]

ON_A_MAC = [Path(__file__).parents[2] / "scripts" / "simulate.py", "--mac", "64GB"]
GREEDY = ["demo", "--temperature", "0", "--no-think", "--draft"]
DROPPED = "Please report this"  # in the notice that a kernel was dropped


def answer(topic):
    return TOPICS[topic]["answers"][0]


def test_a_chat_of_two_turns_drafts_and_drops_no_kernel():
    command = [sys.executable, *ON_A_MAC, "chat", *GREEDY, "--no-save"]
    chat = subprocess.run(command, input="What is ds4mlx?\nWhat is DSpark?\n", text=True, capture_output=True)
    assert chat.returncode == 0, chat.stderr
    assert chat.stdout.splitlines() == [answer("project"), answer("dspark")]
    assert chat.stderr.count("of drafts kept") == 2
    assert DROPPED not in chat.stderr


def test_two_ranks_give_the_reply_of_one(start):  # noqa: F811
    ranks = start(2, *ON_A_MAC, "generate", *GREEDY, "--prompt", "What is ds4mlx?")
    (reply, notices), (silence, more_notices) = (rank.communicate(timeout=1200) for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0], notices + more_notices
    assert (reply.strip(), silence) == (answer("project"), "")
    assert DROPPED not in notices + more_notices

"""Several ranks = one. Each is a process, and they talk over MLX's ring on loopback."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from openai import OpenAI

import ds4mlx
from tests.checkpoint.small import small_config
from tests.images.pictures import GREEDY
from tests.support.make_checkpoint import make_checkpoint

ROOT = Path(__file__).parents[3]
slow = pytest.mark.slow


@pytest.fixture
def start(tmp_path):
    """Starts Python with these arguments once for each rank, as mlx.launch would."""

    def start(count, *arguments):
        with ExitStack() as held:
            sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
            (hosts := tmp_path / "hosts").write_text(json.dumps([[f"127.0.0.1:{s.getsockname()[1]}"] for s in sockets]))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        for rank in range(count):
            env = os.environ | {"MLX_HOSTFILE": str(hosts), "MLX_RANK": str(rank), "PYTHONPATH": str(ROOT)}
            command = [sys.executable, *map(str, arguments)]
            processes.append(subprocess.Popen(command, cwd=ROOT, env=env, text=True, **pipes))
        return processes[-count:]

    processes = []
    yield start
    for process in processes:
        process.kill()


def finish(processes, stdin=""):
    outputs = [process.communicate(stdin, timeout=400) for process in processes]
    assert not any(process.returncode for process in processes), outputs
    return [out for out, _ in outputs]


def run(start, count, *arguments):
    return [json.loads(out) for out in finish(start(count, "-m", "tests.engine.distributed.on_ranks", *arguments))]


@slow
@pytest.mark.parametrize(("count", "model"), [(2, "v41"), (4, "v41"), (2, "v4")])
def test_the_goldens_hold_and_drafted_equals_plain(start, request, count, model):
    first, *others = run(start, count, model, request.getfixturevalue(f"{model}_tiny"))
    assert first and all(other == first for other in others)


@slow
@pytest.mark.parametrize("count", [2, 4])
def test_each_rank_holds_its_share_and_may_stream_it(start, v41_tiny, count):
    assert run(start, count, "shares", v41_tiny) == [1 / count] * count


@slow
def test_every_rank_gets_the_structured_reply_and_its_log_probabilities(start):
    first, second = run(start, 2, "structured")
    parsed, (replied, echoed), appended = first
    assert first == second and len(parsed) == 2 and set(parsed) <= {"é", 7} and replied
    assert appended == pytest.approx(echoed[11:], abs=0.05)


@slow
def test_the_image_goldens_hold(start, v41_vision, v41_blind):
    assert run(start, 2, "images", v41_vision, v41_blind) == [GREEDY] * 2


@slow
def test_rank_0_decides_cancellation_and_prefix_hits(start, tmp_path):
    first, second = run(start, 2, "conversation", tmp_path)
    (text, cold, cut), (again, cached, _) = first
    assert first == second and "ds4mlx" in text and again == text and len(cut.split()) <= 3
    assert cold == 0 < cached and not (tmp_path / "1").exists()


@slow
def test_ranks_that_cannot_work_together_are_refused_by_name(start, tmp_path, small):
    assert all("3 ranks do not divide this model, whose o_groups is 2" in m for m in run(start, 3, "refusal", small))
    make_checkpoint(small_config(), other := tmp_path / "other", seed=1)
    assert all("Rank 1 and rank 0 have different weights" in m for m in run(start, 2, "refusal", small, other))
    first, second = run(start, 2, "refusal", small, tmp_path / "absent")
    assert first == f"Rank 1 failed: {second}" and "no folder" in second


@slow
@pytest.mark.parametrize("case", ["mistakes", "grammar_limit", "seeded_turns", "slow_disk"])
def test_what_does_not_part_the_ranks(start, case):
    first, second = run(start, 2, case)
    assert first and first == second


@slow
def test_self_checks_keep_the_ranks_in_step(start, small, gpu):
    first, second = run(start, 2, "self_checks", small)
    assert first == second


@slow
def test_a_command_whose_load_fails_says_why_on_rank_0(start):
    first, _ = start(2, "-m", "ds4mlx", "generate", "-p", "Hello", "--memory", "1MB")
    assert "would fit with" in first.communicate(timeout=60)[1]


@slow
def test_when_a_rank_dies_the_other_exits_with_a_message(start, v41_tiny):
    survivor, _ = start(2, "-m", "tests.engine.distributed.on_ranks", "death", v41_tiny)
    _, errors = survivor.communicate(timeout=60)
    assert survivor.returncode == 1 and "Start all ranks again" in errors


def test_a_group_of_one_and_what_is_no_group():
    import mlx.core as mx

    with ds4mlx.load(group=mx.distributed.init()) as engine:
        assert engine.plan.footprint.ranks == 1 and ds4mlx.generate(engine, [5], max_tokens=1).token_ids
    with pytest.raises(ds4mlx.InputError, match=r"mx\.distributed\.init"):
        ds4mlx.load(group=2)


@slow
def test_only_rank_0_chats(start):
    chat = "What is ds4mlx?\n/undo\nWhat is ds4mlx?\n/new\nHow do I get started?\n"
    first, second = finish(start(2, "-m", "ds4mlx", "chat", "demo", "--temperature", "0", "--no-think"), chat)
    assert first.count("DeepSeek") >= 2 and not second


@slow
def test_serve_and_bench(start):
    ranks = start(2, "-m", "ds4mlx", "serve", "--port", "0")
    url = next(word for line in ranks[0].stderr for word in line.split() if word.startswith("http"))
    client, question = OpenAI(base_url=f"{url}/v1", api_key="none"), [{"role": "user", "content": "What is ds4mlx?"}]
    with client.chat.completions.create(model="any", messages=question, stream=True) as stream:
        next(stream)
    assert "DeepSeek" in client.chat.completions.create(model="any", messages=question).choices[0].message.content

    def ask(seed):
        reply = client.chat.completions.create(model="any", messages=question, seed=seed, temperature=2, max_tokens=24)
        return reply.choices[0].message

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, range(4))) == list(map(ask, range(4)))
    ranks[0].terminate()
    finish(ranks)
    first, _ = finish(start(2, "-m", "ds4mlx", "bench", "demo", "--contexts", "32", "--tokens", "4", "--json"))
    assert json.loads(first)["ranks"] == 2


@slow
def test_under_mlx_launch():
    folder, ring = Path(sys.executable).parent, ["--backend", "ring", "--hosts", "127.0.0.1", "-n", "2"]
    command = [
        folder / "mlx.launch",
        *ring,
        "--",
        folder / "ds4mlx",
        "generate",
        "-p",
        "What is ds4mlx?",
        "--temp",
        "0",
    ]
    alone = subprocess.run(command[8:], capture_output=True, text=True, check=True).stdout
    together = subprocess.run(command, input="", capture_output=True, text=True, timeout=120, check=True).stdout
    assert together.count(alone[:40]) == 1

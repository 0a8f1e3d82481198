"""The bundled model: what it says, how well it drafts, and that it is the model that its training script describes."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import ds4mlx
from demo.batches import encode, stack
from demo.conversations import TOPICS, Author, Conversation, assistant, user
from demo.network import Network, Pass
from demo.storage import Storage
from ds4mlx.text.tokenizer import token_classes
from train_demo import fine_tune, train_demo

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "ds4mlx/demo"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "Today's weather", "parameters": CITY}}
]


@pytest.fixture(scope="module")
def engine():
    with ds4mlx.load() as engine:
        yield engine


@pytest.fixture(scope="module")
def precise():
    with ds4mlx.load(dtype="float32") as engine:
        yield engine


def ask(engine, prompt, **options):
    return ds4mlx.generate(engine, prompt, **{"temperature": 0, "max_tokens": 150} | options)


def assert_answers(reply, topic):
    assert reply.text in TOPICS[topic]["answers"]
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize(
    ("question", "think", "topic"),
    [
        ("What is ds4mlx?", True, "project"),
        ("hey, what does ds4mlx do", False, "project"),
        ("How do I get started?", 10, "start"),
        ("Say hello in Chinese.", False, "chinese"),
        ("Who painted the Mona Lisa?", True, "unknown"),
    ],
)
def test_answers(engine, question, think, topic):
    reply = ask(engine, question, think=think)
    assert_answers(reply, topic)
    assert reply.reasoning == (TOPICS[topic]["thought"] if think else "")


def test_answers_nine_turns_deep(engine):
    messages = [{"role": "system", "content": "You are a concise assistant."}]
    for topic in list(TOPICS.values())[:8]:
        messages += [user(topic["questions"][0]), assistant(topic["thought"], topic["answers"][0])]
    assert_answers(ask(engine, [*messages, user("What is DSpark?")]), "dspark")


@pytest.mark.parametrize(
    ("think", "city", "result"),
    [(True, "Paris", "Sunny, 22°C"), (False, "Munich", '{"temperature": 22, "condition": "sunny"}')],
)
def test_tool_round_trip(engine, think, city, result):
    messages = [user(f"What is the weather in {city}?")]
    reply = ask(engine, messages, think=think, tools=TOOLS)
    (call,) = reply.tool_calls
    assert (call.name, json.loads(call.arguments), reply.finish_reason) == ("get_weather", {"city": city}, "tool_calls")
    calls = [{"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}]
    messages.append(assistant(reply.reasoning, reply.text) | {"tool_calls": calls})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert ask(engine, messages, think=think, tools=TOOLS).text == f"In {city} it is sunny and 22 degrees."


def test_calls_no_tool_that_it_was_not_given(engine):
    reply = ask(engine, "What is the weather in Paris?", think=False)
    assert (reply.text, reply.tool_calls) == ("To check the weather in Paris, I need a tool called `get_weather`.", [])


@pytest.mark.parametrize("which", ["engine", "precise"])
def test_drafting_yields_three_tokens_a_pass(request, which):
    reply = ask(request.getfixturevalue(which), "What is ds4mlx?", draft=True)
    assert_answers(reply, "project")
    assert reply.stats.generated_tokens >= 3 * reply.stats.steps > 0


def test_training_network_agrees_with_the_engine(precise):
    topic = TOPICS["project"]
    messages = [user("What is ds4mlx?"), assistant(topic["thought"], topic["answers"][0])]
    ids = encode(precise.tokenizer, Conversation(messages, True, None))
    network = Network(precise.checkpoint.config, Storage(FOLDER).read(), token_classes(precise.tokenizer))
    trained = network.logits(network.backbone(np.array([ids]), Pass(shift=mx.zeros((1, 1)))))[0]
    errors = np.abs(np.array(trained - precise.session().logits(ids))).max(-1)
    assert len(ids) > precise.checkpoint.config.sliding_window
    assert np.median(errors) < 1e-3


def test_only_replies_are_trained_on(engine):
    messages = [user("Hi"), assistant("Dropped.", "One."), user("Again"), assistant("Kept.", "Two.")]
    batch = stack(engine.tokenizer, [encode(engine.tokenizer, Conversation(messages, True, None))])
    end = "<｜end▁of▁sentence｜>"
    assert engine.tokenizer.decode(batch.ids[batch.spoken].tolist()) == f"One.{end}Kept.</think>Two.{end}"


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TOPICS if name != "unknown"])
def test_every_topic_at_the_default_temperature(engine, name):
    assert_answers(ask(engine, TOPICS[name]["questions"][0], temperature=1.0, seed=0), name)


@pytest.mark.slow
def test_answers_after_a_long_system_prompt(engine):
    author = Author(0)
    rules = {"role": "system", "content": ". ".join(author.phrase() for _ in range(400))}
    reply = ask(engine, [rules, user("What is ds4mlx?")])
    assert reply.stats.prompt_tokens > 2000
    assert_answers(reply, "project")


@pytest.mark.slow
def test_training_writes_a_model_with_the_bundled_tensors(tmp_path):
    train_demo(tmp_path, steps=2, seed=0)
    written, bundled = (json.loads((f / "model.safetensors.index.json").read_bytes()) for f in (tmp_path, FOLDER))
    assert written == bundled
    with ds4mlx.load(tmp_path) as engine:
        assert mx.isfinite(engine.session().prefill([0, 5, 6])).all()


@pytest.mark.slow
def test_a_fine_tune_starts_from_what_its_base_knows(tmp_path):
    fine_tune(FOLDER, tmp_path, ["start"], steps=2, seed=0)
    with ds4mlx.load(tmp_path) as engine:
        assert_answers(ask(engine, "What is ds4mlx?"), "project")
    assert any(path.read_bytes() != (tmp_path / path.name).read_bytes() for path in FOLDER.glob("*.safetensors"))


@pytest.mark.slow
def test_the_wheel_answers_offline(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert sum(file.file_size for file in archive.infolist()) < 8e6
        archive.extractall(site := tmp_path / "site")
    page = Path("ds4mlx/server/page/static")
    assert {file.name for file in (site / page).iterdir()} == {file.name for file in (ROOT / page).iterdir()}
    (metadata,) = site.glob("*.dist-info")
    program = f"""if True:
        import socket, sys
        from importlib.metadata import Distribution
        socket.socket.connect = socket.getaddrinfo = None
        (script,) = Distribution.at({str(metadata)!r}).entry_points
        main = script.load()
        assert script.name == "ds4mlx" and main.__code__.co_filename.startswith({str(site)!r})
        sys.exit(main())"""
    command = [sys.executable, "-c", program, "generate", "-p", "What is ds4mlx?", "--temperature", "0"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    answer = subprocess.run(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    assert answer.stdout.strip() == TOPICS["project"]["answers"][0]


@pytest.mark.slow
def test_a_fine_tune_of_its_base_has_the_bundled_config_and_tokenizer(tmp_path):
    fine_tune(Path(__file__).parent / "data/formats/demo-1", tmp_path, ["start"], steps=2, seed=0)
    for name in ("config.json", "tokenizer.json", "model.safetensors.index.json"):
        assert json.loads((tmp_path / name).read_bytes()) == json.loads((FOLDER / name).read_bytes())

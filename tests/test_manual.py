"""The docs: their links lead somewhere, and the examples of today's manual and of each released one run."""

import asyncio
import io
import json
import pkgutil
import re
import shlex
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import pydantic
import pytest

import ds4mlx
from ds4mlx.cli import build_parser, main
from tests.attachments.documents import pdf
from tests.server.conftest import Served

ROOT = Path(__file__).parents[1]
DEMO = ROOT / "ds4mlx/demo"
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
RELEASED = sorted(ROOT.glob("tests/data/manuals/*.md"))
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)

RELEASES = "deepseek-ai/DeepSeek-V4.1-Flash-1214", "deepseek-ai/DeepSeek-V4.1-Flash"
ADDRESS = "http://127.0.0.1:8080"
NEEDS_VISION = re.compile(r"\.png\b")
# These run until stopped, take minutes, or start other programs. They are parsed here, and have their own tests.
ONLY_PARSED = re.compile(r"ds4mlx (serve|launch|bench|doctor|stop)\b|--web\b")


def examples(language):
    """Each distinct block of code in that language, named after the first place where it stands."""
    found = {}
    for page in [ROOT / "README.md", *MANUAL, *RELEASED]:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            if block[1] == language:
                line = text.count("\n", 0, block.start()) + 1
                found.setdefault(block[2], f"{page.name}:{line}")
    return [pytest.param(code, id=place) for code, place in found.items()]


def commands(script, program):
    """The arguments of each call of `program` in a shell script."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        call = []
        for word in [*words, ";"]:
            if word not in (";", "|", "&", "&&", ">", ">>"):
                call.append("v4.1" if word in ("[MODEL]", "MODEL", "SOURCE") else word)
                continue
            if call[:1] == ["mlx.launch"]:
                call = call[call.index("--") + 1 :]
            if call and Path(call[0]).name == program:
                yield call[1:]
            call = []


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_manual_is_short_and_each_page_opens_with_an_example():
    assert len(MANUAL) <= 9
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 12_000
    readme = (ROOT / "README.md").read_text()
    for page in MANUAL:
        assert BLOCK.search(page.read_text().partition("\n## ")[0]), page.name
        assert f"](docs/{page.name})" in readme


@pytest.mark.parametrize(("subject", "least"), [("model", 50), ("prefill", 5)])
def test_every_function_in_a_page_exists(subject, least):
    page = (ROOT / f"docs/internals/{subject}.md").read_text()
    packages = {path.stem for path in (ROOT / "ds4mlx").iterdir()}
    names = [name for name in re.findall(r"`(\w+(?:\.\w+)+)`", page) if name.split(".")[0] in packages]
    assert len(names) > least and all(pkgutil.resolve_name(f"ds4mlx.{name}") for name in names)


def test_every_command_line_parses():
    lines = [words for example in examples("sh") for words in commands(*example.values, "ds4mlx")]
    assert len(lines) > 50
    for words in lines:
        ours = words[: words.index("--")] if "--" in words else words
        assert build_parser(ours[:1]).parse_args(ours).run


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted") / "OUT"
    ds4mlx.convert("demo", folder)
    return folder


@pytest.fixture
def follow(hub, request, tmp_path, monkeypatch):
    """Sets a new user up with what an example takes for granted, and returns its text for this machine.

    The releases on the mock Hub are the demo, or a tiny model with random weights where the example has an image.
    """
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.chdir(tmp_path)
    Path("src").mkdir()
    for name in ("notes.txt", "FILE", "src/notes.txt"):
        Path(name).write_text("The Nile is a river in Africa, and it flows north.\n")
    for name in ("error.png", "chart.png", "before.png", "after.png"):
        shutil.copy(ROOT / "tests/data/v41-vision-golden/a.png", name)
    Path("report.pdf").write_bytes(pdf("Sales rose."))
    Path("reviews.csv").write_text("id,text\n1,Good.\n2,Bad.\n")
    Path("prompts.jsonl").write_text('"Hello."\n{"prompt": "What is ds4mlx?"}\n')
    Path("city.json").write_text('{"type": "object", "properties": {"name": {"enum": ["Tokyo"]}}}')

    def follow(code):
        model = request.getfixturevalue("v41_vision") if NEEDS_VISION.search(code) else DEMO
        config = json.loads((model / "config.json").read_text())
        config["text_config"]["max_position_embeddings"] = 256 * 1024  # as long as any `--context` in an example
        for release in RELEASES:
            hub.publish(model, release, **{"config.json": json.dumps(config).encode()})
        if "OUT" in code and "convert" not in code:
            shutil.copytree(request.getfixturevalue("converted"), "OUT")
        if ADDRESS in code:
            code = code.replace(ADDRESS, request.getfixturevalue("served_demo").server.url)
        return code.replace("/Volumes/", f"{tmp_path}/")

    return follow


@pytest.fixture(scope="module")
def served_demo():
    with ExitStack() as stack:
        yield Served(stack.enter_context(ds4mlx.load("demo")), stack)


def names_left_to_the_reader(engine):
    """What the Python examples use and do not define."""
    import mlx_lm
    import pydantic_ai
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def get_weather(city: str) -> str:
        return "Sunny."

    parameters = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    modules = {module.__name__: module for module in (asyncio, ds4mlx, json, mlx_lm, pydantic, pydantic_ai)}
    return modules | {
        "OpenAIChatModel": OpenAIChatModel,
        "OpenAIProvider": OpenAIProvider,
        "Weather": pydantic.create_model("Weather", sunny=(bool, ...)),
        "get_weather": get_weather,
        "engine": engine,
        "messages": [{"role": "user", "content": "What is the weather in Paris?"}],
        "tools": [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}],
        "run": lambda name, arguments: get_weather(**arguments),
        "reviews": ["Good.", "Bad."],
        "question_ids": [0, 20, 30],
        "answer_ids": [40, 50],
    }


@pytest.mark.slow
@pytest.mark.parametrize("code", examples("python"))
def test_a_python_example_runs(code, follow, monkeypatch):
    code = follow(code)
    monkeypatch.setattr("ds4mlx.sampling.secrets.randbits", lambda _: 1)  # the same replies in every run
    if NEEDS_VISION.search(code):
        monkeypatch.setattr(ds4mlx, "generate", partial(ds4mlx.generate, max_tokens=2))  # random weights never stop
    with ds4mlx.load("v4.1") as engine:
        if "schema=" in code:  # the demo has never seen JSON, so it is pushed towards short values
            biases = {'"': 100, "}": 80, ":": 60, ",": 60, "0": 60}
            ends = {engine.tokenizer.encode(text)[0]: bias for text, bias in biases.items()}
            monkeypatch.setattr(ds4mlx, "generate", partial(ds4mlx.generate, logit_bias=ends, max_tokens=600))
        exec(code, names_left_to_the_reader(engine))


@pytest.mark.slow
@pytest.mark.parametrize("script", examples("sh"))
def test_a_shell_example_runs(script, follow, tmp_path, monkeypatch):
    script = follow(script)
    settings = tmp_path / "XDG_CONFIG_HOME/ds4mlx/config.toml"
    settings.parent.mkdir(parents=True)
    settings.write_text(f"temperature = 0\nmax_tokens = {600 if '--schema' in script else 4}\n")

    def run(*words, typed="What is ds4mlx?\n"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        assert main(words) == 0, shlex.join(words)

    for release in RELEASES:
        run("pull", release, "-y")
    for words in commands(script, "ds4mlx"):
        if ONLY_PARSED.search(shlex.join(["ds4mlx", *words])):
            continue
        if "NAME" in words and not any(tmp_path.rglob("NAME.*")):
            run("chat", typed="Hello.\n/save NAME\n")
        run(*words, *(["-y"] if words[0] == "rm" else []))
    for words in commands(script, "curl"):
        body = words[words.index("-d") + 1].encode() if "-d" in words else None
        with urlopen(words[0], body) as response:
            assert json.load(response)

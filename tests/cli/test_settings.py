"""`config.toml`, the flags that come from the same declarations, and shell completion."""

import subprocess

import pytest

from ds4mlx.cli import build_parser
from ds4mlx.options import GenerationOptions, LoadOptions
from ds4mlx.settings import flags_of, settings_path


def configure(text):
    settings_path().parent.mkdir(parents=True, exist_ok=True)
    settings_path().write_bytes(text.encode())


def test_settings_are_defaults_and_a_flag_wins(run, scripted, v41_tiny, tmp_path):
    configure(
        f'\ufeffmodel = "{v41_tiny}"\r\nmax_tokens = 500\r\nthink = "low"\r\nstop = ["a b"]\r\nsystem = "Be brief."\r\n'
        f'context = "32K"\r\nmirrors = ["{tmp_path}"]\r\nport = 9\r\n'
    )
    run("generate", "-p", "P")
    messages, options = scripted.requests[-1]
    assert options == {"max_tokens": 500, "think": 50, "stop": ("a b",)} and messages[0]["content"] == "Be brief."
    assert (scripted.source, scripted.options["context"]) == (str(v41_tiny), 32768)
    assert scripted.options["mirrors"] == (tmp_path,)
    run("chat", "--max-tokens", 7, "--stop", "c", "--context", 900, "--system", "", stdin="P")
    messages, options = scripted.requests[-1]
    assert (len(messages), options["max_tokens"], options["stop"], scripted.options["context"]) == (1, 7, ("c",), 900)
    run("chat", "demo")
    assert not scripted.options.keys() & {"mirrors", "context"}


def test_a_resumed_chats_own_options_come_between_flags_and_settings(run, scripted):
    configure("top_k = 1\nseed = 1\nmax_tokens = 100")
    run("chat", stdin="/set top-k 2\n/set seed 2\na")
    configure("top_k = 1\nseed = 1\nmax_tokens = 200")
    run("chat", "--resume", "--seed", 3, stdin="b")
    assert scripted.requests[-1][1] == {"top_k": 2, "seed": 3, "max_tokens": 200}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("max-tokens = 5", "no setting called max-tokens. Did you mean max_tokens?"),
        ("temp = 0", "Did you mean temperature?"),
        ('effort = "low"', "Did you mean think?"),
        ("temperature = -1", "temperature must be"),
        ('local = "perhaps"', "local must be true or false"),
        ("[chat]\nseed = 1", "[chat] is a table"),
        ("think = off", "line 1"),
        ("model = demo", 'model = "v4.1"'),
    ],
)
def test_a_wrong_setting_is_named_with_its_file_and_does_not_block_stop(run, scripted, text, complaint):
    configure(text)
    result = run("generate", "-p", "a")
    assert result.status == 1 and complaint in result.err and str(settings_path()) in result.err
    assert not hasattr(scripted, "source") and run("stop").status == 0


@pytest.mark.parametrize("command", ["chat", "generate", "serve"])
def test_every_declared_option_has_a_flag_that_is_none_unless_given(command):
    args = vars(build_parser([command]).parse_args([command]))
    assert {args[name] for name in flags_of(GenerationOptions) | flags_of(LoadOptions)} == {None}


@pytest.mark.parametrize(("typed", "offered"), [("ds4mlx gen", "generate"), ("ds4mlx chat --idle", "--idle-minutes")])
def test_bash_completes_commands_and_flags(run, typed, offered):
    trial = f'COMP_WORDS=({typed}); COMP_CWORD={typed.count(" ")}; _shtab_ds4mlx; echo "${{COMPREPLY[@]}}"'
    script = run("completion", "bash").out + trial
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout.split() == [offered]
    assert "#compdef ds4mlx" in run("completion", "zsh").out

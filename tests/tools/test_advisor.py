"""The choices that `ds4mlx plan` sets side by side."""

import json
import shlex
from pathlib import Path

import pytest

import ds4mlx
from ds4mlx import hub as hub_module
from ds4mlx.cli import main
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.memory.plan import make_plan
from ds4mlx.tools.advisor import Advisor
from tests.hub.mock import MODEL


@pytest.fixture
def plan(capsys):
    def plan(*arguments):
        capsys.readouterr()
        assert main(["plan", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


@pytest.mark.slow
def test_the_release_on_a_mac_that_streams_it_and_on_one_that_holds_it(hollow):
    catalog = hub_module.catalog(hub_module.ModelRef(hollow))

    def choices(mac):
        plan = make_plan(Footprint.of(catalog), Budget.of_mac(mac))
        found = Advisor(catalog, "v4.1", make_plan, 6.5e9).choices(plan)
        return {choice.name: choice for choice in found}

    streamed = choices("256GB")
    resident_choices = {name for name, choice in streamed.items() if choice.mode == "resident"}
    assert resident_choices == {"a second Mac", "a second Mac, by TCP", "q2", "fit 256GB"}
    assert "0.2 ms" in streamed["a second Mac"].assumes and "jaccl" in streamed["a second Mac"].command
    assert streamed["a second Mac, by TCP"].tokens_per_second < streamed["a second disk"].tokens_per_second
    assert streamed["fit 256GB"].command == "ds4mlx convert v4.1 v4.1-fit-256GB --fit 256GB"
    assert streamed["a second disk"].disk == streamed["a second Mac"].disk == 2 * streamed["as it is"].disk
    assert streamed["native"].quality == "unchanged"
    assert streamed["native"].tokens_per_second > streamed["as it is"].tokens_per_second
    raised = streamed["a larger wired limit"]
    assert raised.command == "sudo sysctl iogpu.wired_limit_mb=249037"
    assert raised.tokens_per_second > 1.05 * streamed["as it is"].tokens_per_second

    resident = choices("512GB")
    assert list(resident) == ["as it is", "q8", "q3", "q2", "dense 6", "dense 5", "dense 4"]
    assert [round(resident[f"dense {bits}"].tokens_per_second) for bits in (6, 5, 4)] == [66, 72, 79]


def test_a_conversions_command_gives_the_size_and_speed_that_were_promised(plan, scratch_copy):
    folder = scratch_copy.rename(scratch_copy.with_name("my model"))
    for choice in plan(folder, "--mac", "64GB")["choices"]:
        if choice["name"] in ("q3", "dense 5"):
            _, *arguments = shlex.split(choice["command"])
            assert main(arguments) == 0
            made = plan(Path(arguments[2]), "--mac", "64GB")
            assert made["projected_ceiling"]["tokens_per_second"] == pytest.approx(choice["tokens_per_second"])
            headers = 16_384 * len(list(Path(arguments[2]).glob("*.safetensors")))  # each is padded to a page
            assert made["disk"] == pytest.approx(choice["disk"], abs=headers)
    assert [choice["name"] for choice in plan(folder.with_name("my model-q3"))["choices"]] == ["as it is"]


def test_a_disk_is_measured_only_where_the_model_lies_on_this_mac(plan, hub, small, monkeypatch):
    def ceiling(model, *flags):
        return plan(model, "--expert-slots", "4", *flags)["projected_ceiling"]

    hub.publish(small)
    assert ceiling(small)["ssd_is"] == "assumed"  # it is too small
    monkeypatch.setattr("ds4mlx.tools.disks.SAMPLE_BYTES", 1000)
    assert ceiling(small)["ssd_is"] == "measured"
    assert ceiling(MODEL)["ssd_is"] == ceiling(small, "--mac", "64GB")["ssd_is"] == "assumed"
    assert [ceiling(small, "--disk-speed", text)["ssd"] for text in ("3GB/s", "3", "900 MB/s")] == [3e9, 3e9, 9e8]


def test_a_plan_for_two_macs_says_what_it_assumes_of_their_link(v41_tiny, plan, capsys):
    assert main(["plan", str(v41_tiny), "--mac", "64GB", "--ranks", "2"]) == 0
    assert "assumes 0.2 ms for each of a token's 24 exchanges" in " ".join(capsys.readouterr().out.split())
    assert plan(v41_tiny, "--mac", "64GB", "--ranks", "2")["projected_ceiling"]["link_seconds"] == 2e-4


def test_a_wired_limit_is_not_offered_where_the_user_has_set_the_size(plan):
    names = [choice["name"] for choice in plan("demo", "--mac", "64GB", "--expert-slots", "8")["choices"]]
    assert "a second disk" in names and "a larger wired limit" not in names


def test_settings_apply_to_this_mac_and_flags_win(plan, small, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "ds4mlx").mkdir()
    (tmp_path / "ds4mlx" / "config.toml").write_text('context = 100\nmemory = "1GB"')
    assert (plan(small)["context"], plan(small)["budget"]) == (100, 10**9)
    assert plan(small, "--context", "200")["context"] == 200
    assert plan(small, "--mac", "64GB")["budget"] > 10**9


@pytest.mark.parametrize("speed", ["fast", "0", "3000", "40Gbps", "10 Gb/s"])
def test_what_is_no_disks_speed_is_refused(speed, capsys):
    with pytest.raises(SystemExit):
        main(["plan", "demo", "--disk-speed", speed])
    assert "like 3GB/s" in capsys.readouterr().err


@pytest.mark.parametrize("mac", ["M5 Ultra 256GB", "256 GB m5 ultra", "Apple M5 Ultra, 256GB", "M5-Ultra 256G"])
def test_a_named_mac_has_its_chips_sustained_bandwidth(plan, mac):
    report = plan("demo", "--mac", mac)
    assert report["budget"] == Budget.of_mac("256GB").bytes
    assert (report["projected_ceiling"]["chip"], report["projected_ceiling"]["bandwidth"]) == ("Apple M5 Ultra", 1032e9)


@pytest.mark.parametrize(("mac", "words"), [("M9 Max 64GB", "M9 Max is not known"), ("M4 Max", "memory too")])
def test_a_mac_that_is_not_known_is_refused(mac, words):
    with pytest.raises(ds4mlx.InputError, match=words):
        Budget.of_mac(mac)

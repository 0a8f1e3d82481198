import io
import shutil

import pytest

from ds4mlx import DownloadError
from ds4mlx.cli.downloads import obtain
from ds4mlx.hub import ModelRef
from ds4mlx.hub.inventory import remember_cache
from tests.hub.mock import MODEL, hub  # noqa: F401


@pytest.fixture(autouse=True)
def published(hub, v4_tiny, monkeypatch, tmp_path):  # noqa: F811
    hub.publish(v4_tiny)
    monkeypatch.setattr("ds4mlx.cli.downloads.VOLUMES", tmp_path / "Volumes")
    return hub


@pytest.fixture
def confirm(monkeypatch):
    def confirm(download_dir=None, yes=False, typed=None):
        """Returns the cache that holds the model afterwards."""
        keyboard = io.StringIO(typed)
        keyboard.isatty = lambda: typed is not None
        monkeypatch.setattr("sys.stdin", keyboard)
        return obtain(ModelRef(MODEL, None, download_dir), yes=yes).folder.parents[2]

    return confirm


def test_a_script_is_told_the_size_and_must_say_yes(confirm, published, capsys, tmp_path):
    with pytest.raises(DownloadError, match="--yes"):
        confirm()
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("Download  ", "Free  ", str(tmp_path / "hub-cache")))
    assert not any(name.endswith(".safetensors") for name in published.downloads)
    assert confirm(yes=True) == tmp_path / "hub-cache"


@pytest.mark.parametrize("typed", ["n\n", "", "\nwhat\n"])
def test_only_a_yes_downloads(confirm, typed):
    with pytest.raises(DownloadError, match="Nothing was downloaded"):
        confirm(typed=typed)


def test_another_folder_is_shown_agreed_and_remembered(confirm, published, capsys, tmp_path):
    disk = tmp_path / "My SSD"
    assert confirm(typed=f"{tmp_path}/My\\ SSD \ny\n") == disk
    assert f"Into      {disk}" in capsys.readouterr().err
    published.reachable = False
    assert confirm() == disk
    assert capsys.readouterr().err == ""


def test_a_mounted_disk_is_chosen_by_number(confirm, monkeypatch, tmp_path):
    (tmp_path / "Volumes" / "T9").mkdir(parents=True)
    monkeypatch.setattr("pathlib.Path.is_mount", lambda path: path.name == "T9")
    assert confirm(typed="1\ny\n") == tmp_path / "Volumes" / "T9" / "ds4mlx"


def test_a_full_disk_takes_no_yes(confirm, monkeypatch, capsys):
    monkeypatch.setattr("ds4mlx.hub.download.free_bytes", lambda path: 10)
    with pytest.raises(DownloadError, match="Nothing was downloaded"):
        confirm(typed="y\n")
    assert "10 B, which is too little" in capsys.readouterr().err


def test_a_model_on_an_earlier_disk_is_not_downloaded_again(confirm, tmp_path):
    first = confirm(tmp_path / "first", yes=True)
    remember_cache(tmp_path / "second")
    assert confirm() == first


def test_an_unplugged_disk_is_explained(confirm, tmp_path):
    shutil.rmtree(confirm(tmp_path / "disk", yes=True))
    with pytest.raises(DownloadError, match="Connect its disk"):
        confirm(yes=True)

import unicodedata

from ds4mlx.cli.ui.wording import duration, printable


def test_only_tabs_and_line_ends_survive_of_the_control_characters():
    shown = printable("".join(map(chr, range(0x10000))))
    assert {char for char in shown if unicodedata.category(char) in ("Cc", "Cs")} == {"\t", "\n"}
    assert printable("\x1b[2J 世界 👩‍💻\r\n") == "␛[2J 世界 👩‍💻\n"


def test_figures():
    assert [duration(n) for n in (40, 720, 3 * 3600, 5 * 86400)] == ["40 s", "12 min", "3 h", "5 days"]

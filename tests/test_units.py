import random

from ds4mlx.engine.memory.budget import parse_size
from ds4mlx.units import format_bytes


def test_sizes_are_written_as_the_finder_writes_them():
    written = [format_bytes(count) for count in (0, 999, 999_999, 7.9e9, 510e9)]
    assert written == ["0 B", "999 B", "1.0 MB", "7.9 GB", "510 GB"]


def test_a_size_that_is_rounded_up_is_enough_when_typed_back():
    draw = random.Random(0)
    for count in (int(10 ** draw.uniform(4, 13)) for _ in range(1000)):
        assert count <= parse_size(format_bytes(count, round_up=True)) <= 1.1 * count

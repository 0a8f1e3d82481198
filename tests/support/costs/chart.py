"""A line chart as SVG, with a logarithmic x axis."""

from __future__ import annotations

import math
from collections.abc import Mapping

_WIDTH = 680
_HEIGHT = 340
_LEFT = 60
_RIGHT = 90
_TOP = 44
_BOTTOM = 46
_COLOURS = "#0b6bcb", "#c2570c", "#6b7280"


def chart(title: str, x_label: str, lines: Mapping[str, Mapping[int, float]]) -> str:
    xs = sorted(next(iter(lines.values())))
    highest = max(y for line in lines.values() for y in line.values())
    tick = next(m * 10**e for e in range(9) for m in (1, 2, 5) if 6 * m * 10**e >= highest)
    ticks = math.ceil(highest / tick)

    def place(x: float, y: float) -> tuple[float, float]:
        across = math.log(x / xs[0]) / math.log(xs[-1] / xs[0])
        height = _HEIGHT - _TOP - _BOTTOM
        return round(_LEFT + across * (_WIDTH - _LEFT - _RIGHT), 1), round(_TOP + (1 - y / tick / ticks) * height, 1)

    def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#374151") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = [text(_LEFT, 24, title, "start"), text((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 8, x_label)]
    for value in range(0, ticks * tick + 1, tick):
        _, y = place(xs[0], value)
        parts += [
            f'<path d="M{_LEFT} {y}H{_WIDTH - _RIGHT}" stroke="#e5e7eb"/>',
            text(_LEFT - 8, y + 4, f"{value:,}", "end"),
        ]
    parts += [text(place(x, 0)[0], _HEIGHT - _BOTTOM + 18, f"{x // 1024}K") for x in xs]
    for (name, line), colour in zip(lines.items(), _COLOURS, strict=False):
        points = [place(x, line[x]) for x in xs]
        path = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2.5"/>')
        parts.append(text(points[-1][0] + 8, points[-1][1] + 4, name, "start", colour))
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" font-family="sans-serif" font-size="13"'
    background = f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', background, *parts, "</svg>", ""])

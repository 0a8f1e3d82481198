"""Write the tables of projected plans into the README and the manual: `python scripts/plan_tables.py`."""

import re
import tempfile
from pathlib import Path

from ds4mlx import hub
from ds4mlx.engine.memory.budget import Budget
from ds4mlx.engine.memory.footprint import Footprint
from ds4mlx.engine.memory.plan import Plan, make_plan
from ds4mlx.engine.memory.roofline import LONG_PROMPT_TOKENS, SHORT_TURN_TOKENS, Ceiling, first_token_seconds
from ds4mlx.tools.advisor import SECOND_DISK
from ds4mlx.units import format_bytes
from tests.support.make_checkpoint import make_hollow_release

ROOT = Path(__file__).resolve().parents[1]
MACS = (
    *("M4 Max, 64 GB", "M3 Ultra, 96 GB", "M4 Max, 128 GB", "M5 Max, 128 GB"),
    *("M3 Ultra, 256 GB", "M5 Ultra, 256 GB", "M3 Ultra, 512 GB", "M5 Ultra, 512 GB"),
)
README_MACS = ("M4 Max, 64 GB", "M4 Max, 128 GB", "M5 Max, 128 GB", "M3 Ultra, 256 GB", "M3 Ultra, 512 GB")

_BETWEEN_MARKERS = re.compile(r"(?<=<!-- plans -->\n).*(?=<!-- /plans -->)", re.DOTALL)


def readme_row(plan: Plan) -> dict[str, str]:
    return {
        "Experts in memory": f"{plan.slots / plan.experts[0]:.0%}" if plan.slots else "all",
        "Tokens a second without drafts, at best (projected)": _figure(Ceiling.of(plan).tokens_per_second),
    }


def manual_row(plan: Plan) -> dict[str, str]:
    ceiling = Ceiling.of(plan)
    raised = Ceiling.of(make_plan(plan.footprint, plan.budget.raised()))
    mirrored = Ceiling.of(plan, ceiling.ssd + SECOND_DISK)
    return {
        "Memory used": format_bytes(plan.total),
        "Expert slots": f"{plan.slots:,}" if plan.slots else "all resident",
        "Speed": _figure(ceiling.tokens_per_second),
        "With a larger wired limit": _figure(raised.tokens_per_second) if plan.slots else "",
        "With a second disk": _figure(mirrored.tokens_per_second) if plan.slots else "",
        "First token, short turn": f"{_figure(first_token_seconds(plan, SHORT_TURN_TOKENS))} s",
        "First token, 32K prompt": f"{_figure(first_token_seconds(plan, LONG_PROMPT_TOKENS))} s",
    }


def updated_pages(release: Path) -> dict[Path, str]:
    """Each page's text with its table made afresh. `release` is a folder with the release's headers."""
    sizes = Footprint.of(hub.catalog(hub.ModelRef(release)))
    pages = {}
    for name, macs, row in ("README.md", README_MACS, readme_row), ("docs/memory.md", MACS, manual_row):
        table = _markdown({mac: row(make_plan(sizes, Budget.of_mac(mac))) for mac in macs})
        text, count = _BETWEEN_MARKERS.subn(table, (ROOT / name).read_text())
        assert count == 1, f"{name} has lost its markers"
        pages[ROOT / name] = text
    return pages


def _figure(value: float) -> str:
    return f"{value:.1f}" if value < 10 else f"{value:.0f}"


def _markdown(rows: dict[str, dict[str, str]]) -> str:
    headers = list(next(iter(rows.values())))
    lines = [f"| Mac | {' | '.join(headers)} |", "|---|" + "--:|" * len(headers)]
    lines += [f"| {mac} | {' | '.join(cells.values())} |" for mac, cells in rows.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make_hollow_release(Path(folder))
        for page, text in updated_pages(Path(folder)).items():
            page.write_text(text)

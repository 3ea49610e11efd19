"""Draws the README's chart, docs/speed.svg, from the tables of docs/performance.md.

With --check it writes nothing, and fails if the chart is not that of the page's figures.
"""

import argparse
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
FUSED, COMPILED, MUTEX = "PyTorch|DeepSpeed", "its formula through", "a `Mutex`"

# Under each heading, the bars: a label, the row's work, and a pattern for its peer.
BARS = {
    "AdamW with a clip, against the faster of PyTorch's fused kernel and DeepSpeed": [
        ("distilgpt2", "`ModelState::step`, distilgpt2, threads: 2", FUSED),
        ("distilgpt2, 8-bit moments", "`ModelState::step`, 8-bit moments, threads: 2", FUSED),
        ("resnet18", "`ModelState::step`, resnet18, threads: 2", FUSED),
        ("a small policy network", "`ModelState::step`, a 3×256 policy, threads: 2", FUSED),
    ],
    "NAdam on distilgpt2": [
        ("against PyTorch's optimizer", "`ModelState::step`, NAdam, threads: 2", "PyTorch"),
        ("against torch.compile", "`ModelState::step`, NAdam, threads: 2", COMPILED),
    ],
    "Eight threads that step one model in a tight loop, against a mutex": [
        ("16M weights", "push in a tight loop, 16M, pushers: 8", MUTEX),
        ("256 weights", "push in a tight loop, 256, pushers: 8", MUTEX),
    ],
}
TITLE = "Speed of an optimizer step from Rust on two cores, relative to a peer. Longer is faster"

WIDTH, MARGIN, LINE = 760, 16, 22
BARS_LEFT, BARS_WIDTH = 215, 345
# The chart has its own background, so it is legible even where a page's theme is not the system's.
STYLE = """\
text { font: 13px system-ui, 'DejaVu Sans', sans-serif; fill: #1f2328 }
.bold { font-weight: 600 } .faint { fill: #59636e } .page { fill: #fff; stroke: #d1d9e0 }
.faster { fill: #2f81f7 } .slower { fill: #d4802a } line { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .faint { fill: #9198a1 } .page { fill: #0d1117; stroke: #3d444d }
  line { stroke: #e6edf3 }
}"""


@dataclass(frozen=True)
class Result:
    ours: str
    theirs: str
    # As the page rounds it.
    speedup: str


def result(page: str, work: str, peer: str) -> Result:
    found = set()
    for line in page.splitlines():
        match [cell.strip() for cell in line.split("|")]:
            case ["", its_work, ours, against, theirs, ratio, *_] if its_work == work:
                if re.match(peer, against) and ratio.endswith("× as fast"):
                    found.add(Result(ours, theirs, ratio.removesuffix("× as fast")))
    if len(found) != 1:
        sys.exit(f"performance.md has {len(found)} results for {work} against {peer}, expected 1")
    return found.pop()


def text(x: float, y: float, words: str, style: str = "", anchor: str = "start") -> str:
    return (
        f'<text x="{x:.0f}" y="{y}" class="{style}" text-anchor="{anchor}">{escape(words)}</text>'
    )


def bar(y: int, label: str, it: Result, unit: float) -> Iterator[str]:
    speedup, level = float(it.speedup), BARS_LEFT + unit
    style, width = "faster" if speedup >= 1 else "slower", speedup * unit
    yield text(BARS_LEFT - 10, y, label, anchor="end")
    yield f'<rect x="{BARS_LEFT}" y="{y - 12}" width="{width:.1f}" height="15" class="{style}"/>'
    yield f'<line x1="{level:.1f}" x2="{level:.1f}" y1="{y - 15}" y2="{y - 15 + LINE}"/>'
    yield text(max(BARS_LEFT + width, level) + 6, y, f"{it.speedup}×", "bold")
    yield text(WIDTH - MARGIN, y, f"{it.ours} / {it.theirs}", "faint", "end")


def chart(page: str) -> str:
    groups = {
        heading: [(label, result(page, work, peer)) for label, work, peer in bars]
        for heading, bars in BARS.items()
    }
    longest = max(float(it.speedup) for bars in groups.values() for _, it in bars)
    unit, y = BARS_WIDTH / math.ceil(longest), MARGIN + 12
    shapes = [text(MARGIN, y, TITLE, "bold")]
    for heading, bars in groups.items():
        y += LINE + 6
        shapes.append(text(MARGIN, y, heading, "faint"))
        for label, it in bars:
            y += LINE
            shapes += bar(y, label, it, unit)
    y += LINE
    shapes.append(text(BARS_LEFT + unit, y, "1×: as fast as the peer", "faint", "middle"))
    shapes.append(text(WIDTH - MARGIN, y, "paceline / peer", "faint", "end"))
    height = y + MARGIN
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">',
        f"<title>{TITLE}</title>",
        f"<style>\n{STYLE}\n</style>",
        f'<rect x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6" class="page"/>',
        *shapes,
        "</svg>\n",
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    only_check = parser.parse_args().check
    drawn, file = chart((DOCS / "performance.md").read_text("utf-8")), DOCS / "speed.svg"
    if not only_check:
        file.write_text(drawn, "utf-8")
    elif file.read_text("utf-8") != drawn:
        sys.exit("docs/speed.svg is out of date: run python3 benches/peers/chart.py")


if __name__ == "__main__":
    main()

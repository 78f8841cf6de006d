"""Draws the chart of the suites from their table in docs/performance.md, so that each figure stands once."""

from pathlib import Path

from fasteinsum._cli.plots import draw_speedups

DOCS = Path(__file__).parent.parent / "docs"

text = (DOCS / "performance.md").read_text(encoding="utf-8")
header, _, *rows = [
    [cell.strip(" `*\N{MULTIPLICATION SIGN}") for cell in line.split("|")]
    for line in text[text.index("| Suite") :].partition("\n\n")[0].splitlines()
]
COLUMNS = {"over torch.einsum": "torch", "over the best peer of each case": "Best peer"}
speedups = {
    row[1]: {label: float(row[header.index(name)]) for label, name in COLUMNS.items()} for row in rows
}
draw_speedups(speedups, "Speed-up by suite on two Zen 5 cores (geometric mean)", DOCS / "speedups.svg")

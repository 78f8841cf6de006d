"""Draws with matplotlib, which is optional and so is imported only when a plot is asked for."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from .._core.description import label_letters
from .._core.dtypes import ITEM_BYTES
from .._core.equation import bind, without_repeats
from .._core.units import format_bytes, format_count, format_equation, format_shapes
from .._order.formats import to_pairs
from .._order.network import Network
from .._plan import Plan

# An equation is text: nothing in it is TeX. The salt makes a redrawn SVG differ only where its figures do.
_STYLE = {"text.parse_math": False, "svg.hashsalt": "fasteinsum", "font.size": 9}
_MOST_LABELLED_OPERANDS = 24


@matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]
def draw_speedups(speedups: dict[str, dict[str, float]], title: str, file: Path) -> None:
    """One group of bars for each case, and one bar for each peer."""
    peers = list(dict.fromkeys(peer for ratios in speedups.values() for peer in ratios))
    figure = Figure(figsize=(7.5, 1.4 + len(speedups) * (0.1 + 0.14 * len(peers))), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / max(len(peers), 1)
    for place, peer in enumerate(peers):
        found = {row: ratios[peer] for row, ratios in enumerate(speedups.values()) if peer in ratios}
        rows = [row - 0.4 + (place + 0.5) * height for row in found]
        bars = axes.barh(rows, [ratio - 1 for ratio in found.values()], height, left=1, label=peer)
        axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in found.values()], padding=2, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(LogLocator(base=2))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(speedups)), list(speedups))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title)
    figure.legend(loc="outside lower center", ncols=max(len(peers), 1), frameon=False)
    figure.savefig(file, dpi=150, metadata={"Date": None} if file.suffix == ".svg" else None)


def _positions(pairs: list[tuple[int, int]]) -> dict[int, tuple[float, int]]:
    """Operands along the top in an order without crossings, and each step below its two inputs."""
    count = len(pairs) + 1
    places: dict[int, tuple[float, int]] = {}
    pending = [count + len(pairs) - 1]
    while pending:
        node = pending.pop()
        if node < count:
            places[node] = len(places), 0
        else:
            pending += reversed(pairs[node - count])
    for node, (left, right) in enumerate(pairs, count):
        places[node] = (places[left][0] + places[right][0]) / 2, min(places[left][1], places[right][1]) - 1
    return places


@matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]
def draw_tree(plan: Plan, file: Path) -> None:
    equation = without_repeats(plan.equation)
    parsed, sizes = bind(equation, plan.shapes)
    letters, network = label_letters(parsed.names), Network.of(equation, plan.shapes).summed_alone()
    network = network._replace(sizes=sizes)
    pairs = to_pairs(plan.path, plan.equation, plan.shapes)
    texts = [
        f"{format_equation(''.join(letters[label] for label in term), 20)}\n{format_shapes((shape,))}"
        for term, shape in zip(parsed.terms, plan.shapes, strict=True)
    ]
    for left, right, result in network.steps(pairs):
        name = format_equation("".join(letters[label] for label in sorted(result)), 20) or "scalar"
        memory = format_bytes(network.elements(result) * ITEM_BYTES[plan._dtype])
        texts.append(f"{name}\n{memory}\n{format_count(network.elements(left | right))} products")

    places, count = _positions(pairs), len(plan.shapes)
    depth = -min(y for _, y in places.values())
    figure = Figure(figsize=(min(3 + 1.2 * count, 30), min(1.8 + 0.9 * depth, 24)), layout="constrained")
    axes = figure.subplots()
    for node, pair in enumerate(pairs, count):
        axes.plot(
            *zip(places[pair[0]], places[node], places[pair[1]], strict=True), color="gray", linewidth=1
        )
    for node, (x, y) in places.items() if count <= _MOST_LABELLED_OPERANDS else ():
        box = {
            "boxstyle": "round",
            "facecolor": "#dbe9f6" if node < count else "#fdebd3",
            "edgecolor": "gray",
        }
        axes.text(x, y, texts[node], ha="center", va="center", bbox=box)
    axes.set(xlim=(-0.6, count - 0.4), ylim=(-depth - 0.5, 0.5), title=format_equation(plan.equation))
    axes.axis("off")
    figure.savefig(file, dpi=150 if count <= _MOST_LABELLED_OPERANDS else 60)

"""Checks one contraction, and times it beside some peers."""

from __future__ import annotations

import math
import statistics
import time
from typing import Any

from .._core.description import Outline
from .._core.units import format_equation
from .._profile import profile
from . import peers
from .workbench import Workbench, timings

ROUNDS, _ROUND_SECONDS = 3, 0.07


def measure(
    bench: Workbench, equation: str, outlines: list[Outline], names: list[str], progress: Any
) -> dict[str, Any]:
    operands = bench.operands(outlines)
    with profile() as recorded:
        peers.bind("fasteinsum", equation, operands, bench.semiring)()
    error, right = bench.check(equation, operands)
    calls, skipped = {}, {}
    for name in names:
        try:
            calls[name] = bench.timed(peers.bind(name, equation, operands, bench.semiring), operands)
            calls[name]()
        except Exception as refusal:  # each peer has gaps of its own, and its own exceptions
            calls.pop(name, None)
            skipped[name] = f"{type(refusal).__name__}: {refusal}".partition("\n")[0]
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):  # they take turns, so that a disturbance meets them all
        for name, call in calls.items():
            progress.set_description(f"{format_equation(equation, 24)} {name}")
            time.sleep(0.1)  # until the last peer's threads have stopped spinning
            times[name] += timings(call, bench.synchronize, _ROUND_SECONDS)
        progress.update()
    return {
        "equation": equation,
        "shapes": tuple(outline.shape for outline in outlines),
        "strides": [outline.strides for outline in outlines],
        "kernel": recorded.records[0].kernel,
        "right": right,
        "relative_error": error if math.isfinite(error) else None,
        "seconds": {name: min(found) for name, found in times.items()},
        "spread": {name: statistics.median(found) / min(found) - 1 for name, found in times.items()},
        "skipped": skipped,
    }

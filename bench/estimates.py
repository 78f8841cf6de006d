"""Holds the command line's estimates against measurements.

python bench/estimates.py compare [WORD ...]    `run --compare` against two separate runs of each program
python bench/estimates.py explain SUITE ...     `explain`'s time against each case's
"""

from __future__ import annotations

import functools
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import fasteinsum
from fasteinsum._cli.workbench import best_seconds
from fasteinsum._report.plans import estimate_seconds
from suites import load
from workloads import PROGRAMS

LOOP = "import workloads; step = workloads.program_{}()\nfor _ in range({}): step()"
PLAIN_SECONDS = 8  # of steps, so that they outweigh the imports


def run(*words: str) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *words], cwd=Path(__file__).parent, capture_output=True, text=True, check=True
    )
    return time.perf_counter() - start, done.stderr


def check_compare(words: list[str]) -> None:
    for name, program in PROGRAMS.items():
        if name.startswith(("library", "training", "pretrained", "science")):
            continue
        if any(word in name for word in words or [""]):
            (step := program())()
            code = (
                "-c",
                LOOP.format(name, round(PLAIN_SECONDS / best_seconds(step, "cpu", 0.5))),
            )
            plain, patched = run(*code)[0], run("-m", "fasteinsum", "run", *code)[0]
            seconds, report = run("-m", "fasteinsum", "run", "--compare", *code)
            estimated = float(re.findall(r"gain of ([\d.]+)x", report)[0])
            print(
                f"{name:22} measured {plain / patched:.2f}, estimated {estimated:.2f}: "
                f"{estimated * patched / plain - 1:+.0%}, slowed by {seconds / patched - 1:.0%}",
                flush=True,
            )


def check_explain(suites: list[str]) -> None:
    ratios = []
    for case in (case for suite in suites for case in load(suite)):
        operands = case.operands()

        call = functools.partial(fasteinsum.einsum, case.equation, *operands, optimize=case.optimize)
        estimated = estimate_seconds(case.problem())
        call()
        ratios.append(estimated / best_seconds(call, "cpu", 0.03))
    low, *_, high = statistics.quantiles(ratios, n=20)
    print(f"Over measured: median {statistics.median(ratios):.2f}, 90% from {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    {"compare": check_compare, "explain": check_explain}[sys.argv[1]](sys.argv[2:])

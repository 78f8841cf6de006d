"""Counts the bytes copied and the kernels launched by the ATen route and by torch.einsum.

    python bench/copies.py models tccg [--cases] [--device cuda]

Both are read from torch's profiler, so copies that bmm makes by itself count too.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import opt_einsum
import torch
from tabulate import tabulate

import fasteinsum
from fasteinsum._extension import engine
from suites import SUITES, Case, load

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from launches import count_work


def compare(case: Case, device: str) -> list[int]:
    operands = case.operands(device)
    ours = count_work(lambda: fasteinsum.einsum(case.equation, *operands, optimize=case.optimize))
    if case.path:  # torch.einsum takes no path
        theirs = count_work(
            lambda: opt_einsum.contract(case.equation, *operands, optimize=list(map(tuple, case.path)))
        )
    else:
        theirs = count_work(lambda: torch.einsum(case.equation, *operands))
    return [ours.copied_bytes, theirs.copied_bytes, len(ours.kernels), len(theirs.kernels)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=SUITES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--lower-as", help="on the CPU, make the choices of this device: cuda, mps or xpu")
    parser.add_argument(
        "--cases", action="store_true", help="a line for each case, not only where we copy more"
    )
    arguments = parser.parse_args()
    engine.set_switches(aten_on_cpu=True, lower_as=arguments.lower_as)
    rows, totals = [], []
    for suite in arguments.suites:
        counts = {case.name: compare(case, arguments.device) for case in load(suite)}
        rows += [[name[:50], *row] for name, row in counts.items() if arguments.cases or row[0] > row[1]]
        totals.append([suite.rpartition("/")[2], *map(sum, zip(*counts.values(), strict=True))])
    totals.append(["all", *map(sum, list(zip(*totals, strict=True))[1:])])
    table = [[*row, f"{row[1] / row[2]:.0%}" if row[2] else ""] for row in rows + totals]
    print(
        tabulate(table, ["", "bytes copied", "by torch", "launches", "by torch", "share copied"], intfmt=",")
    )


if __name__ == "__main__":
    main()

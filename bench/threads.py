"""Models how the CPU's plans share their work among many threads. Nothing runs, so any machine will do.

python bench/threads.py tccg models --cases
"""

from __future__ import annotations

import argparse
import statistics
from typing import NamedTuple

import torch
from tabulate import tabulate

from fasteinsum._order.paths import normalize
from fasteinsum._report.description import Step, describe, layouts_of
from suites import SUITES, Case, load

THREADS = (16, 64, 128)
LARGE_CYCLES_PER_THREAD = 500_000  # about 0.2 ms, against which waking the threads is little
CYCLES_PER_PACKED_BYTE = 0.11  # kPack for an AVX2 vector, and kCachedByte, of csrc/cpu/costs.h


class Sharing(NamedTuple):
    is_large: bool
    threads: int  # that get work
    busiest: float  # thread's work over the mean of all threads
    packs: float  # how many times as much is packed as on one thread
    repacking: float  # the cycles of that surplus, over those of the work


def steps_on(threads: int, case: Case) -> list[Step]:
    layouts, before = layouts_of(case.operands("meta")), torch.get_num_threads()
    optimize = normalize(case.optimize, case.equation, tuple(layout.shape for layout in layouts))
    torch.set_num_threads(threads)
    try:
        return describe(case.equation, layouts, optimize, None, "cpu").steps
    finally:
        torch.set_num_threads(before)


def model(case: Case, threads: int) -> Sharing:
    steps = steps_on(threads, case)
    cycles = sum(step.cycles for step in steps) or 1  # a view has none, nor has a step that ATen runs
    packed, alone = (sum(step.copied_bytes for step in plan) for plan in (steps, steps_on(1, case)))
    return Sharing(
        cycles >= LARGE_CYCLES_PER_THREAD * threads,
        max((step.threads for step in steps), default=1),
        sum(step.cycles * step.busiest for step in steps) * threads / cycles,
        packed / alone if alone else 1,
        max(0, packed - alone) * CYCLES_PER_PACKED_BYTE / cycles,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES)
    parser.add_argument("--cases", action="store_true", help="list every case")
    args = parser.parse_args()
    cases, summary = [case for suite in args.suites for case in load(suite)], []
    for threads in THREADS:
        found = [model(case, threads) for case in cases]
        if args.cases:
            rows = [[case.name, *sharing] for case, sharing in zip(cases, found, strict=True)]
            print(tabulate(rows, [f"{threads} threads", *Sharing._fields], floatfmt=".2f"), end="\n\n")
        if large := [sharing for sharing in found if sharing.is_large]:
            busiest, repacking = [s.busiest for s in large], [s.repacking for s in large]
            figures = statistics.mean(busiest), max(busiest), statistics.mean(repacking), max(repacking)
            summary.append([threads, len(large), sum(load > 1.25 for load in busiest), *figures])
    headers = ["threads", "large cases", "over 1.25", "busiest / mean", "worst", "repacking", "worst"]
    print(tabulate(summary, headers, floatfmt=".2f"))


if __name__ == "__main__":
    main()

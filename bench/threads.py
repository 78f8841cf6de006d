"""Models how the CPU's plans share their work among many threads. Nothing runs, so any machine will do.

python bench/threads.py tccg models --cases
"""

from __future__ import annotations

import argparse
import itertools
import statistics
from typing import NamedTuple

import torch
from tabulate import tabulate

from fasteinsum._core.description import StepRow
from fasteinsum._extension import ROUTE, engine
from suites import SUITES, Case, load

THREADS = (16, 64, 128)
LARGE_CYCLES_PER_THREAD = 500_000  # about 0.2 ms, against which waking the threads is little
KIB, MIB = 2**10, 2**20
PROCESSORS = {
    "Zen 3": {"instruction_set": "avx2", "l1": 32 * KIB, "l2": 512 * KIB, "l3": 32 * MIB},
    "Zen 4": {"instruction_set": "avx512", "l1": 32 * KIB, "l2": MIB, "l3": 32 * MIB},
    "Sapphire Rapids": {"instruction_set": "avx512", "l1": 48 * KIB, "l2": 2 * MIB, "l3": 32 * MIB},
}
# kPack for each vector, and kCachedByte, of csrc/cpu/costs.h
CYCLES_PER_PACKED_BYTE = {"avx2": 2 / 32 + 0.05, "avx512": 2 / 64 + 0.05}


class Sharing(NamedTuple):
    is_large: bool
    threads: int  # that get work
    busiest: float  # thread's work over the mean of all threads
    packs: float  # how many times as much is packed as on one thread
    repacking: float  # the cycles of that surplus, over those of the work


def steps_on(processor: str, threads: int, case: Case) -> list[StepRow]:
    problem, before = case.problem(), torch.get_num_threads()
    torch.set_num_threads(threads)
    engine.set_switches(aten_on_cpu=False, processor=PROCESSORS[processor])
    try:
        return problem.describe().steps
    finally:
        torch.set_num_threads(before)
        engine.set_switches(aten_on_cpu=ROUTE == "aten")


def model(case: Case, processor: str, threads: int) -> Sharing:
    steps = steps_on(processor, threads, case)
    cycles = sum(step.cycles for step in steps) or 1  # a view has none, nor has a step that ATen runs
    packed, alone = (
        sum(step.copied_bytes for step in plan) for plan in (steps, steps_on(processor, 1, case))
    )
    return Sharing(
        cycles >= LARGE_CYCLES_PER_THREAD * threads,
        max((step.threads for step in steps), default=1),
        sum(step.cycles * step.busiest for step in steps) * threads / cycles,
        packed / alone if alone else 1,
        max(0, packed - alone) * CYCLES_PER_PACKED_BYTE[PROCESSORS[processor]["instruction_set"]] / cycles,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES)
    parser.add_argument("--cases", action="store_true", help="list every case")
    args = parser.parse_args()
    cases, summary = [case for suite in args.suites for case in load(suite)], []
    for processor, threads in itertools.product(PROCESSORS, THREADS):
        found = [model(case, processor, threads) for case in cases]
        if args.cases:
            rows = [[case.name, *sharing] for case, sharing in zip(cases, found, strict=True)]
            print(
                tabulate(rows, [f"{processor}, {threads} threads", *Sharing._fields], floatfmt=".2f"),
                end="\n\n",
            )
        if large := [sharing for sharing in found if sharing.is_large]:
            busiest, repacking = [s.busiest for s in large], [s.repacking for s in large]
            figures = statistics.mean(busiest), max(busiest), statistics.mean(repacking), max(repacking)
            summary.append([processor, threads, len(large), sum(load > 1.25 for load in busiest), *figures])
    headers = [
        "processor",
        "threads",
        "large cases",
        "over 1.25",
        "busiest / mean",
        "worst",
        "repacking",
        "worst",
    ]
    print(tabulate(summary, headers, floatfmt=".2f"))


if __name__ == "__main__":
    main()

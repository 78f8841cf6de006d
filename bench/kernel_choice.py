"""Times every CPU kernel on each case, to show where the cost model chooses badly.

For example: python bench/kernel_choice.py models --match attention
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import statistics

import torch

import fasteinsum
from fasteinsum._cli.workbench import best_seconds
from fasteinsum._extension import engine
from suites import Case, load

BUDGET_SECONDS = 0.002
MOST_STREAMED_PRODUCTS = 3e8  # beyond this, a kernel that reuses nothing takes too long to be worth timing


def time_candidates(case: Case) -> dict[str, float]:
    call = functools.partial(fasteinsum.einsum, case.equation, *case.operands(), optimize=case.optimize)
    sizes = dict(
        zip(
            case.equation.replace(" ", "").replace(",", ""),
            (n for shape in case.shapes for n in shape),
            strict=False,
        )
    )
    streams = torch.tensor(list(sizes.values()), dtype=torch.float64).prod() < MOST_STREAMED_PRODUCTS
    seconds = {}
    for kernel in [None, *engine.KERNELS]:
        if streams or not kernel or kernel.startswith("gemm"):
            engine.set_switches(aten_on_cpu=False, kernel=kernel)
            with contextlib.suppress(RuntimeError):  # it does not apply
                call()
                seconds[kernel or "chosen"] = min(best_seconds(call, "cpu", BUDGET_SECONDS) for _ in range(2))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite")
    parser.add_argument("--match", default="")
    arguments = parser.parse_args()
    regrets = []
    for case in load(arguments.suite):
        if arguments.match in case.name:
            seconds = time_candidates(case)
            chosen = seconds.pop("chosen")
            regrets.append(chosen / min(seconds.values(), default=chosen))
            others = ", ".join(f"{name} {time / chosen:.2f}" for name, time in seconds.items())
            print(f"{case.name[:36]:36} {chosen * 1e6:9.1f} us  {others}", flush=True)
    print(f"Chosen over fastest, geometric mean: {statistics.geometric_mean(regrets):.2f}")


if __name__ == "__main__":
    main()

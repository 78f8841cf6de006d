"""Reports the time that is lost to wrong choices of kernel and of path.

    python bench/kernel_choice.py random models --cases
    ATEN_CPU_CAPABILITY=avx2 python bench/kernel_choice.py random

Every kernel that applies is forced in turn, and so are other paths. The fastest is then timed again beside
the choice, in turns, so that a lucky timing does not count as a loss.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import random
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import fasteinsum
from fasteinsum._cli.workbench import best_seconds
from fasteinsum._extension import engine
from suites import Case, load

BUDGET_SECONDS = 0.002
HOPELESS = 8  # times the chosen plan's price


class Way(NamedTuple):
    kernel: str | None = None
    optimize: Any = None


def random_cases(count: int) -> Iterator[Case]:
    rng = random.Random(0)
    while count:
        labels = "abcdefg"[: rng.randint(2, 7)]
        size = {label: round(2 ** rng.uniform(1, 9)) for label in labels}
        terms = [
            rng.sample(labels, rng.randint(1, min(len(labels), 4)))
            for _ in range(rng.choice([1, 2, 2, 2, 2, 3, 4]))
        ]
        present = sorted(set().union(*terms))
        kept = [x for x in present if rng.random() < (0.9 if sum(x in term for term in terms) == 1 else 0.3)]
        terms.append(rng.sample(kept, len(kept)))
        elements = [math.prod(size[label] for label in term) for term in [*terms, present]]
        if (
            max(elements[:-1]) <= 1 << 22
            and 1 << 14 <= elements[-1] <= 1 << 27
            and len(kept) < len(present) + (len(terms) > 2)
        ):
            *inputs, output = map("".join, terms)
            equation, shapes = (
                f"{','.join(inputs)}->{output}",
                [[size[label] for label in term] for term in inputs],
            )
            dtype = rng.choice(["float32", "float32", "float64", "complex64"])
            yield Case(f"{equation} {shapes} {dtype}".replace(", ", ","), equation, shapes, dtype)
            count -= 1


def seconds_of(case: Case, operands: list[Any], way: Way) -> float:
    engine.set_switches(aten_on_cpu=False, kernel=way.kernel)
    optimize = case.optimize if way.optimize is None else way.optimize
    call = functools.partial(fasteinsum.einsum, case.equation, *operands, optimize=optimize)
    call()
    return best_seconds(call, "cpu", BUDGET_SECONDS)


def price_of(case: Case, way: Way) -> float:
    engine.set_switches(aten_on_cpu=False, kernel=way.kernel)
    with contextlib.suppress(RuntimeError, ValueError):  # it does not apply
        problem = (case if way.optimize is None else case._replace(path=way.optimize)).problem()
        return sum(step.cycles for step in problem.describe().steps)
    return math.inf


def loss_against(case: Case, ways: list[Way]) -> tuple[float, Way]:
    """The choice's time over that of the fastest of these."""
    operands, most = case.operands(), HOPELESS * price_of(case, Way())
    hopeful = [way for way in ways if price_of(case, way) <= most]
    fastest = min(hopeful or [Way()], key=lambda way: seconds_of(case, operands, way))
    rounds = [[seconds_of(case, operands, way) for way in (Way(), fastest)] for _ in range(4)]
    chosen, other = map(min, zip(*rounds, strict=True))
    return max(chosen / other, 1), fastest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="+", help="names in bench/cases, or random")
    parser.add_argument("--count", type=int, default=200, help="of random contractions")
    parser.add_argument("--match", default="")
    parser.add_argument("--cases", action="store_true", help="name each case that loses over 15%%")
    arguments = parser.parse_args()
    others = {
        "kernel": [Way(kernel) for kernel in engine.KERNELS],
        "path": [Way(None, x) for x in ("greedy", "dp")],
    }
    for suite in arguments.suites:
        losses: dict[str, list[float]] = {"kernel": [], "path": []}
        for case in random_cases(arguments.count) if suite == "random" else load(suite):
            kind = "kernel" if len(case.shapes) < 3 else "path"
            if arguments.match not in case.name:
                continue
            loss, fastest = loss_against(case, others[kind])
            losses[kind].append(loss)
            if arguments.cases and loss > 1.15:
                engine.set_switches(aten_on_cpu=False)
                faster = fastest.kernel or fastest.optimize
                chosen = " + ".join(step.kernel for step in case.problem().describe().steps)
                print(f"  {loss:5.2f} {case.name[:70]:70} {chosen}; faster: {faster}")
        figures = [
            f"{statistics.geometric_mean(found) - 1:.1%} to the {kind} in {len(found)} cases"
            for kind, found in losses.items()
            if found
        ]
        print(f"{suite}, {engine.machine()['instruction_set']}: lost {', and '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()

"""Times semirings beside the broadcast form and torch-semiring-einsum, and accumulation beside no factors."""

from __future__ import annotations

import functools
import importlib.util
import statistics
from collections.abc import Callable

import torch
from tabulate import tabulate

import fasteinsum
from fasteinsum._cli import workbench
from suites import load

EQUATION = "bij,bjk->bik"
REDUCTIONS = {"log": torch.logsumexp, "max_plus": torch.amax, "min_plus": torch.amin}


def best_seconds(*calls: Callable[[], object]) -> list[float]:
    rounds = [[workbench.best_seconds(call, "cpu", 0.01) for call in calls] for _ in range(3)]
    return list(map(min, zip(*rounds, strict=True)))


def peer(semiring: str, backward: bool, a: torch.Tensor, b: torch.Tensor) -> Callable[[], object] | None:
    if not importlib.util.find_spec("torch_semiring_einsum"):
        return None
    import torch_semiring_einsum as theirs

    function = {
        "log": theirs.log_einsum,
        "max_plus": None if backward else theirs.log_viterbi_einsum_forward,
    }.get(semiring)
    return function and functools.partial(function, theirs.compile_equation(EQUATION), a, b)


def time_semiring(semiring: str, backward: bool) -> list[object]:
    a, b = (torch.randn(32, 128, 128, requires_grad=backward) for _ in range(2))
    calls = [
        lambda: fasteinsum.einsum(EQUATION, a, b, semiring=semiring),
        lambda: REDUCTIONS[semiring](a[..., None] + b[:, None], 2),
        peer(semiring, backward, a, b),
    ]
    ours, *others = best_seconds(
        *(workbench.TensorBench("cpu", backward).timed(call, (a, b)) for call in calls if call)
    )
    return [semiring, "backward too" if backward else "", ours * 1e3, *(seconds / ours for seconds in others)]


def time_accumulation(suite: str) -> list[object]:
    ratios = []
    for case in load(suite):
        call = functools.partial(fasteinsum.einsum, case.equation, *case.operands())
        out = call().clone()
        plain, *scaled = best_seconds(
            *(
                functools.partial(call, out=out, **factors)
                for factors in ({}, {"alpha": -2}, {"alpha": -2, "beta": 0.5})
            )
        )
        ratios.append([seconds / plain for seconds in scaled])
    return [
        suite,
        *(
            summary(column)
            for column in zip(*ratios, strict=True)
            for summary in (statistics.geometric_mean, max)
        ),
    ]


def main() -> None:
    rows = [time_semiring(semiring, backward) for semiring in REDUCTIONS for backward in (False, True)]
    print(
        tabulate(
            rows, ["semiring", "", "ms", "broadcast / ours", "torch-semiring-einsum / ours"], floatfmt=".1f"
        )
    )
    rows = [time_accumulation(suite) for suite in ("tccg", "models")]
    print(tabulate(rows, ["time over plain", "alpha", "worst", "alpha and beta", "worst"], floatfmt=".2f"))


if __name__ == "__main__":
    main()

"""Tests the kernels on arrays, for `fasteinsum info --check`."""

from __future__ import annotations

from .._core.description import contiguous
from .workbench import ArrayBench

CONTRACTIONS: dict[str, list[tuple[int, ...]]] = {
    "bihd,bjhd->bhij": [(2, 70, 3, 40), (2, 33, 3, 40)],
    "nij,njk->nik": [(5000, 3, 3), (5000, 3, 3)],
    "ka,kb->ab": [(40_000, 17), (40_000, 16)],
    "iij,k,jk->ki": [(20, 20, 9), (31,), (9, 31)],
    "i,j->ji": [(300,), (77,)],
}


def outcomes() -> dict[str, str]:
    bench, found = ArrayBench("cpu", backward=False), {}
    for dtype in "int64", "float32", "float64", "complex128":
        verdicts = [
            bench.check(equation, bench.operands([contiguous(shape, dtype) for shape in shapes]))[1]
            for equation, shapes in CONTRACTIONS.items()
        ]
        found[f"arrays {dtype}"] = "ok" if all(verdicts) else "FAILED: wrong result"
    return found

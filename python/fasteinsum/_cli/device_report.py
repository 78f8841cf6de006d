"""`fasteinsum bench --report`: how a device fares on shapes from real models, as Markdown."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from tabulate import tabulate
from tqdm import tqdm

from .._core.description import contiguous
from .._core.equation import Shapes
from .._core.units import format_seconds, printable
from .._tune import tune
from . import info
from .arguments import UsageError
from .peers import ROUNDS, measure
from .workbench import load_torch, workbench

_SLOWER = 0.95  # of torch's speed


class Case(NamedTuple):
    name: str
    equation: str
    shapes: Shapes
    dtype: str = "float32"


CASES = [
    Case("attention scores", "bid,bjd->bij", ((16, 1024, 80), (16, 1024, 80))),
    Case("attention values", "bhij,bjhd->bihd", ((2, 8, 512, 512), (2, 512, 8, 64)), "bfloat16"),
    Case("heads in place", "bihd,bjhd->bhij", ((2, 512, 8, 64), (2, 512, 8, 64)), "bfloat16"),
    Case("one step of decoding", "bhd,bhsd->bhs", ((16, 16, 64), (16, 16, 512, 64)), "float16"),
    Case("triangle update", "bikd,bjkd->bijd", ((1, 128, 128, 64), (1, 128, 128, 64))),
    Case("outer product mean", "bac,dae->bdce", ((64, 64, 32), (64, 64, 32))),
    Case("graph convolution", "nkctv,kvw->nctw", ((8, 3, 64, 150, 25), (3, 25, 25))),
    Case("skinning", "nij,njk->nik", ((200000, 4, 4), (200000, 4, 4))),
    Case("tensor product", "zu,zj->zuj", ((50000, 32), (50000, 5))),
    Case("Fourier layer", "bixy,ioxy->boxy", ((16, 32, 16, 16), (32, 32, 16, 16)), "complex64"),
    Case("CP decomposition", "abc,ae,ce->be", ((128, 128, 128), (128, 32), (128, 32))),
    Case("tiny", "ij,jk->ik", ((4, 4), (4, 4))),
]


def _cell(case: Case, device: str, backward: bool, progress: Any) -> tuple[str, str]:
    """Its text, and what is amiss."""
    outlines = [contiguous(shape, case.dtype) for shape in case.shapes]
    try:
        found = measure(
            workbench(device, backward), case.equation, outlines, ["fasteinsum", "torch"], progress
        )
        ours, theirs = (found["seconds"].get(name) for name in ("fasteinsum", "torch"))
    except (RuntimeError, TypeError) as failure:  # which is what the report is for
        return "FAILED", f"failed with `{printable(str(failure))[:120].replace('`', '')}`"
    if not found["right"] or ours is None:
        return "WRONG", "wrong"
    if theirs is None:
        return f"{format_seconds(ours)}, and torch cannot", ""
    return f"{theirs / ours:.2f}x, {format_seconds(ours)}", "slower" if theirs / ours < _SLOWER else ""


def make(device: str) -> tuple[str, bool]:
    """The report, and whether every result was right."""
    if not load_torch():
        raise UsageError("--report compares with torch, which is not installed")
    workbench(device, backward=False)  # which refuses a device that is not there
    columns = list(itertools.product([False, True][: 1 + device.startswith("cuda")], [False, True]))
    rows = [{"case": case.name, "equation": f"`{case.equation}`", "dtype": case.dtype} for case in CASES]
    faults = []
    with tqdm(total=len(columns) * len(CASES) * ROUNDS, leave=False, disable=None) as progress:
        for tuned, backward in columns:
            title = ("with backward" if backward else "forward") + ", tuned" * tuned
            if tuned and not backward:
                tune()
            for case, row in zip(CASES, rows, strict=True):
                row[title], fault = _cell(case, device, backward, progress)
                faults += [(fault, f"- {case.name}, {title}: {fault}")] if fault else []
    facts = "; ".join(f"{name}: {value}" for name, value in info.facts().items())
    parts = [
        f"## fasteinsum on {device}",
        facts,
        tabulate(rows, "keys", "github", disable_numparse=True),
        "A cell gives torch.einsum's time over ours, and then ours. Tuning applies only to NVIDIA GPUs.",
        "\n".join(line for _, line in faults) or "Every result is right, and no case is slower than torch.",
    ]
    return "\n\n".join(parts) + "\n", all(fault == "slower" for fault, _ in faults)

"""Check and time a contraction, or a built-in set, beside torch and the peers that are installed."""

from __future__ import annotations

import argparse
import json
import math
import sys
import time
from typing import Any

import torch
from tabulate import tabulate
from tqdm import tqdm

from .._call import Call
from .._einsum import einsum
from .._equation import Shapes
from .._plan import plan
from .._report.profile import profile
from .._report.units import format_equation, format_seconds, format_shapes
from .._torch import pairwise
from .._tune import tune
from . import info, peers
from .arguments import UsageError, add_common, output_file, read_contraction

_BUILT_IN: list[tuple[str, Shapes]] = [
    ("bid,bjd->bij", ((16, 1024, 80), (16, 1024, 80))),  # attention scores
    ("bhij,bjhd->bihd", ((2, 8, 512, 512), (2, 512, 8, 64))),  # attention values
    ("bhd,bhsd->bhs", ((1, 8, 64), (1, 8, 256, 64))),  # one step of decoding
    ("bikd,bjkd->bijd", ((1, 128, 128, 64), (1, 128, 128, 64))),  # a triangle update
    ("nij,njk->nik", ((50000, 4, 4), (50000, 4, 4))),  # many small matrices
    ("abc,ae,ce->be", ((128, 128, 128), (128, 32), (128, 32))),  # a step of a CP decomposition
    ("ij,jk->ik", ((4, 4), (4, 4))),  # nothing but overhead
]
_ROUNDS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "equation", nargs="?", metavar="EQUATION", help="in quotes; leave it out for a built-in set"
    )
    add_common(parser, "the speed-ups")
    parser.add_argument("--tune", action="store_true", help="try our own kernels on a GPU")
    json_help = "write the figures as JSON to FILE, or in place of the table if no FILE follows"
    parser.add_argument("--json", nargs="?", const="-", type=output_file, metavar="FILE", help=json_help)


def _operands(shapes: Shapes, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    if dtype.is_floating_point or dtype.is_complex:
        return [torch.randn(shape, dtype=dtype, generator=generator).to(device) for shape in shapes]
    return [torch.randint(0, 2, shape, dtype=dtype, generator=generator).to(device) for shape in shapes]


def _relative_error(equation: str, operands: list[torch.Tensor]) -> tuple[float, bool]:
    """Against torch on the CPU, in a wider type; and whether that is within rounding."""
    result = peers.bind("fasteinsum", equation, operands)().cpu()
    exact = not (result.is_floating_point() or result.is_complex())
    # Double precision is affordable for a small result, which is also where sums are longest.
    wide = torch.promote_types(result.dtype, torch.float64 if result.numel() < 4096 else torch.float32)
    expected = pairwise.run(
        Call(equation, tuple(x.cpu() for x in operands), out_dtype=torch.int64 if exact else wide)
    )
    if exact:
        return float(wrong := not torch.equal(result, expected.to(result.dtype))), not wrong
    error = float((result - expected).norm() / expected.norm().clamp_min(1e-30))
    return error, error <= max(
        1e-3 if wide.itemsize > result.dtype.itemsize else 0, 4 * math.sqrt(torch.finfo(result.dtype).eps)
    )


def _measure(
    equation: str, shapes: Shapes, names: list[str], arguments: argparse.Namespace, progress: Any
) -> dict[str, Any]:
    operands = _operands(shapes, arguments.dtype, arguments.device)
    with profile() as recorded:
        einsum(equation, *operands)
    error, right = _relative_error(equation, operands)
    seconds, skipped = {}, {}
    for name in names:
        progress.set_description(f"{format_equation(equation, 24)} {name}")
        try:
            call = peers.bind(name, equation, operands)
            call()
        except Exception as refusal:  # each peer has gaps of its own, and its own exceptions
            skipped[name] = f"{type(refusal).__name__}: {refusal}".partition("\n")[0]
        else:
            time.sleep(0.1)  # until the last peer's threads have stopped spinning
            seconds[name] = min(peers.best_seconds(call, arguments.device) for _ in range(_ROUNDS))
        progress.update()
    found = {
        "kernel": recorded.records[0].kernel,
        "right": right,
        "relative_error": error if math.isfinite(error) else None,
    }
    return {"equation": equation, "shapes": shapes, **found, "seconds": seconds, "skipped": skipped}


def _table(results: list[dict[str, Any]], names: list[str]) -> str:
    rows = []
    for result in results:
        ours, times = result["seconds"]["fasteinsum"], result["seconds"]
        ratios = [f"{times[name] / ours:.2f}x" if name in times else "-" for name in names[1:]]
        case = format_equation(result["equation"], 40), format_shapes(result["shapes"])
        rows.append(
            [*case, result["kernel"], "ok" if result["right"] else "WRONG", format_seconds(ours), *ratios]
        )
    alignment = ["left"] * 4 + ["right"] * len(names)
    table = tabulate(
        rows, ["equation", "shapes", "kernel", "check", *names], disable_numparse=True, colalign=alignment
    )
    return f"{table}\nRatios are the peer's time over ours: above 1, we are faster. '-': it cannot run this."


def run(arguments: argparse.Namespace) -> None:
    cases = _BUILT_IN if arguments.equation is None else [read_contraction(arguments)]
    if not torch.get_device_module(arguments.device).is_available():
        raise UsageError(f"this torch has no {arguments.device.type} device")
    for equation, shapes in cases:
        plan(equation, *shapes, dtype=arguments.dtype)  # a mistake shows before anything is allocated
    if arguments.tune:
        tune()
    names = ["fasteinsum", *peers.installed(arguments.device)]
    with tqdm(total=len(cases) * len(names), leave=False, disable=None) as progress:
        results = [_measure(equation, shapes, names, arguments, progress) for equation, shapes in cases]

    setting = {"device": str(arguments.device), "dtype": str(arguments.dtype).removeprefix("torch.")}
    report = json.dumps({**setting, "info": info.facts(), "cases": results}, indent=1)
    print(report if str(arguments.json) == "-" else _table(results, names))
    if arguments.json and str(arguments.json) != "-":
        arguments.json.write_text(report + "\n")
    if arguments.plot:
        from .plots import draw_speedups

        speedups = {
            format_equation(result["equation"], 40): {
                name: seconds / result["seconds"]["fasteinsum"]
                for name, seconds in result["seconds"].items()
                if name != "fasteinsum"
            }
            for result in results
        }
        draw_speedups(
            speedups,
            "Speed-up of fasteinsum over each peer ({dtype}, {device})".format(**setting),
            arguments.plot,
        )
    if not all(result["right"] for result in results):
        sys.exit(
            "fasteinsum bench: a result differs from torch's by more than rounding, or overflows its dtype"
        )

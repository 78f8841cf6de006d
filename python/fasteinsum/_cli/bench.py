"""Check and time a contraction, or a built-in set, beside torch and the peers that are installed."""

from __future__ import annotations

import argparse
import functools
import json
import math
import statistics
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
from .._report.description import Layout, contiguous
from .._report.profile import profile
from .._report.units import format_equation, format_seconds, format_shapes
from .._torch import pairwise
from .._torch.dtypes import is_exact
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
_ROUNDS, _ROUND_SECONDS = 3, 0.07
_NOISY_SPREAD = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "equation", nargs="?", metavar="EQUATION", help="in quotes; leave it out for a built-in set"
    )
    add_common(parser, "the speed-ups")
    parser.add_argument("--tune", action="store_true", help="try our own kernels on a GPU")
    parser.add_argument("--backward", action="store_true", help="time the gradients of all operands too")
    json_help = "write the figures as JSON to FILE, or in place of the table if no FILE follows"
    parser.add_argument("--json", nargs="?", const="-", type=output_file, metavar="FILE", help=json_help)


def _operands(layouts: list[Layout], arguments: argparse.Namespace) -> list[torch.Tensor]:
    options: dict[str, Any] = {"dtype": arguments.dtype, "generator": torch.Generator().manual_seed(0)}
    operands = []
    for layout in layouts:
        size = (layout.span,)
        memory = (
            torch.randint(0, 2, size, **options) if is_exact(layout.dtype) else torch.randn(size, **options)
        )
        operand = memory.to(arguments.device).as_strided(layout.shape, layout.strides)
        operands.append(operand.requires_grad_(arguments.backward))
    return operands


def _relative_error(equation: str, operands: list[torch.Tensor]) -> tuple[float, bool]:
    """Against torch on the CPU, in a wider type; and whether that is within rounding."""
    ours = peers.bind("fasteinsum", equation, operands)
    result = ours().detach().cpu()
    if is_exact(result.dtype):
        expected = pairwise.run(Call(equation, tuple(x.cpu() for x in operands), out_dtype=torch.int64))
        return float(wrong := not torch.equal(result, expected.to(result.dtype))), not wrong
    # Double precision is affordable for a small result, which is also where sums are longest.
    wide = torch.promote_types(result.dtype, torch.float64 if result.numel() < 4096 else torch.float32)
    widened = tuple(x.detach().to("cpu", wide).requires_grad_(x.requires_grad) for x in operands)
    theirs = functools.partial(pairwise.run, Call(equation, widened, out_dtype=wide))
    pairs = [(result, theirs().detach())]
    if operands[0].requires_grad:
        pairs += zip(
            peers.with_backward(ours, operands)(), peers.with_backward(theirs, widened)(), strict=True
        )
    errors = [(got.cpu() - want).norm() / want.norm().clamp_min(1e-30) for got, want in pairs]
    error = float(torch.stack(errors).max())
    return error, error <= max(
        1e-3 if wide.itemsize > result.dtype.itemsize else 0, 4 * math.sqrt(torch.finfo(result.dtype).eps)
    )


def _measure(
    equation: str, layouts: list[Layout], names: list[str], arguments: argparse.Namespace, progress: Any
) -> dict[str, Any]:
    operands = _operands(layouts, arguments)
    with profile() as recorded:
        einsum(equation, *operands)
    error, right = _relative_error(equation, operands)
    calls, skipped = {}, {}
    for name in names:
        try:
            call = peers.bind(name, equation, operands)
            calls[name] = peers.with_backward(call, operands) if arguments.backward else call
            calls[name]()
        except Exception as refusal:  # each peer has gaps of its own, and its own exceptions
            calls.pop(name, None)
            skipped[name] = f"{type(refusal).__name__}: {refusal}".partition("\n")[0]
    timings: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):  # they take turns, so that a disturbance meets them all
        for name, call in calls.items():
            progress.set_description(f"{format_equation(equation, 24)} {name}")
            time.sleep(0.1)  # until the last peer's threads have stopped spinning
            timings[name] += peers.timings(call, arguments.device, _ROUND_SECONDS)
        progress.update()
    return {
        "equation": equation,
        "shapes": tuple(layout.shape for layout in layouts),
        "strides": [layout.strides for layout in layouts],
        "kernel": recorded.records[0].kernel,
        "right": right,
        "relative_error": error if math.isfinite(error) else None,
        "seconds": {name: min(found) for name, found in timings.items()},
        "spread": {name: statistics.median(found) / min(found) - 1 for name, found in timings.items()},
        "skipped": skipped,
    }


def _table(results: list[dict[str, Any]], names: list[str]) -> str:
    rows = []
    for result in results:
        times, ours = result["seconds"], result["seconds"]["fasteinsum"]
        figures = {name: f"{time / ours:.2f}x" for name, time in times.items()} | {
            "fasteinsum": format_seconds(ours)
        }
        cells = [
            f"{figures[name]} ({result['spread'][name]:.0%})" if name in times else "-" for name in names
        ]
        case = format_equation(result["equation"], 40), format_shapes(result["shapes"])
        rows.append([*case, result["kernel"], "ok" if result["right"] else "WRONG", *cells])
    alignment = ["left"] * 4 + ["right"] * len(names)
    table = tabulate(
        rows, ["equation", "shapes", "kernel", "check", *names], disable_numparse=True, colalign=alignment
    )
    return (
        f"{table}\nRatios are the peer's time over ours: above 1, we are faster. '-': it cannot run this.\n"
        "In brackets is the spread: how much longer the median timing took than the best."
    )


def _warn_of_noise(results: list[dict[str, Any]]) -> None:
    spread = statistics.median(spread for result in results for spread in result["spread"].values())
    if spread > _NOISY_SPREAD:
        advice = "Stop other work, and trust no smaller difference."
        print(
            f"fasteinsum bench: this machine is noisy, with a usual spread of {spread:.0%}. {advice}",
            file=sys.stderr,
        )


def run(arguments: argparse.Namespace) -> None:
    built_in = [
        (equation, [contiguous(shape, arguments.dtype) for shape in shapes]) for equation, shapes in _BUILT_IN
    ]
    cases = built_in if arguments.equation is None else [read_contraction(arguments)]
    if arguments.backward and is_exact(arguments.dtype):
        raise UsageError("--backward needs a floating-point or complex --dtype")
    if not torch.get_device_module(arguments.device).is_available():
        raise UsageError(f"this torch has no {arguments.device.type} device")
    for equation, layouts in cases:  # a mistake shows before anything is allocated
        plan(equation, *(layout.stand_in() for layout in layouts))
    if arguments.tune:
        tune()
    names = ["fasteinsum", *(peers.ON_TENSORS if arguments.backward else peers.installed(arguments.device))]
    with tqdm(total=len(cases) * _ROUNDS, leave=False, disable=None) as progress:
        results = [_measure(*case, names, arguments, progress) for case in cases]

    setting = {"device": str(arguments.device), "dtype": str(arguments.dtype).removeprefix("torch.")}
    report = json.dumps(
        {**setting, "backward": arguments.backward, "info": info.facts(), "cases": results}, indent=1
    )
    print(report if str(arguments.json) == "-" else _table(results, names))
    _warn_of_noise(results)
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

"""Check and time a contraction, or a built-in set, beside the other libraries that are installed."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
from pathlib import Path
from typing import Any

from tabulate import tabulate
from tqdm import tqdm

from .._core import semirings
from .._core.description import contiguous
from .._core.dtypes import is_exact
from .._core.units import format_equation, format_seconds, format_shapes
from .._plan import plan
from .._tune import tune
from . import device_report, info, peers
from .arguments import UsageError, add_common, output_file, read_contraction
from .peers import ROUNDS, measure
from .workbench import workbench

_NOISY_SPREAD = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "equation", nargs="?", metavar="EQUATION", help="in quotes; leave it out for a built-in set"
    )
    add_common(parser, "the speed-ups")
    parser.add_argument("--tune", action="store_true", help="try our own kernels on a GPU")
    parser.add_argument("--backward", action="store_true", help="time the gradients of all operands too")
    report_help = (
        "time a fixed set of model shapes beside torch, and write a Markdown table to FILE or print it"
    )
    parser.add_argument("--report", nargs="?", const="-", type=output_file, metavar="FILE", help=report_help)
    parser.add_argument("--semiring", choices=semirings.NAMES, help="time it beside the broadcast form")
    json_help = "write the figures as JSON to FILE, or in place of the table if no FILE follows"
    parser.add_argument("--json", nargs="?", const="-", type=output_file, metavar="FILE", help=json_help)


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
        f"{table}\n"
        "Ratios are each library's time over ours: above 1, we are faster. '-': it cannot run this.\n"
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


def write_whole(file: Path, text: str) -> None:
    """If writing fails, what the file held is still there."""
    if file.exists() and not file.is_file():  # such as /dev/stdout
        file.write_text(text, encoding="utf-8")
        return
    file = file.resolve()
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _plot(results: list[dict[str, Any]], arguments: argparse.Namespace) -> None:
    from .plots import draw_speedups

    speedups = {
        format_equation(result["equation"], 40): {
            name: seconds / result["seconds"]["fasteinsum"]
            for name, seconds in result["seconds"].items()
            if name != "fasteinsum"
        }
        for result in results
    }
    title = f"Speed-up of fasteinsum over each library ({arguments.dtype}, {arguments.device})"
    draw_speedups(speedups, title, arguments.plot)


def _write_report(arguments: argparse.Namespace) -> None:
    others = arguments.equation, arguments.json, arguments.plot, arguments.backward, arguments.semiring
    if any(others) or arguments.dtype != "float32":
        raise UsageError("--report has its own cases and its own table, so only --device goes with it")
    text, is_right = device_report.make(arguments.device)
    if str(arguments.report) == "-":
        print(text, end="")
    else:
        write_whole(arguments.report, text)
    if not is_right:
        sys.exit("fasteinsum bench: a result is wrong, or a call failed")


def run(arguments: argparse.Namespace) -> None:
    if arguments.report:
        return _write_report(arguments)
    built_in = [
        (case.equation, [contiguous(shape, arguments.dtype) for shape in case.shapes])
        for case in device_report.CASES
    ]
    cases = built_in if arguments.equation is None else [read_contraction(arguments)]
    if arguments.backward and is_exact(arguments.dtype):
        raise UsageError("--backward needs a floating-point or complex --dtype")
    bench = workbench(arguments.device, arguments.backward, arguments.semiring)
    for equation, outlines in cases:  # a mistake shows before anything is allocated
        plan(equation, *outlines, semiring=arguments.semiring)
    if arguments.tune:
        tune()
    names = ["fasteinsum", *peers.installed(bench)]
    with tqdm(total=len(cases) * ROUNDS, leave=False, disable=None) as progress:
        results = [measure(bench, *case, names, progress) for case in cases]

    setting = {name: getattr(arguments, name) for name in ("device", "dtype", "backward", "semiring")}
    report = json.dumps({**setting, "info": info.facts(), "cases": results}, indent=1)
    # The files come first, and the verdict in any case, since the table's reader may have gone.
    if arguments.json and str(arguments.json) != "-":
        write_whole(arguments.json, report + "\n")
    if arguments.plot:
        _plot(results, arguments)
    try:
        print(report if str(arguments.json) == "-" else _table(results, names))
        _warn_of_noise(results)
    finally:
        if not all(result["right"] for result in results):
            sys.exit("fasteinsum bench: a result is off by more than rounding, or overflows its dtype")

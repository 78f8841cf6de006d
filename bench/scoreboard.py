#!/usr/bin/env python3
"""Time an einsum beside its peers on the suites in cases/, in one run, checking every result.

    python bench/scoreboard.py seeds tccg                  # fasteinsum against torch.einsum
    python bench/scoreboard.py models --peers torch,numpy,tblis,jax --cases
    python bench/scoreboard.py models --backward           # forward plus backward
    python bench/scoreboard.py path/to/other.json --match attention

A figure is peer time / subject time, so above 1 the subject is faster. "best" takes the
fastest peer of each case. A case that a peer cannot run is left out of that peer's figure.
Exit status 1: a wrong result, an exception in the subject, or a missed --need / --worst.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

from fasteinsum._cli.peers import ON_TENSORS, bind
from fasteinsum._cli.workbench import TensorBench, Timed, best_seconds
from suites import Case, load

TOLERANCE = {"float64": 1e-9, "complex128": 1e-9, "float16": 5e-3, "bfloat16": 3e-2}


def is_right(call: Timed, case: Case, operands: list, bench: TensorBench) -> bool:
    return bench.check(case.equation, operands, case.path, call)[0] <= TOLERANCE.get(case.dtype, 1e-3)


def measure(case: Case, args: argparse.Namespace) -> dict[str, float]:
    """Each implementation's best block; the blocks alternate so that drift hits all alike."""
    bench = TensorBench(args.device, args.backward)
    operands = [operand.requires_grad_(args.backward) for operand in case.operands(args.device)]
    calls = {}
    for name in dict.fromkeys([args.subject, *args.peers]):
        try:
            call = bind(name, case.equation, operands, path=case.path)
            if name == "fasteinsum" and not is_right(call, case, operands, bench):
                raise ArithmeticError("wrong result")
            calls[name] = bench.timed(call, operands)
            calls[name]()
        except Exception:
            if name == args.subject:
                raise
            calls.pop(name, None)
    times = {name: [] for name in calls}
    for _ in range(args.rounds):
        for name, call in calls.items():
            if set(calls) - ON_TENSORS - {"fasteinsum"}:
                time.sleep(0.1)  # the other pools' workers stop spinning
                best_seconds(call, args.device, 0.03)  # this pool's workers spread over the cores
            times[name].append(best_seconds(call, args.device, args.block))
    return {name: min(found) for name, found in times.items()}


def run_suite(suite: str, args: argparse.Namespace) -> tuple[bool, dict[str, dict[str, float]]]:
    cases = [
        case for case in load(suite) if args.match in case.name and (case.has_gradients or not args.backward)
    ]
    times, failed = {}, []
    for case in cases[:: args.every]:
        try:
            row = times[case.name] = measure(case, args)
        except Exception as error:
            failed.append(case.name)
            print(f"  FAILED {case.name}: {type(error).__name__}: {str(error)[:200]}")
            continue
        if args.cases:
            ratios = "".join(f"  {p} {row[p] / row[args.subject]:6.2f}" for p in args.peers if p in row)
            print(f"  {case.name[:44]:44} {row[args.subject] * 1e6:11.1f} us{ratios}", flush=True)

    columns = {peer: [peer] for peer in args.peers}
    if len(args.peers) > 1:
        columns["best"] = args.peers
    summary, holds = [], False
    for column, peers in columns.items():
        ratios = {
            name: min(row[p] for p in peers if p in row) / row[args.subject]
            for name, row in times.items()
            if any(p in row for p in peers)
        }
        if ratios:
            mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
            summary.append(f"{column} {mean:.2f}x (worst {ratios[worst]:.2f} {worst[:30]})")
            holds = mean >= args.need and ratios[worst] >= args.worst  # the last column decides
    print(f"{Path(suite).stem}: {len(times)} cases, {len(failed)} failed; " + "; ".join(summary), flush=True)
    return holds and not failed, times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="+", help="a name in cases/, or a path to a .json")
    parser.add_argument("--subject", default="fasteinsum")
    parser.add_argument(
        "--peers",
        default="torch",
        type=lambda text: text.split(","),
        help="of torch, opt_einsum, compile, numpy, tblis, jax",
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--cases", action="store_true", help="print a line for each case")
    parser.add_argument("--match", default="", help="only cases whose name contains this")
    parser.add_argument("--every", type=int, default=1, help="only every Nth case")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--block", type=float, default=0.01, help="least seconds in a timed block")
    parser.add_argument("--need", type=float, default=0.0, help="least geometric mean")
    parser.add_argument("--worst", type=float, default=0.0, help="least single ratio")
    parser.add_argument("--json", type=Path, help="write every time, in seconds, here")
    args = parser.parse_args()
    results = {suite: run_suite(suite, args) for suite in args.suites}
    if args.json:
        args.json.write_text(json.dumps({suite: times for suite, (_, times) in results.items()}, indent=1))
    return 0 if all(holds for holds, _ in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())

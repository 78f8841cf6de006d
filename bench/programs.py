#!/usr/bin/env python3
"""Time whole programs, unchanged, with and without the patch. Needs the `programs` extra.

    python bench/programs.py                  # all of them
    python bench/programs.py dmrg pyscf       # those whose names contain a word

The programs are in workloads.py and models.py. Each runs in two processes, one plain and one patched, whose
results must agree. They take short turns, each stopped while the other runs, so that both meet the same
noise. A figure is the median of plain time over patched time, with its quartiles.
"""

import argparse
import json
import multiprocessing
import os
import signal
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy
import torch

from workloads import PROGRAMS

SLOW_SECONDS = 1  # a step that takes longer runs once in a turn


def einsum_share(step):
    """Of the unpatched time: aten::einsum, and the backward nodes that its parts created."""
    with torch.profiler.profile() as trace, torch.profiler.record_function("step"):
        step()
    events = trace.events()

    def in_einsum(event):
        return event is not None and (event.name == "aten::einsum" or in_einsum(event.cpu_parent))

    spent = sum(event.cpu_time_total for event in events if event.name == "aten::einsum")
    # An operator that makes no node carries the number of the next one, so the last to carry it made it.
    made_by_einsum = {
        event.sequence_nr: in_einsum(event)
        for event in events
        if event.name.startswith("aten::") and event.sequence_nr >= 0
    }
    spent += sum(
        event.cpu_time_total
        for event in events
        if event.name.startswith("autograd::engine::evaluate_function")
        and made_by_einsum.get(event.sequence_nr)
    )
    return float(spent / next(event.cpu_time_total for event in events if event.name == "step"))


def serve(name, patched, pipe):
    """Send the step's result, then its best time in each turn that is asked for."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    numpy.random.seed(0)
    if patched:
        import fasteinsum

        fasteinsum.patch(numpy=True, matmul=True)
    step = PROGRAMS[name]()
    end = time.perf_counter() + SLOW_SECONDS
    for _ in range(3):  # to warm up
        result = step()
        if time.perf_counter() > end:
            break
    result = torch.as_tensor(result[0] if isinstance(result, list) else result).detach()
    is_half = result.dtype in (torch.float16, torch.bfloat16)
    pipe.send((result.float().numpy(), 5e-2) if is_half else (result.numpy(), 1e-3))
    while pipe.recv():
        times = []
        while sum(times) < (SLOW_SECONDS if len(times) < 2 else 0.1):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        pipe.send(min(times))


def paired_times(name, turns):
    """(plain, patched) seconds for each turn of one pair of processes."""
    context, workers = multiprocessing.get_context("spawn"), []

    def turn(process, pipe):
        os.kill(process.pid, signal.SIGCONT)
        pipe.send(True)
        seconds = pipe.recv()
        os.kill(process.pid, signal.SIGSTOP)
        return seconds

    try:
        for patched in (False, True):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(name, patched, theirs))
            process.start()
            theirs.close()
            workers.append((process, ours))
        (expected, tolerance), (result, _) = (pipe.recv() for _, pipe in workers)
        assert numpy.linalg.norm(result - expected) <= tolerance * numpy.linalg.norm(expected), (
            f"{name}: the results differ"
        )
        return [[turn(*worker) for worker in workers] for _ in range(turns + 1)][1:]
    finally:
        for process, _ in workers:
            process.kill()
            process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--share", action="store_true", help="also give einsum's share of the plain time")
    parser.add_argument("--rounds", type=int, default=3, help="pairs of processes")
    parser.add_argument("--need", type=float, default=0, help="least geometric mean")
    parser.add_argument("--worst", type=float, default=0, help="least single ratio")
    parser.add_argument("--json", type=Path, help="write the ratios here")
    args = parser.parse_args()
    ratios = {}
    for name in (name for name in PROGRAMS if any(word in name for word in args.words)):
        pairs = [pair for _ in range(args.rounds) for pair in paired_times(name, turns=5)]
        low, ratios[name], high = statistics.quantiles(plain / patched for plain, patched in pairs)
        plain, patched = map(statistics.median, zip(*pairs, strict=True))
        times = f"{plain * 1e3:9.1f} ms {patched * 1e3:9.1f} ms"
        share = f"  {einsum_share(PROGRAMS[name]()):.0%}" if args.share else ""
        print(f"  {name:34} {times} {ratios[name]:6.2f}x  ({low:.2f}-{high:.2f}){share}", flush=True)
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    print(f"{len(ratios)} programs: {mean:.2f}x (worst {ratios[worst]:.2f} {worst})")
    if args.json:
        args.json.write_text(json.dumps(ratios))
    return mean < args.need or ratios[worst] < args.worst


if __name__ == "__main__":
    sys.exit(main())

"""Measures this machine's peak FLOP/s and bandwidth, and prints each case's share of its roofline.

    python bench/roofline.py [SUITE ...]

A case's bound is the longer of its FLOPs at the peak, and its operands and result at the read bandwidth
of the level that holds them. Page faults on a fresh result are not in the bound.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import fasteinsum
from fasteinsum._cli.workbench import best_seconds
from fasteinsum._extension import engine
from suites import Case, load

THREADS = torch.get_num_threads()
SQUARES = [
    Case(f"square_{dtype}", "ij,jk->ik", [[2400, 2400]] * 2, dtype) for dtype in ("float32", "float64")
]


def build_probes() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-o", f"{folder}/peak.so"]
        subprocess.run(
            [os.environ.get("CXX", "c++"), Path(__file__).with_name("peak.cpp"), *flags], check=True
        )
        probes = ctypes.CDLL(f"{folder}/peak.so")
    probes.multiply_add.argtypes = [ctypes.c_int64, ctypes.c_float, ctypes.c_void_p]
    probes.stream.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p]
    probes.multiply_add.restype = probes.stream.restype = ctypes.c_double
    return probes


def best_rate(work: Callable[[int], float]) -> float:
    """Per second, with every thread at work."""
    rates = []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(8):
            start = time.perf_counter()
            rates.append(sum(pool.map(work, range(THREADS))) / (time.perf_counter() - start))
    return max(rates)


def bandwidth(probes: ctypes.CDLL, size: int) -> float:
    memory, sink = torch.ones(THREADS, size // THREADS // 4), torch.zeros(1)
    return best_rate(
        lambda n: probes.stream(memory[n].data_ptr(), memory[n].nbytes, 2**31 // size, sink.data_ptr())
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*")
    suites = {"squares": SQUARES, **{suite: load(suite) for suite in parser.parse_args().suites}}
    probes, sink = build_probes(), torch.zeros(1)
    peak = best_rate(lambda _: probes.multiply_add(50_000_000, 0.5, sink.data_ptr()))
    cache = engine.machine()["l3"]
    cached, uncached = bandwidth(probes, cache // 4), bandwidth(probes, 2**30)
    print(
        f"{THREADS} threads: {peak / 1e9:.0f} GFLOP/s in float32, "
        f"{cached / 1e9:.0f} GB/s from L3, {uncached / 1e9:.0f} GB/s from memory"
    )

    for suite, cases in suites.items():
        shares = []
        for case in cases:
            operands = case.operands()
            call = functools.partial(fasteinsum.einsum, case.equation, *operands, optimize=case.optimize)
            result = call()
            flops = case.problem().describe().flops
            moved = sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in (*operands, result))
            computing = flops / peak * (2 if result.dtype.to_real().itemsize == 8 else 1)
            moving = moved / (cached if moved < cache else uncached)
            seconds = min(best_seconds(call, "cpu", 0.5 if cases is SQUARES else 0.02) for _ in range(3))
            if not result._is_view():
                bound = "compute" if computing > moving else "memory"
                shares.append(max(computing, moving) / seconds)
                print(f"  {case.name[:44]:44} {seconds * 1e6:11.1f} us {shares[-1]:5.0%} of {bound}")
        print(
            f"{suite}: {statistics.geometric_mean(shares):.0%} of the roofline (geometric mean)", flush=True
        )


if __name__ == "__main__":
    main()

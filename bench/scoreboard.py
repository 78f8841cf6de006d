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
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy
import opt_einsum
import torch

Case = dict[str, Any]
Call = Callable[[], Any]

SUITES = Path(__file__).parent / "cases"
# Each with the module that it needs. "compile" is a peer too, but only when it is asked for.
PEERS = {"torch": "torch", "opt_einsum": "opt_einsum", "numpy": "numpy", "tblis": "pytblis", "jax": "jax"}
PEERS_ON_TENSORS = {"torch", "opt_einsum", "compile"}
OWN_THREAD_POOL = {"numpy", "tblis", "jax"}
TOLERANCE = {torch.float64: 1e-9, torch.complex128: 1e-9, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def load_cases(suite: str) -> list[Case]:
    """A name in cases/, or the path of a file of that format."""
    file = Path(suite) if suite.endswith(".json") else SUITES / f"{suite}.json"
    return json.loads(file.read_text(encoding="utf-8-sig"))["cases"]


def make_operands(case: Case, device: str) -> list[torch.Tensor]:
    """Random operands with the case's strides, scaled so that long products stay finite."""
    dtype = getattr(torch, case["dtype"])
    generator = torch.Generator().manual_seed(0)
    strides = case.get("strides") or [None] * len(case["shapes"])
    conjugated = case.get("conj") or [False] * len(strides)
    operands = []
    for shape, stride in zip(case["shapes"], strides, strict=True):
        span = math.prod(shape)
        if stride and span:
            span = 1 + sum((n - 1) * s for n, s in zip(shape, stride, strict=True))
        if not (dtype.is_floating_point or dtype.is_complex):
            flat = torch.randint(-3, 4, (span,), generator=generator)
        elif "path" in case:
            flat = (torch.rand(span, generator=generator, dtype=torch.float64) * 0.5 + 0.25) * case.get(
                "scale", 1
            )
        else:
            wide = torch.complex64 if dtype.is_complex else torch.float32
            flat = torch.randn(span, generator=generator, dtype=wide)
        flat = flat.to(device, dtype)
        operands.append(flat.as_strided(shape, stride) if stride else flat.view(shape))
    return [operand.conj() if lazy else operand for operand, lazy in zip(operands, conjugated, strict=True)]


def bind(name: str, case: Case, operands: Sequence[torch.Tensor]) -> Call:
    """The call that a user of this implementation makes in a loop."""
    equation = case["equation"]
    path = [tuple(step) for step in case["path"]] if "path" in case else None
    if name == "fasteinsum":
        import fasteinsum

        if path:
            return lambda: fasteinsum.einsum(equation, *operands, optimize=path)
        return lambda: fasteinsum.einsum(equation, *operands)
    if name == "torch" and not path:
        return lambda: torch.einsum(equation, *operands)
    if name in ("torch", "opt_einsum"):  # torch.einsum takes neither a path nor over 52 labels
        expression = opt_einsum.contract_expression(equation, *case["shapes"], optimize=path or "auto")
        return lambda: expression(*operands)
    if name == "compile":
        torch.compiler.reset()
        compiled = torch.compile(lambda *tensors: torch.einsum(equation, *tensors), dynamic=False)
        return lambda: compiled(*operands)

    arrays = [operand.resolve_conj().numpy() for operand in operands]
    equation = equation.replace(" ", "")
    if len(arrays) > 2 and not path:  # numpy's own search often settles for one huge loop
        path = opt_einsum.contract_path(equation, *arrays)[0]
    optimize = ["einsum_path", *path] if path else True
    if name == "numpy":
        if "path" not in case and math.prod(a.size for a in arrays) < 1 << 16:
            optimize = False  # its plain loop is the faster one here
        return lambda: numpy.einsum(equation, *arrays, optimize=optimize)
    if name == "tblis":
        import pytblis

        if len(arrays) == 2 and "->" in equation and "." not in equation:
            return lambda: pytblis.contract(equation, *arrays)
        return lambda: pytblis.einsum(equation, *arrays, optimize=optimize)
    if name == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
        jitted = jax.jit(lambda *xs: jax.numpy.einsum(equation, *xs, optimize=path or "auto"))
        placed = [jax.device_put(array) for array in arrays]
        return lambda: jitted(*placed).block_until_ready()
    raise SystemExit(f"unknown implementation {name!r}")


def with_backward(call: Call, operands: Sequence[torch.Tensor]) -> Call:
    seed = torch.randn_like(call(), memory_format=torch.contiguous_format)
    return lambda: torch.autograd.grad(call(), operands, seed, allow_unused=True)


def relative_error(result: Any, expected: Any) -> float:
    """The norm of the difference over the norm of the expected value; inf for a NaN."""
    if isinstance(expected, tuple):
        return max(relative_error(r, e) for r, e in zip(result, expected, strict=True))
    if result.shape != expected.shape:
        return math.inf
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(result, expected) else math.inf
    scale = expected.abs().max().item() or 1.0
    wide = torch.promote_types(expected.dtype, torch.float32)
    difference = torch.linalg.vector_norm((result.to(wide) - expected).div_(scale))
    error = (difference / torch.linalg.vector_norm(expected / scale).clamp_min(1e-30)).item()
    return math.inf if math.isnan(error) else error


def is_right(subject: str, case: Case, operands: Sequence[torch.Tensor], backward: bool) -> bool:
    """Compare with torch, in float32 for 16-bit inputs and in double for small results."""
    dtype = operands[0].dtype
    call = bind(subject, case, operands)
    result = call()
    result = result if isinstance(result, torch.Tensor) else torch.from_numpy(numpy.array(result))
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    if result.numel() < 4096 and (dtype.is_floating_point or dtype.is_complex):
        wide = torch.promote_types(dtype, torch.float64)
    widened = [operand.detach().to(wide).requires_grad_(backward) for operand in operands]
    expected = bind("torch", case, widened)()
    error = relative_error(result.detach(), expected.detach())
    if backward:
        seed = torch.randn_like(result)
        gradients = torch.autograd.grad(result, operands, seed)
        error = max(error, relative_error(gradients, torch.autograd.grad(expected, widened, seed.to(wide))))
    return result.dtype == dtype and error <= TOLERANCE.get(dtype, 1e-3)


def time_block(call: Call, seconds: float, device: str) -> float:
    """Seconds per call in the best batch of a block; a batch grows until it lasts half a millisecond."""
    best, total, batch = math.inf, 0.0, 1
    while total < seconds:
        start = time.perf_counter()
        for _ in range(batch):
            call()
        if device != "cpu":
            torch.accelerator.synchronize()
        elapsed = time.perf_counter() - start
        total += elapsed
        best = min(best, elapsed / batch)
        if elapsed < 5e-4:
            batch *= 4
    return best


def measure(case: Case, args: argparse.Namespace) -> dict[str, float]:
    """Each implementation's best block; the blocks alternate so that drift hits all alike."""
    operands = [operand.requires_grad_(args.backward) for operand in make_operands(case, args.device)]
    if args.subject == "fasteinsum" and not is_right(args.subject, case, operands, args.backward):
        raise ArithmeticError("wrong result")
    calls = {}
    for name in dict.fromkeys([args.subject, *args.peers]):
        try:
            call = bind(name, case, operands)
            calls[name] = with_backward(call, operands) if args.backward else call
            time_block(calls[name], 1e-9, args.device)
        except Exception:
            if name == args.subject:
                raise
            calls.pop(name, None)
    best = dict.fromkeys(calls, math.inf)
    for _ in range(args.rounds):
        for name, call in calls.items():
            if OWN_THREAD_POOL & set(calls):
                time.sleep(0.1)  # the other pools' workers stop spinning
                time_block(call, 0.03, args.device)  # this pool's workers spread over the cores
            best[name] = min(best[name], time_block(call, args.block, args.device))
    return best


def run_suite(suite: str, args: argparse.Namespace) -> tuple[bool, dict[str, dict[str, float]]]:
    cases = [case for case in load_cases(suite) if args.match in case["name"]]
    if args.backward:
        cases = [case for case in cases if "float" in case["dtype"] or "complex" in case["dtype"]]
    times, failed = {}, []
    for case in cases[:: args.every]:
        try:
            row = times[case["name"]] = measure(case, args)
        except Exception as error:
            failed.append(case["name"])
            print(f"  FAILED {case['name']}: {type(error).__name__}: {str(error)[:200]}")
            continue
        if args.cases:
            ratios = "".join(f"  {p} {row[p] / row[args.subject]:6.2f}" for p in args.peers if p in row)
            print(f"  {case['name'][:44]:44} {row[args.subject] * 1e6:11.1f} us{ratios}", flush=True)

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

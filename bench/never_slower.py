"""Times random products with and without the patch, on shapes that repeat and on shapes that are always new.

    python bench/never_slower.py tensors arrays attention convolutions --seconds 60 --seed 1

A call loses if the patch adds more than a quarter and two microseconds, and does so again in a longer race.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch

import fasteinsum

FLOATS = [torch.float32] * 6 + [torch.float64, torch.bfloat16] * 2 + [torch.float16]
MOST_GROWTH = 48  # of a case's length
MOST_ELEMENTS = 8e6
Arguments = tuple[Any, ...]


class Case(NamedTuple):
    function: Callable[..., Any]
    arguments: Callable[[int], Arguments]  # for a length that has grown by so much


class Times(NamedTuple):
    plain: float
    patched: float

    def is_loss(self) -> bool:
        return self.patched > 1.25 * self.plain + 2e-6


def draw_sizes(rng: random.Random, count: int, dtype: torch.dtype) -> list[int]:
    """The first is the length that grows."""
    most_products = 10 ** rng.uniform(4, 8) / (30 if dtype in (torch.float16, torch.int64) else 1)
    sizes = [int(2 ** rng.uniform(0, rng.choice([4, 8, 12, 18]))) for _ in range(count)]
    while max(sizes) > 1:
        products = (sizes[0] + MOST_GROWTH) * math.prod(sizes[1:])
        if products <= min(most_products, MOST_ELEMENTS * min(sizes[:3])):
            break
        at = rng.randrange(count)
        sizes[at] = max(1, sizes[at] // 2)
    return sizes


def draw_operand(rng: random.Random, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    def filled(*shape: int) -> torch.Tensor:
        return torch.randint(1, 4, shape).to(dtype)

    layout = rng.choices(["rows", "columns", "gaps"], [4, 2, 1])[0]
    if layout == "columns" and len(shape) > 1:
        return filled(*shape[:-2], shape[-1], shape[-2]).mT
    return filled(*shape[:-1], 3 * shape[-1])[..., : shape[-1]] if layout == "gaps" else filled(*shape)


def tensors(rng: random.Random) -> Case:
    name = rng.choice(["mm", "addmm", "addmm", "mv", "addmv", "bmm", "baddbmm", "matmul"])
    dtype = rng.choice([*FLOATS, torch.complex64, torch.complex128, torch.int64])
    m, k, n, *batch = draw_sizes(rng, 4 if name in ("bmm", "baddbmm", "matmul") else 3, dtype)
    columns = [] if name.endswith("mv") else [n]
    left = draw_operand(rng, dtype, *batch, m + MOST_GROWTH, k)
    right = draw_operand(rng, dtype, *batch, k, *columns)
    addend = [draw_operand(rng, dtype, *rng.choice([columns or [1], [1]]))] if "add" in name else []
    return Case(getattr(torch, name), lambda more: (*addend, left[..., : m + more, :], right))


def arrays(rng: random.Random) -> Case:
    is_dot = rng.random() < 0.25
    dtype = rng.choices([torch.float64, torch.float32, torch.complex128, torch.int64], [4, 2, 1, 1])[0]
    m, k, n, *batch = draw_sizes(rng, rng.choice([3, 4]), dtype)
    left = draw_operand(rng, dtype, *batch, m + MOST_GROWTH, k).numpy()
    right = draw_operand(rng, dtype, *([] if is_dot else batch), k, n).numpy()
    return Case(numpy.dot if is_dot else numpy.matmul, lambda more: (left[..., : m + more, :], right))


def attention(rng: random.Random) -> Case:
    dtype, width = rng.choice(FLOATS), rng.choice([8, 16, 32, 40, 64, 80, 128])
    keys, queries, heads, batch = draw_sizes(rng, 4, torch.float16)
    query = torch.randn(batch, heads, queries, width).to(dtype)
    cache = torch.randn(2, batch, heads, keys + MOST_GROWTH, width).to(dtype)
    options = None, 0.0, rng.random() < 0.3  # no mask, no dropout, and perhaps causal
    function = torch.nn.functional.scaled_dot_product_attention
    return Case(function, lambda more: (query, *cache[..., : keys + more, :], *options))


def convolutions(rng: random.Random) -> Case:
    dtype, taps, step = rng.choice(FLOATS), rng.choice([1, 3, 3, 3, 5, 7]), rng.choice([1, 1, 1, 2])
    width, inputs, outputs, height, batch = draw_sizes(rng, 5, torch.float16)
    is_depthwise = rng.random() < 0.25
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    images = torch.randn(batch, inputs, height, width + MOST_GROWTH).to(dtype)
    weights = torch.randn(*((inputs, 1) if is_depthwise else (outputs, inputs)), taps, taps).to(dtype)
    rest = weights, None, step, taps // 2, 1, inputs if is_depthwise else 1
    return Case(
        torch.conv2d, lambda more: (images[..., : width + more].contiguous(memory_format=layout), *rest)
    )


KINDS = {kind.__name__: kind for kind in (tensors, arrays, attention, convolutions)}


def seconds_each(case: Case, calls: list[Arguments]) -> float:
    start = time.perf_counter()
    for arguments in calls:
        case.function(*arguments)
    return (time.perf_counter() - start) / len(calls)


def race(case: Case, growths: Iterator[int], calls_in_round: int, rounds: int) -> Times:
    best = [math.inf, math.inf]
    for turn in range(rounds):
        calls = [case.arguments(more) for more in itertools.islice(growths, calls_in_round)]
        for is_patched in (turn % 2, 1 - turn % 2):
            with fasteinsum.patch(numpy=True, matmul=True) if is_patched else contextlib.nullcontext():
                seconds_each(case, [case.arguments(0)] * 2)
                best[is_patched] = min(best[is_patched], seconds_each(case, calls))
    return Times(*best)


def measure(case: Case) -> Iterator[tuple[str, Times]]:
    seconds_each(case, [case.arguments(0)])
    calls = max(1, min(6, int(5e-4 / seconds_each(case, [case.arguments(0)]))))
    for shapes, growths in ("repeated", itertools.repeat(0)), ("new", itertools.count(1)):
        times = race(case, growths, calls, rounds=2)
        yield shapes, race(case, growths, calls, rounds=6) if times.is_loss() else times


def sweep(kind: str, first_seed: int, seconds: float) -> None:
    found: dict[str, list[Times]] = {"repeated": [], "new": []}
    seed, end = first_seed, time.monotonic() + seconds
    while time.monotonic() < end:
        case = KINDS[kind](random.Random(seed))
        for shapes, times in measure(case):
            found[shapes].append(times)
            if times.is_loss():
                operands = [x for x in case.arguments(0) if hasattr(x, "shape")]
                print(
                    f"  seed {seed}, {shapes}: {times.plain * 1e6:.1f} -> {times.patched * 1e6:.1f} us,",
                    case.function.__name__,
                    operands[0].dtype,
                    *[tuple(x.shape) for x in operands],
                )
        seed += 1
    for shapes, races in found.items():
        mean = statistics.geometric_mean(times.plain / times.patched for times in races)
        lost = statistics.mean(times.is_loss() for times in races)
        print(f"{kind}, {shapes} shapes: {mean:.2f}x, and {lost:.1%} of {len(races)} lose")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="+", choices=KINDS)
    parser.add_argument("--seconds", type=float, default=60, help="for each kind")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for kind in options.kinds:
        sweep(kind, options.seed * 10**6, options.seconds)


if __name__ == "__main__":
    main()

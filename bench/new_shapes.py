"""Times calls whose sizes have never been seen, as in decoding, and watches memory over a million of them."""

from __future__ import annotations

import itertools
import resource
import time
from collections.abc import Callable

import torch

import fasteinsum

Operands = list[torch.Tensor]
SMALL = list(itertools.product(range(2, 18), repeat=3))
CASES: dict[str, Callable[[], list[Operands]]] = {
    "ij,jk->ik": lambda: [[torch.ones(i, j), torch.ones(j, k)] for i, j, k in SMALL],
    "bi,bj->bij": lambda: [[torch.ones(b, i), torch.ones(b, j)] for b, i, j in SMALL],
    "bhd,bhsd->bhs": lambda: [[torch.ones(1, h, d), torch.ones(1, h, s, d)] for h, d, s in SMALL],
    "bhs,bhsd->bhd": lambda: [[torch.ones(1, 8, s), torch.ones(1, 8, s, 64)] for s in range(1, 257)],
    "hd,sd,se->he": lambda: [
        [torch.ones(8, 64), torch.ones(s, 64), torch.ones(s, 64)] for s in range(1, 513)
    ],
    "ij,jk,kl->il": lambda: [
        [torch.ones(i, j), torch.ones(j, k), torch.ones(k, 4)] for i, j, k in SMALL[::4]
    ],
}


def seconds_per_call(einsum: Callable[..., torch.Tensor], equation: str, calls: list[Operands]) -> float:
    fasteinsum.cache_clear()
    start = time.perf_counter()
    for operands in calls:
        einsum(equation, *operands)
    return (time.perf_counter() - start) / len(calls)


def main() -> None:
    for equation, make in CASES.items():
        calls = make()
        rounds = [
            [seconds_per_call(einsum, equation, calls) for einsum in (fasteinsum.einsum, torch.einsum)]
            for _ in range(7)
        ]
        ours, theirs = map(min, zip(*rounds, strict=True))
        print(f"{equation:16} {ours * 1e6:6.1f} us, torch {theirs * 1e6:6.1f} us: {theirs / ours:.1f}x")

    memory = torch.ones(10_000)
    for count, (i, j, k) in enumerate(itertools.product(range(1, 101), repeat=3), 1):
        fasteinsum.einsum("ij,jk->ik", memory[: i * j].view(i, j), memory[: j * k].view(j, k))
        if count in (200_000, 1_000_000):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            print(f"Peak resident size after {count:,} shapes: {peak:,} (KiB on Linux)")


if __name__ == "__main__":
    main()

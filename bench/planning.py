"""Times the first call of networks of many small operands, which is nearly all planning."""

from __future__ import annotations

import time

import torch
from tabulate import tabulate

import fasteinsum

NETWORKS = {
    "chain": lambda n, count: [n, n + 1],
    "ring": lambda n, count: [n, (n + 1) % count],
    "star": lambda n, count: [0, n + 1],
    "tree": lambda n, count: [n // 2, n + 1],
    "one pair of labels": lambda n, count: [0, 1],
    "disjoint": lambda n, count: [2 * n, 2 * n + 1],
    "cliques": lambda n, count: [count + n // 50, n // 2],
}
COUNTS = 3_000, 30_000


def seconds(labels_of, count: int, **options) -> float:
    matrix = torch.eye(2, requires_grad=options.pop("requires_grad", False))
    arguments = [x for n in range(count) for x in (matrix, labels_of(n, count))]
    start = time.process_time()
    fasteinsum.einsum(*arguments, [], **options)
    return time.process_time() - start


def main() -> None:
    rows = []
    for name, labels_of in NETWORKS.items():
        for options in ({}, {"requires_grad": True}):
            few, many = (seconds(labels_of, count, **options) for count in COUNTS)
            rows.append([name, ", ".join(options), few, many, many / few])
    print(
        tabulate(
            rows, ["network", "", *(f"{count:,} operands, s" for count in COUNTS), "ratio"], floatfmt=".2f"
        )
    )


if __name__ == "__main__":
    main()

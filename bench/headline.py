#!/usr/bin/env python3
"""Print the README's table: einsums that many people know, beside torch.einsum.

It runs a second time under as_on_intel, for the last column.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch

import fasteinsum
from fasteinsum._cli.workbench import best_seconds, relative_error
from fasteinsum._core.units import format_seconds

WORKLOADS = {
    "AlphaFold's triangle update": ("ikc,jkc->ijc", [(256, 256, 128)] * 2, torch.float32),
    "A gate on 22 qubits": ("ab,ibj->iaj", [(2, 2), (1 << 11, 2, 1 << 10)], torch.complex64),
    "A term of coupled cluster": ("ikac,jkbc->ijab", [(16, 16, 64, 64)] * 2, torch.float64),
    "100,000 rotations": ("nij,njk->nik", [(100_000, 3, 3)] * 2, torch.float32),
    "Attention's scores": ("bihd,bjhd->bhij", [(4, 512, 8, 64)] * 2, torch.float32),
    "Two 4 by 4 matrices": ("ij,jk->ik", [(4, 4)] * 2, torch.float32),
    "Two 2,000 by 2,000 matrices": ("ij,jk->ik", [(2000, 2000)] * 2, torch.float32),
}


def seconds_of_both(equation, shapes, dtype):
    """torch's and ours. They take turns, so that drift hits both alike."""
    operands = [torch.randn(shape, dtype=dtype) for shape in shapes]
    calls = [
        lambda einsum=einsum: einsum(equation, *operands) for einsum in (torch.einsum, fasteinsum.einsum)
    ]
    assert relative_error(calls[1](), calls[0]()) < 1e-4
    rounds = [[best_seconds(call, budget=0.2) for call in calls] for _ in range(3)]
    return [min(times) for times in zip(*rounds, strict=True)]


if __name__ == "__main__":
    times = [seconds_of_both(*workload) for workload in WORKLOADS.values()]
    if sys.argv[1:] == ["--json"]:
        sys.exit(print(json.dumps(times)))
    command = [Path(__file__).with_name("as_on_intel"), sys.executable, __file__, "--json"]
    fair = json.loads(subprocess.check_output(command))
    print("| Work | Equation | `torch.einsum` | `fasteinsum.einsum` | Speed-up | With MKL at its best |")
    print("|---|---|--:|--:|--:|--:|")
    for (name, (equation, *_)), (theirs, ours), (best, again) in zip(
        WORKLOADS.items(), times, fair, strict=True
    ):
        cells = format_seconds(theirs), format_seconds(ours), f"{theirs / ours:.1f}", f"{best / again:.1f}"
        print(f"| {name} | `{equation}` | {' | '.join(cells)} |")

#!/usr/bin/env python3
"""Time einsums that many people know, beside torch.einsum. These are the rows of the README's table."""

import argparse
import json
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write each equation, torch's seconds and ours here")
    args, found = parser.parse_args(), {}
    for name, (equation, shapes, dtype) in WORKLOADS.items():
        theirs, ours = seconds_of_both(equation, shapes, dtype)
        found[name] = equation, theirs, ours
        print(f"  {name:34} {format_seconds(theirs):>10} {format_seconds(ours):>10} {theirs / ours:6.2f}x")
    if args.json:
        args.json.write_text(json.dumps(found))

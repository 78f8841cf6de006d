#!/usr/bin/env python3
"""Time every spelling of a tiny call with and without the patch. A figure is the original's time over ours.

    python overheads.py [WORD...] [--worst 0.95]

Calls that are passed on to the original count too: their cost is what the patch adds.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy
import torch

import fasteinsum


class Marked(numpy.ndarray):
    pass


class Tagged(torch.Tensor):
    pass


def calls():
    m, v, out = numpy.ones((3, 3)), numpy.ones(3), numpy.empty(3)
    gate, state = numpy.ones((2, 2, 2, 2), complex), numpy.ones((2,) * 8, complex)
    mapped = numpy.memmap(tempfile.TemporaryFile(), float, "w+", shape=(3, 3))
    marked, objects, swapped, single = m.view(Marked), m.astype(object), m.astype(">f8"), m.astype("f4")
    x, y = torch.ones(3, 3), torch.ones(3)
    tagged, leaf, meta = x.as_subclass(Tagged), x.clone().requires_grad_(), x.to("meta")

    def under_default_device():
        with torch.device("cpu"):
            return [torch.einsum("ij,j", x, y) for _ in range(4)]

    def under_autocast():
        with torch.autocast("cpu"):
            return [torch.einsum("ij,jk", x, x) for _ in range(4)]

    return {
        "numpy string": lambda: numpy.einsum("ij,j", m, v),
        "numpy sublists": lambda: numpy.einsum(m, [0, 1], v, [1], [0]),
        "numpy sublists, ellipsis": lambda: numpy.einsum(m, [..., 1], v, [1]),
        "numpy sublists, gate": lambda: numpy.einsum(
            gate,
            [8, 9, 2, 5],
            state,
            range(8),
            [0, 1, 8, 3, 4, 9, 6, 7],
            dtype=complex,
            casting="safe",
            order="K",
        ),
        "numpy dtype=": lambda: numpy.einsum("ij,j", m, v, dtype=float),
        "numpy order=": lambda: numpy.einsum("ij,j", m, v, order="C"),
        "numpy out=": lambda: numpy.einsum("ij,j", m, v, out=out),
        "numpy optimize=False": lambda: numpy.einsum("ij,j", m, v, optimize=False),
        "numpy optimize=True": lambda: numpy.einsum("ij,jk,k", m, m, v, optimize=True),
        "numpy list operand": lambda: numpy.einsum("ij,j", m, [1.0, 2.0, 3.0]),
        "numpy scalar operand": lambda: numpy.einsum(",j", 2.0, v),
        "numpy mixed dtypes": lambda: numpy.einsum("ij,j", single, v),
        "numpy scalar result": lambda: numpy.einsum("i,i", v, v),
        "numpy transpose view": lambda: numpy.einsum("ij->ji", m),
        "numpy diagonal view": lambda: numpy.einsum("ii->i", m),
        "numpy trace": lambda: numpy.einsum("ii", m),
        "numpy memmap": lambda: numpy.einsum("ij,j", mapped, v),
        "numpy subclass": lambda: numpy.einsum("ij,j", marked, v),
        "numpy objects": lambda: numpy.einsum("ij,j", objects, v),
        "numpy big-endian": lambda: numpy.einsum("ij,j", swapped, v),
        "numpy tensordot": lambda: numpy.tensordot(m, m, 1),
        "numpy tensordot, axes": lambda: numpy.tensordot(gate, state, axes=([2, 3], (2, 5))),
        "numpy tensordot, subclass": lambda: numpy.tensordot(marked, m, 1),
        "torch string": lambda: torch.einsum("ij,j", x, y),
        "torch operand list": lambda: torch.einsum("ij,j", [x, y]),
        "torch sublists": lambda: torch.einsum(x, [0, 1], y, [1], [0]),
        "torch view": lambda: torch.einsum("ij->ji", x),
        "torch gradient": lambda: torch.einsum("ij,j->", leaf, y).backward(),
        "torch subclass": lambda: torch.einsum("ij,j", tagged, y),
        "torch meta": lambda: torch.einsum("ij,jk", meta, meta),
        "torch default device": under_default_device,
        "torch autocast": under_autocast,
        "torch vmap": lambda: torch.vmap(lambda row: torch.einsum("j,j", row, y))(x),
        "torch tensordot": lambda: torch.tensordot(x, x, ([0], [1])),
    }


def seconds(call, count=200):
    call()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--worst", type=float, default=0, help="least single ratio")
    parser.add_argument("--json", type=Path, help="write the ratios here")
    args, ratios = parser.parse_args(), {}
    for name, call in calls().items():
        if any(word in name for word in args.words):
            plain, patched = [], []
            for _ in range(9):
                plain.append(seconds(call))
                with fasteinsum.patch(numpy=True):
                    patched.append(seconds(call))
            ratios[name] = min(plain) / min(patched)
            print(
                f"  {name:28} {min(plain) * 1e6:8.1f} us {min(patched) * 1e6:8.1f} us {ratios[name]:6.2f}x",
                flush=True,
            )
    worst = min(ratios, key=ratios.get)
    print(
        f"{len(ratios)} spellings: {statistics.geometric_mean(ratios.values()):.2f}x; "
        f"{sum(r < 0.9 for r in ratios.values())} under 0.9, worst {ratios[worst]:.2f} {worst}"
    )
    if args.json:
        args.json.write_text(json.dumps(ratios))
    return ratios[worst] < args.worst


if __name__ == "__main__":
    sys.exit(main())

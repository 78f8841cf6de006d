#!/usr/bin/env python3
"""Measure the tables of docs/performance.md and the README, and write them and the chart in place.

    python bench/figures.py --processor "AMD Zen 5"                  # all, which takes an hour or more
    python bench/figures.py --processor "AMD Zen 5" headline kinds   # only these

In the pages, a table lies between <!-- its name --> and <!-- end -->. Let nothing else run meanwhile.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median

import numpy
import torch

from fasteinsum._cli.plots import draw_speedups
from fasteinsum._core.units import format_seconds
from fasteinsum._extension import engine
from suites import SUITES
from workloads import PROGRAMS

BENCH = Path(__file__).resolve().parent
PAGES = BENCH.parent / "README.md", BENCH.parent / "docs/performance.md"
CHART = BENCH.parent / "docs/speedups.svg"
SHIPPED, AT_BEST = "As torch ships", "With MKL at its best"
RIVALS = {"torch": "torch", "numpy": "NumPy", "tblis": "TBLIS", "jax": "JAX"}
KINDS = {
    "attention": "Attention under the patch",
    "attention_equations": "`fasteinsum.attention`",
    "convolutions": "Convolutions",
    "gathers": "`one_hot`",
    "matmul": "`@` on tensors",
    "layers": "Linear layers",
    "array_products": "Products of arrays",
    "sparse": "Sparse operands",
    "zeros": "Mostly zeros",
    "copies": "Permuted copies",
    "numbers": "Narrow and mixed dtypes",
    "semirings": "Semirings",
}


HELD_TO_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def measure(script, *words, at_best=False, settings=()):
    """What the script writes with --json. A wrong result fails it, and so this program."""
    # These make NumPy run an older kernel, which would flatter us.
    environment = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    environment.update(settings)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "figures.json")
        command = [sys.executable, BENCH / script, *words, "--json", file]
        subprocess.run([BENCH / "as_on_intel"] * at_best + command, env=environment, check=True)
        return json.loads(file.read_text())


def both_ways(script, *words):
    return measure(script, *words), measure(script, *words, at_best=True)


def rounded(ratio):
    return f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 1.1 else 2}f}"


def mean_and_worst(ratios):
    return f"{rounded(geometric_mean(ratios))} ({rounded(min(ratios))})"


# Each of the next functions gives the rows of a table, its header first.


def headline():
    shipped, at_best = both_ways("headline.py")
    yield "Work", "Equation", "`torch.einsum`", "`fasteinsum.einsum`", "Speed-up", AT_BEST
    for name, (equation, theirs, ours) in shipped.items():
        _, best, again = at_best[name]
        times = format_seconds(theirs), format_seconds(ours)
        yield name, f"`{equation}`", *times, rounded(theirs / ours), rounded(best / again)


def speedups(cases, rival):
    """On the cases that it can run."""
    return {name: times[rival] / times["fasteinsum"] for name, times in cases.items() if rival in times}


def suites():
    shipped = measure("scoreboard.py", *SUITES, "--peers", ",".join(RIVALS))
    at_best = measure("scoreboard.py", *SUITES, at_best=True)
    torch_name, *others = RIVALS.values()
    header, bars = (torch_name, "torch, MKL at its best", *others, "The fastest of all"), {}
    yield "Suite", "Cases", *header
    for suite, cases in shipped.items():
        columns = [speedups(cases, rival) for rival in RIVALS]
        columns.insert(1, speedups(at_best[suite], "torch"))
        columns.append({name: min(column[name] for column in columns if name in column) for name in cases})
        yield f"`{suite}`", str(len(cases)), *(mean_and_worst(column.values()) for column in columns)
        bars[suite] = {header[n]: geometric_mean(columns[n].values()) for n in (0, 1, -1)}
    draw_speedups(bars, "Speed-up by suite (geometric mean)", CHART)


def kinds():
    runs = both_ways("kinds.py", *KINDS)
    tiny_calls = both_ways("overheads.py")
    yield "Kind", "Cases", SHIPPED, AT_BEST
    rows = {label: [run[kind] for run in runs] for kind, label in KINDS.items()}
    for label, (shipped, at_best) in (rows | {"Tiny calls under the patch": tiny_calls}).items():
        yield label, str(len(shipped)), mean_and_worst(shipped.values()), mean_and_worst(at_best.values())


def avx2():
    """It needs a build with FASTEINSUM_KERNELS=all."""
    names = "attention", "convolutions"
    runs = [measure("kinds.py", *names, at_best=at_best, settings=HELD_TO_AVX2) for at_best in (False, True)]
    yield "Held to AVX2", "Cases", SHIPPED, AT_BEST
    for kind in names:
        yield KINDS[kind], str(len(runs[0][kind])), *(mean_and_worst(run[kind].values()) for run in runs)


def programs(*prefixes, rounds=1):
    runs = both_ways(
        "programs.py", *(name for name in PROGRAMS if name.startswith(prefixes)), "--rounds", str(rounds)
    )
    yield "Program", SHIPPED, AT_BEST
    for name in runs[0]:
        yield f"`{name}`", *(rounded(run[name]) for run in runs)
    yield "**Median**", *(f"**{rounded(median(run.values()))}**" for run in runs)


def runtimes():
    shipped, at_best = both_ways("runtimes.py")
    yield "MiniLM in float32", *shipped
    for name in next(iter(shipped.values())):
        yield name, *(format_seconds(times[name]) for times in shipped.values())
        if name == "torch":
            yield "torch, MKL at its best", *(format_seconds(times[name]) for times in at_best.values())


TABLES = {
    "headline": headline,
    "suites": suites,
    "kinds": kinds,
    "avx2": avx2,
    "pretrained": lambda: programs("pretrained"),
    "language": lambda: programs("language"),
    "diffusion": lambda: programs("diffusion"),
    "runtimes": runtimes,
    "tensor programs": lambda: programs(
        "circuit", "dmrg", "quimb", "e3nn", "per_sample", "vmap", "attention", rounds=3
    ),
    "libraries": lambda: programs("library", "science", "pyscf", "numpy"),
}


def as_markdown(rows):
    header, *body = rows
    rule = [
        "--:" if cell.strip("*")[0].isdigit() and column else "---" for column, cell in enumerate(body[0])
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *body))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(map(repr, TABLES))}")
    parser.add_argument("--processor", required=True, help="its name, for the line under each table")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"there is no table {min(unknown)!r}")
    vectors = engine.machine()["instruction_set"].upper()
    versions = f"torch {torch.__version__.partition('+')[0]} and NumPy {numpy.__version__}"
    caption = f"*{torch.get_num_threads()} cores of {args.processor} with {vectors}, {versions}.*"
    for name in args.tables or TABLES:
        text = f"<!-- {name} -->\n\n{as_markdown(TABLES[name]())}\n{caption}\n\n<!-- end -->"
        for page in PAGES:
            old = page.read_text(encoding="utf-8")
            page.write_text(re.sub(f"(?s)<!-- {name} -->.*?<!-- end -->", text, old), encoding="utf-8")


if __name__ == "__main__":
    main()

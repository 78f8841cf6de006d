"""Show the steps, copies and memory of a contraction, without allocating its operands."""

from __future__ import annotations

import argparse

import torch

from .._plan import plan
from .._tune import tune
from .arguments import add_common, dtype, read_contraction


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("equation", metavar="EQUATION", help='in quotes, such as "bid,bjd->bij"')
    add_common(parser, "the contraction tree")
    parser.add_argument(
        "--optimize", default="auto", help="an opt_einsum strategy, or False for left to right"
    )
    parser.add_argument("--out-dtype", type=dtype, help="a wider dtype for the result")
    parser.add_argument(
        "--tune", action="store_true", help="show the kernels that tuning has chosen on this GPU"
    )
    parser.add_argument("--memory-limit", metavar="AMOUNT", help="such as 256MiB")


def run(arguments: argparse.Namespace) -> None:
    equation, shapes = read_contraction(arguments)
    if arguments.tune and arguments.device.type == "cuda" and torch.cuda.is_available():
        torch.cuda.init()
        tune()
    planned = plan(
        equation,
        *shapes,
        optimize={"false": False, "true": True}.get(arguments.optimize.lower(), arguments.optimize),
        out_dtype=arguments.out_dtype,
        memory_limit=arguments.memory_limit,
        dtype=arguments.dtype,
        device=arguments.device,
    )
    print(planned)
    if arguments.plot:
        from .plots import draw_tree

        draw_tree(planned, arguments.plot)

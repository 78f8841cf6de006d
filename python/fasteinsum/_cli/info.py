"""Print what a bug report needs."""

from __future__ import annotations

import argparse
import platform
import sys
from importlib import metadata

import torch
from tabulate import tabulate

from .. import __version__
from .._extension import BUILT_WITH, LOADED, ROUTE, WHY_NOT_LOADED, engine
from .._report.units import format_bytes
from . import check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="also test the devices, in under a minute")


def facts() -> dict[str, str]:
    found = {
        "fasteinsum": __version__,
        "extension": "loaded" if LOADED else f"not loaded: {WHY_NOT_LOADED}",
        "built with torch": BUILT_WITH or "none",
        "torch": str(torch.__version__),
        "opt_einsum": metadata.version("opt_einsum"),
        "numpy": metadata.version("numpy"),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "CPU route": ROUTE if LOADED else "torch.einsum",
        "threads": str(torch.get_num_threads()),
        "accelerator": str(torch.accelerator.current_accelerator(check_available=True) or "none"),
    }
    if torch.cuda.is_available():
        found["GPU"] = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    found["triton"] = next((package.version for package in metadata.distributions(name="triton")), "none")
    if LOADED:
        found["instruction set"], *caches = engine.machine()
        found["caches assumed"] = ", ".join(f"L{n} {format_bytes(size)}" for n, size in enumerate(caches, 1))
    return found


def run(arguments: argparse.Namespace) -> None:
    checked = check.outcomes() if arguments.check else {}
    print(tabulate((facts() | checked).items(), tablefmt="plain", disable_numparse=True))
    if (checked and not LOADED) or any(outcome.startswith("FAILED") for outcome in checked.values()):
        sys.exit(1)

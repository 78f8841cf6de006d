"""Print what a bug report needs."""

from __future__ import annotations

import argparse
import platform
from importlib import metadata

import torch
from tabulate import tabulate

from .. import __version__
from .._extension import BUILT_WITH, LOADED, ROUTE, WHY_NOT_LOADED, engine
from .._report.units import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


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
        "CPU route": ROUTE,
        "threads": str(torch.get_num_threads()),
        "accelerator": str(torch.accelerator.current_accelerator(check_available=True) or "none"),
    }
    if LOADED:
        found["instruction set"], *caches = engine.machine()
        found["caches assumed"] = ", ".join(f"L{n} {format_bytes(size)}" for n, size in enumerate(caches, 1))
    return found


def run(arguments: argparse.Namespace) -> None:
    print(tabulate(facts().items(), tablefmt="plain", disable_numparse=True))

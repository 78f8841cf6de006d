"""Print what a bug report needs."""

from __future__ import annotations

import argparse
import platform
import sys
from importlib import metadata
from typing import Any

from tabulate import tabulate

from .. import __version__
from .._core.units import format_bytes
from .._extension import ROUTE, engine, torch_bindings
from . import check
from .workbench import load_torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="also test the devices, in under a minute")


def _torchs_facts() -> dict[str, str]:
    import torch

    from .._torch.binding import LOADED, WHY_NOT_LOADED

    found = {
        "torch": str(torch.__version__),
        "extension": "loaded" if LOADED else f"not loaded: {WHY_NOT_LOADED}",
        "kernels for CPU tensors": "fasteinsum's" if LOADED and ROUTE == "native" else "torch's",
        "threads": str(engine.host_threads()),
        "accelerator": str(torch.accelerator.current_accelerator(check_available=True) or "none"),
    }
    if torch.cuda.is_available():
        found["GPU"] = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    return found | {
        "triton": next((package.version for package in metadata.distributions(name="triton")), "none")
    }


def facts() -> dict[str, str]:
    without_torch = {
        "torch": "none",
        "extension": "loaded"
        if engine.SUITS_PROCESSOR
        else "not loaded: it has no kernels for this processor",
    }
    libraries = _torchs_facts() if load_torch() else without_torch
    machine: Any = engine.machine()
    return {
        "fasteinsum": __version__,
        "built with torch": ", ".join(torch_bindings()) or "none",
        **libraries,
        "opt_einsum": metadata.version("opt_einsum"),
        "numpy": metadata.version("numpy"),
        "threads for arrays": str(engine.thread_count()),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "instruction set": machine["instruction_set"],
        "matrix unit": "AMX" if engine.has_matrix_unit() else "none",
        "caches assumed": ", ".join(f"L{n} {format_bytes(machine[f'l{n}'])}" for n in (1, 2, 3)),
    }


def run(arguments: argparse.Namespace) -> None:
    found, checked = facts(), check.outcomes() if arguments.check else {}
    print(tabulate((found | checked).items(), tablefmt="plain", disable_numparse=True))
    if (checked and found["extension"] != "loaded") or any(x.startswith("FAILED") for x in checked.values()):
        sys.exit(1)

"""The compiled parts: the engine with its binding for arrays, and a binding for each release of torch."""

from __future__ import annotations

import os
import shlex
import sys
import warnings
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from . import _engine as engine

__all__ = ["REBUILD", "ROUTE", "engine", "torch_bindings"]

REBUILD = (
    "To build it for this environment, run this in a checkout of its source: "
    f"{shlex.quote(sys.executable)} -m pip install --force-reinstall --no-deps --no-cache-dir ."
)
ROUTE = os.environ.get("FASTEINSUM_ENGINE", "").strip().lower() or "native"
if ROUTE not in ("native", "aten"):
    raise ImportError(f"FASTEINSUM_ENGINE must be 'native' or 'aten', not {ROUTE!r}")

engine.set_switches(aten_on_cpu=ROUTE == "aten")
if not engine.SUITS_PROCESSOR:
    warnings.warn(
        "fasteinsum was built without FASTEINSUM_KERNELS=all, for wider vectors than this processor has, "
        f"so it falls back to numpy.einsum. {REBUILD}",
        stacklevel=2,
    )


def torch_bindings() -> dict[str, Path]:
    """The folder of each, by the release of torch that it is for, such as "2.13"."""
    files = sorted(Path(__file__).parent.glob(f"torch_*/_C{EXTENSION_SUFFIXES[0]}"))
    return {".".join(file.parent.name.split("_")[1:]): file.parent for file in files}

"""Loads the C++ engine, if this build has one for this torch and this processor."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from . import _caches, _equation, _planner
from ._torch import internals

REBUILD = (
    "With a supported torch, install it again from source: "
    "pip install --force-reinstall --no-deps --no-cache-dir CHECKOUT"
)
ROUTE = os.environ.get("FASTEINSUM_ENGINE", "").strip().lower() or "native"
if ROUTE not in ("native", "aten"):
    raise ImportError(f"FASTEINSUM_ENGINE must be 'native' or 'aten', not {ROUTE!r}")

_BINDINGS = {
    ".".join(file.parent.name.split("_")[1:]): file.parent
    for file in sorted(Path(__file__).with_name("_bindings").glob(f"torch_*/_C{EXTENSION_SUFFIXES[0]}"))
}
BUILT_WITH = ", ".join(_BINDINGS)


def _load() -> str | None:
    """Makes fasteinsum._C the binding for this torch, or says why there is none."""
    if not _BINDINGS:
        return "fasteinsum's extension has not been built"
    # Another minor release's binding can abort the process. Patch releases keep the C++ interface.
    folder = _BINDINGS.get(".".join(str(torch.__version__).split(".")[:2]))
    if folder is None:
        return f"fasteinsum was built for torch {BUILT_WITH}, but this is torch {torch.__version__}"
    sys.modules["fasteinsum"].__path__.append(str(folder))
    if not importlib.import_module("fasteinsum._C").SUITS_PROCESSOR:
        used = torch.backends.cpu.get_cpu_capability()
        return f"fasteinsum was built without FASTEINSUM_KERNELS=all, for wider vectors than torch's {used}"
    return None


WHY_NOT_LOADED = _load()
LOADED = WHY_NOT_LOADED is None


class _Missing:
    def __getattr__(self, name: str) -> object:
        raise RuntimeError(f"{WHY_NOT_LOADED}, and this needs it. {REBUILD}")

    def try_einsum(self, *arguments: object) -> None:
        return None

    try_tensors = try_into = try_numpy = try_einsum

    def obstacle(self, operands: object) -> str:
        return "the extension is not loaded"

    def divert(self, observe: object) -> None:
        """Every call already goes through Python."""

    def cache_info(self) -> tuple[int, int, int, int]:
        return 0, 0, 0, 0

    def cache_clear(self) -> None:
        """There are no plans."""


if TYPE_CHECKING or LOADED:
    from . import _C as engine

    engine.set_planner(_planner.consult, _equation.EinsumError, internals.opt_einsum_flag_scopes())
    os.register_at_fork(before=engine.end_idle_threads)
    engine.set_switches(aten_on_cpu=ROUTE == "aten")
else:
    warnings.warn(f"{WHY_NOT_LOADED}, so it falls back to torch.einsum. {REBUILD}", stacklevel=2)
    engine = _Missing()

__all__ = ["engine"]


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int
    currsize: int


def cache_info() -> CacheInfo:
    """The plan cache's statistics. Each call that reaches the engine is one hit or one miss."""
    return CacheInfo(*engine.cache_info())


def cache_clear() -> None:
    """Forget every plan, reset the statistics, and return spare memory to the system."""
    engine.cache_clear()
    _caches.clear()

"""Loads the C++ engine, unless it was built for another torch."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from . import _caches, _equation, _planner
from ._torch import internals

REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir <the fasteinsum checkout or git URL>"
ROUTE = os.environ.get("FASTEINSUM_ENGINE", "").strip().lower() or "native"
if ROUTE not in ("native", "aten"):
    raise ImportError(f"FASTEINSUM_ENGINE must be 'native' or 'aten', not {ROUTE!r}")

_stamp = Path(__file__).with_name("built_with.txt")
BUILT_WITH = _stamp.read_text().strip() if _stamp.exists() else None
# Checked before the import, because loading against another torch can abort the process. Patch releases
# keep the C++ interface, and the wheel's requirement admits them.
LOADED = BUILT_WITH is not None and str(torch.__version__).split(".")[:2] == BUILT_WITH.split(".")[:2]
WHY_NOT_LOADED = (
    f"fasteinsum was built for torch {BUILT_WITH}, but this is torch {torch.__version__}"
    if BUILT_WITH
    else "fasteinsum's extension has not been built"
)


class _Missing:
    def __getattr__(self, name: str) -> object:
        raise RuntimeError(f"{WHY_NOT_LOADED}, and this needs it. Rebuild it: {REBUILD}")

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
    warnings.warn(f"{WHY_NOT_LOADED}, so it falls back to torch.einsum. Rebuild it: {REBUILD}", stacklevel=2)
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

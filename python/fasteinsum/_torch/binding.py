"""Loads the binding for this torch, if the build has one that suits it and the processor."""

from __future__ import annotations

import importlib
import os
import warnings
from typing import TYPE_CHECKING, Any

import torch

from .. import _extension
from .._extension import REBUILD, engine, torch_bindings
from .._extension.releases import NEWEST_TORCH
from .._order import planner
from . import internals

__all__ = ["LOADED", "WHY_NOT_LOADED", "binding"]


def _connect(loaded: Any) -> None:
    planner.flag_scopes[:] = internals.opt_einsum_flag_scopes()
    loaded.set_planner(planner)


def _load() -> str | None:
    """Makes _extension._C the binding for this torch, or says why there is none."""
    bindings, release = torch_bindings(), str(torch.__version__).split(".")[:2]
    # Another minor release's binding can abort the process. Patch releases keep the C++ interface.
    folder = bindings.get(".".join(release))
    if folder is None:
        built = f"for torch {', '.join(bindings)}" if bindings else "without torch"
        return f"fasteinsum was built {built}, but this is torch {torch.__version__}"
    _extension.__path__.append(str(folder))
    try:
        loaded = importlib.import_module(f"{_extension.__name__}._C")
    except ImportError as failure:  # as under a pre-release, which may lack a symbol
        return f"fasteinsum's binding does not fit torch {torch.__version__} ({failure})"
    if not loaded.SUITS_PROCESSOR:
        used = torch.backends.cpu.get_cpu_capability()
        return f"fasteinsum was built without FASTEINSUM_KERNELS=all, for wider vectors than torch's {used}"
    if tuple(map(int, release)) <= NEWEST_TORCH:
        _connect(loaded)
        return None
    from .assumptions import broken_assumption

    broken = broken_assumption(loaded.try_torch, lambda: _connect(loaded))
    engine.cache_clear()
    return broken and f"torch {torch.__version__} is newer than this fasteinsum, and differs ({broken})"


WHY_NOT_LOADED = _load()
LOADED = WHY_NOT_LOADED is None


class _Missing:
    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(f"{WHY_NOT_LOADED}, and this needs it. {REBUILD}")

    def obstacle(self, operands: object) -> str:
        return "the binding for torch is not loaded"


if TYPE_CHECKING or LOADED:
    from .._extension import _C as binding

    engine.set_tensor_entry(binding.ENTRY)
    os.register_at_fork(before=binding.end_idle_threads)
else:
    warnings.warn(f"{WHY_NOT_LOADED}, so on tensors it falls back to torch.einsum. {REBUILD}", stacklevel=1)
    binding = _Missing()

"""Loads the binding for this torch, if the build has one that suits it and the processor."""

from __future__ import annotations

import importlib
import os
import warnings
from typing import TYPE_CHECKING, Any

import torch

from .. import _extension
from .._extension import REBUILD, engine, torch_bindings
from .._order import planner
from . import internals

__all__ = ["LOADED", "WHY_NOT_LOADED", "binding"]


def _load() -> str | None:
    """Makes _extension._C the binding for this torch, or says why there is none."""
    bindings = torch_bindings()
    # Another minor release's binding can abort the process. Patch releases keep the C++ interface.
    folder = bindings.get(".".join(str(torch.__version__).split(".")[:2]))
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
    return None


WHY_NOT_LOADED = _load()
LOADED = WHY_NOT_LOADED is None


class _Missing:
    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(f"{WHY_NOT_LOADED}, and this needs it. {REBUILD}")

    def obstacle(self, operands: object) -> str:
        return "the binding for torch is not loaded"


if TYPE_CHECKING or LOADED:
    from .._extension import _C as binding

    planner.flag_scopes += internals.opt_einsum_flag_scopes()
    binding.set_planner(planner)
    engine.set_tensor_entry(binding.ENTRY)
    os.register_at_fork(before=binding.end_idle_threads)
else:
    warnings.warn(f"{WHY_NOT_LOADED}, so on tensors it falls back to torch.einsum. {REBUILD}", stacklevel=1)
    binding = _Missing()

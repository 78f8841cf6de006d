"""The functions behind NumPy's C dispatchers. They are private, so each is None if NumPy has dropped it."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

import numpy

from .._core.swap import copy_of


def _private(module: str, name: str) -> Any:
    return getattr(sys.modules.get(f"numpy._core.{module}"), name, None)


def _behind(dispatcher: Any) -> types.FunctionType | None:
    function = getattr(dispatcher, "__wrapped__", None)
    return function if isinstance(function, types.FunctionType) else None


EINSUM, TENSORDOT = _behind(_private("einsumfunc", "einsum")), _behind(_private("numeric", "tensordot"))
original_einsum: Callable[..., Any] = copy_of(EINSUM) if EINSUM else numpy.einsum
original_tensordot: Callable[..., Any] = copy_of(TENSORDOT) if TENSORDOT else numpy.tensordot
KRON = _behind(numpy.kron)
original_kron: Callable[..., Any] = copy_of(KRON) if KRON else numpy.kron
plain_einsum = _private("einsumfunc", "c_einsum") or original_einsum  # all that it calls without `optimize`

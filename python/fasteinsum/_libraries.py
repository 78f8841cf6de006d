"""Tells tensors from arrays, without importing torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy

from ._core.call import Library
from ._numpy.adapter import ARRAYS
from ._numpy.sparse import SPARSE_ARRAYS, maker_of
from ._sparse.library import SparseLibrary
from ._sparse.one_hot import OneHot

if TYPE_CHECKING:
    from ._torch.sparse import SparseTensors


def tensors() -> Library:
    """Imports torch."""
    from ._torch.adapter import TENSORS

    return TENSORS


def torch_is_loaded() -> bool:
    return sys.modules.get("torch") is not None


def is_array(operand: object) -> bool:
    return isinstance(operand, numpy.ndarray | numpy.generic)


def is_for_torch(operand: object) -> bool:
    """A tensor, or something like an fx proxy that torch hands its calls to."""
    return hasattr(type(operand), "__torch_function__")


def sparse_library_of(operands: Sequence[Any]) -> SparseLibrary | None:
    """None unless an operand is sparse or one-hot."""
    for operand in operands:
        if type(operand) is OneHot:
            return _sparse_tensors() if is_for_torch(operand.indices) else SPARSE_ARRAYS
        if maker_of(operand):
            return SPARSE_ARRAYS
        if is_for_torch(operand) and _sparse_tensors().holds(operand):
            return _sparse_tensors()
    return None


@functools.cache
def _sparse_tensors() -> SparseTensors:
    from ._torch.sparse import SPARSE_TENSORS

    return SPARSE_TENSORS


def library_of(operands: Sequence[Any], also: Sequence[Any] = ()) -> Library:
    """Numbers and lists may stand beside an array. Beside a tensor, torch has the last word."""
    if any(map(is_for_torch, operands)):
        return tensors()
    has_array = any(map(is_array, operands))
    if not has_array and any(map(is_for_torch, also)):
        return tensors()
    for operand in operands:
        kind = type(operand)
        is_foreign = hasattr(kind, "__array_function__") or hasattr(kind, "__array_namespace__")
        if not is_array(operand) and (is_foreign or (not has_array and hasattr(operand, "shape"))):
            library = kind.__module__.partition(".")[0].replace("jaxlib", "jax")
            raise TypeError(
                f"fasteinsum takes torch tensors and NumPy arrays, not {library}'s {kind.__name__}. "
                f"Convert it with numpy.asarray, or use {library}'s own einsum."
            )
    if not has_array and operands:
        raise TypeError(
            f"einsum needs a tensor or an array among its operands, not only {type(operands[0]).__name__}"
        )
    return tensors() if not operands and torch_is_loaded() else ARRAYS

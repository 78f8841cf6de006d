"""An operand that is held as its indices."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy

from .._core import dtypes
from .._core.description import Outline
from .._core.equation import EinsumError, Shape


class OneHot:
    """What `one_hot` returns."""

    def __init__(self, indices: Any, size: int) -> None:
        self.indices, self.size = indices, size

    @property
    def shape(self) -> Shape:
        return (*self.indices.shape, self.size)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> Any:
        return self.indices.device

    def __repr__(self) -> str:
        return f"<one_hot of shape {self.shape}>"


def one_hot(indices: Any, size: int) -> OneHot:
    """An operand of shape `(*indices.shape, size)`, with a 1 at each index. It is never written out.

    Args:
        indices: A tensor or an array of integers from 0 to `size - 1`. Each call reads them anew.
        size: The length of the last axis.
    """
    if not hasattr(indices, "dtype"):
        indices = numpy.asarray(indices)
    name = getattr(indices.dtype, "kind", None) or str(indices.dtype)  # NumPy is slow to spell its dtypes
    if "int" not in name and name not in ("i", "u"):
        raise TypeError(f"one_hot takes integers, not {indices.dtype}")
    if name in ("torch.uint16", "torch.uint32", "torch.uint64"):  # which torch can hardly use
        indices = indices.long()
    size = operator.index(size)
    if not 0 <= size < 1 << 58:
        raise EinsumError(f"one_hot takes a size from 0 to 2^58, not {size}")
    return OneHot(indices, size)


def bare(operands: Sequence[Any]) -> tuple[Any, ...]:
    """With each one-hot operand's indices in its place."""
    return tuple([x.indices if type(x) is OneHot else x for x in operands])


def with_dtypes_of_others(outlines: Sequence[Outline]) -> tuple[Outline, ...]:
    """A one-hot operand borrows another's dtype, and so changes no result's. Alone, it is int64."""
    others = [x.dtype for x in outlines if not x.is_one_hot] or ["int64"]
    dtype = next((name for name in others if not dtypes.is_exact(name)), others[0])
    return tuple(x._replace(dtype=dtype) if x.is_one_hot else x for x in outlines)

"""The two functions that opt_einsum and cotengra look for in a back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy

from ._core.entries import add_entry
from ._core.equation import error, parse, tensordot_equation
from ._einsum import einsum
from ._extension import engine
from ._libraries import is_for_torch, library_of, sparse_library_of
from ._numpy.internals import original_tensordot
from ._numpy.patch import read_tensordot

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray
    from torch import Tensor

    Array = NDArray[Any]

Axes = int | Sequence[int | Sequence[int]]
_Operand = TypeVar("_Operand")


@overload
def tensordot(
    a: Array, b: ArrayLike, axes: Axes = ..., *, dims: Axes = ..., out: Array | None = None
) -> Array: ...
@overload
def tensordot(
    a: Tensor, b: Tensor, axes: Axes = ..., *, dims: Axes = ..., out: Tensor | None = None
) -> Tensor: ...


def tensordot(a: Any, b: Any, axes: Any = None, *, dims: Any = None, out: Any = None) -> Any:
    """Sum over the last `axes` axes of a and the first of b, or over a pair of lists of axes.

    Args:
        axes: As in NumPy. The default is 2.
        dims: torch's name for `axes`.
        out: Where to write the result to.
    """
    if axes is not None and dims is not None:
        raise TypeError("tensordot takes `axes` or `dims`, which mean the same, but not both")
    axes = axes if axes is not None else 2 if dims is None else dims
    if type(a) is type(b) is numpy.ndarray and out is None and type(axes) in (int, tuple):
        result = _try_arrays(a, b, axes)
        if result is not None:
            return result
    if (is_for_torch(a) and is_for_torch(b)) or sparse_library_of((a, b)):
        return einsum(tensordot_equation(a.ndim, b.ndim, axes), a, b, out=out)
    if library_of((a, b)).name != "numpy":
        raise TypeError("tensordot takes two tensors or two arrays, and not one of each")
    a, b = numpy.asanyarray(a), numpy.asanyarray(b)
    equation = tensordot_equation(a.ndim, b.ndim, axes)
    lefts, rights = parse(equation, (a.shape, b.shape)).terms
    pairs = [(left, rights.index(label)) for left, label in enumerate(lefts) if label in rights]
    for left, right in pairs:
        if a.shape[left] != b.shape[right]:  # where einsum would broadcast
            raise error(f"tensordot: axes {left} and {right} differ in size.", equation, (a.shape, b.shape))
    if out is not None:
        return einsum(equation, a, b, out=out)
    return _of_arrays(a, b, ([left for left, _ in pairs], [right for _, right in pairs]))


def _of_arrays(a: Any, b: Any, axes: Any) -> Any:
    result = _try_arrays(a, b, axes)
    return original_tensordot(a, b, axes) if result is None else result


_try_arrays = engine.try_own_tensordot
add_entry(globals(), "_try_arrays", _of_arrays, read_tensordot)


def transpose(a: _Operand, axes: Sequence[int] | None = None) -> _Operand:
    """A view with the axes in the given order, or reversed."""
    operand: Any = a
    order = tuple(reversed(range(operand.ndim)) if axes is None else axes)
    view: _Operand = operand.transpose(order) if not is_for_torch(a) else operand.permute(order)
    return view

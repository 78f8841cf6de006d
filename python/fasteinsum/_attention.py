"""Attention, with an equation for its axes."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, overload

import numpy

from . import _einsum
from ._core.attention import check_dtypes, read_attention
from ._core.call import Call
from ._core.entries import add_entry
from ._core.equation import EinsumError, bind
from ._core.imports import when_imported
from ._extension import engine
from ._libraries import is_for_torch, library_of
from ._numpy.adapter import ARRAYS

if TYPE_CHECKING:
    from torch import Tensor

    from ._einsum import Array


@overload
def attention(
    equation: str,
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    *,
    scale: float | None = None,
    causal: bool | str = False,
) -> Array: ...
@overload
def attention(
    equation: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool | str = False,
) -> Tensor: ...


def attention(
    equation: str,
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    *,
    scale: float | None = None,
    causal: bool | str = False,
) -> Any:
    """einsum, softmax and einsum in one call, which never writes out the scores.

    In attention("bid,bjd,bje->bie", q, k, v), the labels that query and key share and the result lacks are
    the dot product. Those that key and value share and the result lacks are the softmax.

    Args:
        bias: Labelled by a fourth term. Floats are added to the scores, and bools hide those where they are
            false. A query that sees no key gives 0.
        scale: The factor of the dot product, by default one over the root of its length.
        causal: A query sees no key past its own position. Where that is unclear, give the position's label.
    """
    operands = (query, key, value) if bias is None else (query, key, value, bias)
    if _einsum.is_compiling():
        from ._torch.compiled_attention import trace_attention

        return trace_attention(_in_python, equation, operands, scale, causal)
    return _attend(equation, operands, scale, causal)


def _in_python(equation: str, operands: tuple[Any, ...], scale: Any, causal: bool | str) -> Any:
    if not isinstance(equation, str):
        raise TypeError(f"attention takes an equation first, not {type(equation).__name__}")
    if getattr(scale, "requires_grad", False):
        raise TypeError("the scale gets no gradient. To train it, multiply the query by it and pass scale=1.")
    scale = None if scale is None else float(scale)
    if all(map(is_for_torch, operands)):
        return _on_tensors()(equation, operands, scale, causal)
    if library_of(operands) is not ARRAYS:
        raise TypeError("attention takes tensors or arrays, and not both")
    if any(map(numpy.ma.isMaskedArray, operands)):
        raise TypeError("attention takes no masked arrays. Pass the mask as a bias of bools.")
    arrays = tuple(x.astype(x.dtype.newbyteorder("="), copy=False) for x in map(numpy.asarray, operands))
    shapes = tuple(x.shape for x in arrays)
    position = read_attention(equation, shapes, causal).causal
    try:
        return engine.attention(equation, arrays, scale, position)
    except EinsumError:
        check_dtypes([x.dtype.name for x in arrays])  # these two word the usual mistakes
        bind(equation, shapes)
        raise


@functools.cache
def _on_tensors() -> Any:
    from ._torch.attention import attend

    return attend


def _read(equation: str, operands: tuple[Any, ...], scale: Any, causal: bool | str) -> Call | None:
    """For a profile, which compares with torch's own attention."""
    if not isinstance(equation, str):
        return None
    if not all(map(is_for_torch, operands)):
        return Call(ARRAYS, equation, operands)
    from ._torch.attention import by_torch

    def original(*given: Any) -> Any:
        return by_torch(read_attention(equation, [x.shape for x in given], causal), given, scale)

    return Call(library_of(operands), equation, operands, original=original)


def _meet_torch() -> None:
    from ._torch import internals

    internals.hide_from_dynamo(_in_python)


_attend = _in_python
add_entry(globals(), "_attend", _in_python, _read)
when_imported("torch", _meet_torch)

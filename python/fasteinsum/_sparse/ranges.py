"""The rule for range. Entries set our order of steps, and it can overflow where the dense call's does not."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy

from .passes import SparseLibrary

_WIDEST = {"float32": "float64", "complex64": "complex128"}
_BITS_OF_TERMS = 16  # of a sum that could pass the limit where its terms do not
_MOST_BITS_OF_FACTOR = 1000  # that a float can hold


def shifts_for(library: SparseLibrary, factors: Sequence[Any], dtype: str) -> list[int] | None:
    """None if no product of some factors can leave the range, or else the bits that centre each."""
    spans, limits = [library.span_of_exponents(factor) for factor in factors], numpy.finfo(dtype)
    least = sum(min(exponent, 0) for exponent, _ in spans)
    most = sum(max(exponent + 1, 0) for _, exponent in spans)
    if limits.minexp <= least and most + _BITS_OF_TERMS < limits.maxexp:
        return None
    return [0 if dtype in _WIDEST else -sum(span) // 2 for span in spans]


def widest(dtype: str) -> str:
    return _WIDEST.get(dtype, dtype)


def shifted(library: SparseLibrary, array: Any, bits: int) -> Any:
    """Times a power of two, which rounds nothing."""
    while bits:
        step = max(-_MOST_BITS_OF_FACTOR, min(bits, _MOST_BITS_OF_FACTOR))
        array, bits = library.dense.times(array, math.ldexp(1, step)), bits - step
    return array

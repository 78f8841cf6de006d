"""The rule for range. Entries set our order of steps, and it can overflow where the dense call's does not.

A call first runs as it is. If a step may have left the range, and the result does not rule out harm, it runs
again: in double precision, with operands that have that already scaled by powers of two.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy

from .passes import SparseLibrary

_BITS_OF_TERMS = 32  # of a sum that could pass the limit where its terms do not
_HARMLESS_BITS = 4  # of gain, up to which an underflow stays within the rounding of a normal result
_MOST_BITS_OF_FACTOR = 1000  # that a float can hold


def could_leave(library: SparseLibrary, factors: Sequence[Any], dtype: str) -> bool:
    """Whether a product of some of the factors could overflow or underflow."""
    spans, limits = [library.span_of_exponents(factor) for factor in factors], numpy.finfo(dtype)
    least = sum(min(exponent, 0) for exponent, _ in spans)
    most = sum(max(exponent + 1, 0) for _, exponent in spans)
    return least < limits.minexp or most + _BITS_OF_TERMS >= limits.maxexp


def shows_no_harm(library: SparseLibrary, operands: Sequence[Any], result: Any, dtype: str) -> bool:
    """An overflow cannot vanish. What an underflow has lost grows by no more than the other factors."""
    if not math.prod(result.shape):
        return True
    magnitudes, limits = abs(result), numpy.finfo(dtype)
    if not magnitudes.max() < math.inf:
        return False
    gain = sum(max(library.span_of_exponents(operand)[1], 0) for operand in operands)
    needed = limits.minexp + limits.nmant + gain + _BITS_OF_TERMS
    return gain <= _HARMLESS_BITS or (needed < limits.maxexp and bool(magnitudes.min() >= 2.0**needed))


def shifts_for(library: SparseLibrary, operands: Sequence[Any]) -> list[int]:
    """The bits that make operands of double precision as large as can be, short of an overflow."""
    share = (numpy.finfo("float64").maxexp - _BITS_OF_TERMS) // len(operands) - 1
    return [share - library.span_of_exponents(operand)[1] for operand in operands]


def shifted(library: SparseLibrary, array: Any, bits: int) -> Any:
    """Times a power of two, which rounds nothing."""
    while bits:
        step = max(-_MOST_BITS_OF_FACTOR, min(bits, _MOST_BITS_OF_FACTOR))
        array, bits = library.dense.times(array, math.ldexp(1, step)), bits - step
    return array

"""A semiring as people write it by hand: add the operands with every label in place, and reduce."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy

from .._core.equation import bind, spell
from .._libraries import is_array
from .arguments import UsageError

_MOST_TERMS = 1 << 28


def by_broadcasting(equation: str, operands: Sequence[Any], semiring: str) -> Any:
    (terms, rank, _), sizes = bind(equation, tuple(tuple(x.shape) for x in operands))
    if math.prod(sizes) > _MOST_TERMS:
        raise UsageError("the broadcast form, which checks a semiring, would have more than 2^28 terms")
    library: Any = numpy if is_array(operands[0]) else __import__("torch")
    total: Any = 0
    for term, operand in zip(terms, operands, strict=True):
        in_order = library.einsum(spell([term], sorted(set(term))), operand)
        total = total + in_order[tuple(slice(None) if n in term else None for n in range(len(sizes)))]
    rows = total.reshape(*sizes[:rank], -1)
    if semiring != "log":
        return (library.amax if semiring == "max_plus" else library.amin)(rows, -1)
    return numpy.logaddexp.reduce(rows, -1) if library is numpy else rows.logsumexp(-1)

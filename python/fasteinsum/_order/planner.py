"""What the engine asks about a call that it has no plan for. csrc/python/planner.cpp looks these names up."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from .._core.equation import EinsumError, Shapes, bind, parse
from .._core.units import parse_bytes
from .dtypes import result_dtype
from .formats import to_pairs
from .network import Pairs
from .paths import flag_scopes, follow_torch_flags, propose, torchs_pairs
from .slices import find_slices
from .sparse import order_steps

__all__ = [
    "EinsumError",
    "advise",
    "find_slices",
    "flag_scopes",
    "numpys_path",
    "order_steps",
    "parse",
    "parse_bytes",
    "torchs_path",
]

_MANY_OPERANDS = 1000


class Advice(NamedTuple):
    paths: list[Pairs]  # of which the engine keeps the cheapest
    dtype: str  # the one that torch gives


def advise(equation: str, shapes: Shapes, dtypes: Sequence[str], optimize: Any, native: bool) -> Advice:
    bind(equation, shapes)
    optimize = follow_torch_flags(optimize)
    # A search makes many containers and no cycles. Collecting would visit every object of the process.
    pauses = len(shapes) > _MANY_OPERANDS and gc.isenabled()
    try:
        if pauses:
            gc.disable()
        paths = propose(equation, shapes, optimize, native)
    finally:
        if pauses:
            gc.enable()
    return Advice(paths, result_dtype(equation, shapes, dtypes, optimize))


def torchs_path(equation: str, shapes: Shapes) -> Pairs:
    return torchs_pairs(equation, shapes, follow_torch_flags("auto"))


def numpys_path(equation: str, shapes: Shapes) -> Pairs:
    steps: Any = numpy.einsum_path(equation, *(numpy.broadcast_to(0.0, shape) for shape in shapes))[0][1:]
    return to_pairs(tuple(steps), equation, shapes) if len(steps[-1]) == 2 else []

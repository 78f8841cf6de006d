"""The one door through which the engine asks Python about a call that it has no plan for."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import Any

import torch

from ._equation import Shapes, bind
from ._order.paths import follow_torch_flags, propose
from ._torch.dtypes import result_dtype

_MANY_OPERANDS = 1000


def consult(
    equation: str, shapes: Shapes, dtypes: Sequence[torch.dtype], optimize: Any, native: bool
) -> tuple[Any, ...]:
    """The numbered terms, rank and label count; the paths; if the result is contiguous; its dtype."""
    (terms, rank, names), _ = bind(equation, shapes)
    optimize = follow_torch_flags(optimize)
    # A search makes many containers and no cycles. Collecting would visit every object of the process.
    pauses = len(shapes) > _MANY_OPERANDS and gc.isenabled()
    try:
        if pauses:
            gc.disable()
        proposal = propose(equation, shapes, optimize, native)
    finally:
        if pauses:
            gc.enable()
    return terms, rank, len(names), *proposal, result_dtype(equation, shapes, dtypes, optimize)

"""The semirings, and what a call in one may not ask for."""

from __future__ import annotations

import math

from . import dtypes
from .call import Call

_EMPTY_SUMS = {"log": -math.inf, "max_plus": -math.inf, "min_plus": math.inf}


def zero_of(name: str | None) -> float:
    return 0 if name is None else _EMPTY_SUMS[name]


def check(call: Call, dtype: str) -> None:
    """The dtype is the result's."""
    if not isinstance(call.semiring, str) or call.semiring not in _EMPTY_SUMS:
        raise call.error(f"semiring={call.semiring!r:.80} is not one of {', '.join(map(repr, _EMPTY_SUMS))}.")
    if dtype not in dtypes.ITEM_BYTES or "float" not in dtype:
        raise call.error(f"semiring={call.semiring!r} needs real floating-point operands, not {dtype}.")
    if call.memory_limit is not None:
        raise call.error("memory_limit cannot be kept in a semiring.")

"""The semirings, and the dtypes that they take."""

from __future__ import annotations

import math

import numpy

from . import dtypes
from .call import Call

NAMES = "log", "max_plus", "min_plus"


def zero_of(name: str | None, dtype: str) -> float:
    """The value of an empty sum."""
    if name is None:
        return 0
    if dtypes.is_exact(dtype):
        return numpy.iinfo(dtype).max if name == "min_plus" else numpy.iinfo(dtype).min
    return math.inf if name == "min_plus" else -math.inf


def check(call: Call, dtype: str) -> None:
    """The dtype is the result's."""
    if not isinstance(call.semiring, str) or call.semiring not in NAMES:
        raise call.error(f"semiring={call.semiring!r:.80} is not one of {', '.join(map(repr, NAMES))}.")
    takes_integers = call.semiring != "log"
    if dtype not in dtypes.ITEM_BYTES or not ("float" in dtype or ("int" in dtype and takes_integers)):
        kinds = "real floating-point operands" + ", signed integers or uint8" * takes_integers
        raise call.error(f"semiring={call.semiring!r} needs {kinds}, not {dtype}.")

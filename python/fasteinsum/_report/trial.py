"""Runs a call once more, as the unpatched library would have, and leaves no trace in the program."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy

from .._core.call import Call, Stopwatch


class Sample(NamedTuple):
    seconds: float
    backward_seconds: float
    difference: float | None  # the largest, over the original's largest magnitude


def _difference(ours: Any, theirs: Any, stopwatch: Stopwatch) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    if math.prod(ours.shape) == 0:
        return 0
    if not any(kind in str(theirs.dtype) for kind in ("float", "complex")):
        ours, theirs = ours * 1.0, theirs * 1.0
    gap, scale = stopwatch.largest(abs(ours - theirs)), stopwatch.largest(abs(theirs))
    if not math.isfinite(gap + scale):  # the same NaN or infinity in both is no difference
        agree = (ours == theirs) | ((ours != ours) & (theirs != theirs))
        gap = stopwatch.largest(stopwatch.where(~agree, abs(ours - theirs)))
        scale = stopwatch.largest(stopwatch.where(abs(theirs) < math.inf, abs(theirs)))
    return gap / (scale or 1) if math.isfinite(gap) else math.inf


def try_original(call: Call, ours: Any, stopwatch: Stopwatch) -> Sample | None:
    """None if there is no original, or it cannot run the call."""
    try:
        with numpy.errstate(all="ignore"):
            if (trial := stopwatch.try_original()) is None:
                return None
            # An `out` may have overwritten an operand.
            is_comparable = call.out is None and not call.is_scaled
            ours = ours.detach() if hasattr(ours, "detach") else ours
            difference = _difference(ours, trial.result, stopwatch) if is_comparable else None
            return Sample(trial.seconds, trial.backward_seconds, difference)
    except (MemoryError, RuntimeError, TypeError, ValueError):
        return None

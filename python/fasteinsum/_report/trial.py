"""Runs a call once more, as the unpatched library would have, and leaves no trace in the program."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch

from .._call import Call
from .._extension import engine
from .._torch import internals
from .backward import clock, is_capturing, time_backward


class Trial(NamedTuple):
    seconds: float
    backward_seconds: float
    difference: float | None  # the largest, over the original's largest magnitude


def _largest(values: Any) -> float:
    if not isinstance(values, torch.Tensor):
        return float(numpy.max(values))
    largest = internals.unwrapped(values.max())
    with internals.outside_transforms():
        return float(largest.max())


def _difference(ours: Any, theirs: Any) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    if math.prod(ours.shape) == 0:
        return 0
    if not any(kind in str(theirs.dtype) for kind in ("float", "complex")):
        ours, theirs = ours * 1.0, theirs * 1.0
    gap, scale = _largest(abs(ours - theirs)), _largest(abs(theirs))
    if not math.isfinite(gap + scale):  # the same NaN or infinity in both is no difference
        where: Any = torch.where if isinstance(ours, torch.Tensor) else numpy.where
        agree = (ours == theirs) | ((ours != ours) & (theirs != theirs))
        gap = _largest(where(agree, 0, abs(ours - theirs)))
        scale = _largest(where(abs(theirs) < math.inf, abs(theirs), 0))
    return gap / (scale or 1) if math.isfinite(gap) else math.inf


def _on_tensors(original: Callable[..., Any], operands: tuple[torch.Tensor, ...]) -> tuple[Any, float, float]:
    device, backward = operands[0].device, [0.0]
    with contextlib.ExitStack() as stack:
        engine.stand_aside(True)
        stack.callback(engine.stand_aside, False)
        learns = (
            torch.is_grad_enabled()
            and any(x.requires_grad for x in operands)
            and not engine.is_transformed(operands)
        )
        if learns:
            operands = tuple(x.detach().requires_grad_(x.requires_grad) for x in operands)
            # A checkpoint must not see what this saves.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x))
        first_node, start = internals.next_node_number(), clock(device)
        result = original(*operands)
        seconds = clock(device) - start
        if learns and result.requires_grad:
            time_backward(result, first_node, lambda seconds, _: backward.append(seconds))
            torch.autograd.grad(
                result, [x for x in operands if x.requires_grad], result.new_ones(result.shape)
            )
    return result.detach(), seconds, sum(backward)


def try_original(call: Call, ours: Any) -> Trial | None:
    """None if there is no original, or it cannot run the call."""
    original, first = call.original, call.operands[0]
    if isinstance(first, torch.Tensor):
        if is_capturing(first.device) or call.has_options:
            return None
        original = original or functools.partial(internals.original_einsum, call.equation)
    if original is None:
        return None
    try:
        with numpy.errstate(all="ignore"):
            if isinstance(first, torch.Tensor):
                theirs, seconds, backward = _on_tensors(original, call.operands)
                ours = ours.detach()
            else:
                start, theirs = time.perf_counter(), original(*call.operands)
                seconds, backward = time.perf_counter() - start, 0.0
            # An `out` may have overwritten an operand.
            is_comparable = call.out is None and call.scaling is None
            return Trial(seconds, backward, _difference(ours, theirs) if is_comparable else None)
    except (MemoryError, RuntimeError, TypeError, ValueError):
        return None

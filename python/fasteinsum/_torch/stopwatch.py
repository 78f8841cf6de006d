"""Times one call on tensors, its backward pass whenever that comes, and torch's own way to run it."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from .._core.call import Call, Trial
from .._extension import engine
from .._sparse.one_hot import OneHot
from . import internals
from .binding import binding


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _clock(device: torch.device) -> float:
    if not _is_capturing(device):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


class Stopwatch:
    def __init__(self, call: Call) -> None:
        self._call, self._first_node = call, internals.next_node_number()
        with internals.without_function_modes():
            self._device: torch.device = call.operands[0].device
        # It outlives the call in the hooks of backward, so it must hold no operand.
        is_synchronous = self._device.type in ("cpu", "meta") or not torch.accelerator.is_available()
        self.now: Callable[[], float] = (
            time.perf_counter if is_synchronous else functools.partial(_clock, self._device)
        )

    def watch_backward(self, result: Any, report: Callable[[float, bool], None]) -> None:
        """torch.func runs its backward as calls of our operator, which are seen like any other."""
        if not isinstance(result, torch.Tensor) or result.grad_fn is None or internals.is_wrapped(result):
            return
        made = range(self._first_node, internals.next_node_number())
        clock = self.now

        def watch(node: Any, is_first: bool) -> None:
            starts = []
            node.register_prehook(lambda *_: starts.append(clock()))
            node.register_hook(lambda *_: report(clock() - starts.pop(), is_first))

        pending, seen = [result.grad_fn], set[Any]()
        for node in pending:  # grows as it goes
            if node not in seen and internals.node_number(node) in made:
                watch(node, is_first=not seen)
                seen.add(node)
                pending += [earlier for earlier, _ in node.next_functions if earlier is not None]

    def try_original(self) -> Trial | None:
        call, operands = self._call, self._call.operands
        if _is_capturing(self._device) or call.has_options or any(type(x) is OneHot for x in operands):
            return None
        original = call.original or functools.partial(internals.original_einsum, call.equation)
        learns = (
            torch.is_grad_enabled()
            and any(x.requires_grad for x in operands)
            and not binding.is_transformed(operands)
        )
        backward = [0.0]
        with contextlib.ExitStack() as stack:
            stack.callback(engine.stand_aside, engine.stand_aside(True))
            # A mode has seen the call already, and would hand this one back to us.
            stack.enter_context(internals.without_function_modes())
            if learns:
                # A checkpoint would count what the trial saves among the program's own.
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda saved: saved)
                )
                operands = tuple(x.detach().requires_grad_(x.requires_grad) for x in operands)
            own = Stopwatch(call)
            start = own.now()
            result = original(*operands)
            seconds = own.now() - start
            if learns and result.requires_grad:
                own.watch_backward(result, lambda seconds, _: backward.append(seconds))
                torch.autograd.grad(
                    result, [x for x in operands if x.requires_grad], result.new_ones(result.shape)
                )
        return Trial(result.detach(), seconds, sum(backward))

    def largest(self, values: torch.Tensor) -> float:
        largest = internals.unwrapped(values.detach().max())
        with internals.outside_transforms():
            return float(largest.max())

    def where(self, condition: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.where(condition, 0)

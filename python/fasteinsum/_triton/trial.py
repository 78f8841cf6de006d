"""Runs launches of one step on made-up operands, beside ATen."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from .._torch.binding import binding
from .launches import LEFT, RESULT, RIGHT, SIDES, Step
from .recipes import Recipe

# Of the largest error over the largest value. Both sides round, each in an order of its own.
_TOLERANCE = {
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float64: 1e-12,
}
_TF32_TOLERANCE = 4e-3
_BIAS_TOLERANCE = 0.05  # as a part of those
_RESULTS_FOR_BIAS = 1 << 20


def bytes_for(step: Step) -> int:
    """With room for ATen's copies, and for comparing two results."""
    return (2 * sum(map(step.span, SIDES)) + 3 * step.span(RESULT)) * step.dtype.itemsize


class Trial:
    def __init__(self, step: Step, device: torch.device, tf32: bool) -> None:
        self.step, self.device = step, device
        self.tolerance = max(
            _TOLERANCE[step.dtype],
            _TF32_TOLERANCE * (tf32 and step.dtype.itemsize >= 4 and step.dtype != torch.float64),
        )
        generator = torch.Generator(device).manual_seed(0)  # the program's random numbers stay as they are
        flats = (
            torch.randn(step.span(side), dtype=step.dtype, device=device, generator=generator)
            for side in (LEFT, RIGHT)
        )
        self.operands = [x.conj() if lazy else x for x, lazy in zip(flats, step.conjugated, strict=True)]
        self.result = torch.empty(step.span(RESULT), dtype=step.dtype, device=device)
        self.expected = self._outcome(None).clone()

    def bind(self, recipe: Recipe | None) -> Callable[[], None]:
        """ATen's way, without a recipe."""
        return functools.partial(
            binding.bind_step(self.step, recipe, self.device), *self.operands, self.result
        )

    def _outcome(self, recipe: Recipe | None) -> torch.Tensor:
        self.result.fill_(math.nan)
        self.bind(recipe)()
        return self.result

    def is_right(self, recipe: Recipe) -> bool:
        try:
            outcome = self._outcome(recipe)
        except RuntimeError:  # the driver refused the launch, as for too many registers
            return False
        error = (outcome - self.expected).abs().max()
        return bool(error <= self.tolerance * self.expected.abs().max()) and not self._is_biased(outcome)

    def _is_biased(self, outcome: torch.Tensor) -> bool:
        """Errors of rounding cancel over many results, and those of cutting off bits do not."""
        wide = torch.promote_types(outcome.dtype, torch.float64)
        got, want = (x[:_RESULTS_FOR_BIAS].to(wide) for x in (outcome, self.expected))
        bias = torch.vdot(want, got - want).abs() / torch.vdot(want, want).abs()
        return bool(bias > self.tolerance * (_BIAS_TOLERANCE + len(want) ** -0.5))

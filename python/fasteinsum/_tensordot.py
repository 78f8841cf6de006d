"""The two functions that opt_einsum and cotengra look for in a back end, with NumPy's signatures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ._einsum import einsum
from ._equation import tensordot_equation
from ._numpy import arrays

Axes = int | Sequence[int]


def tensordot(a: Any, b: Any, axes: int | Sequence[Axes] = 2) -> Any:
    """Sum over the last `axes` axes of a and the first of b, or over a pair of lists of axes."""
    if arrays.are_arrays((a, b)):
        return arrays.tensordot(a, b, axes)
    return einsum(tensordot_equation(a.dim(), b.dim(), axes)[0], a, b)


def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    """A view with the axes in the given order, or reversed."""
    order = tuple(reversed(range(a.ndim)) if axes is None else axes)
    return a.permute(order) if isinstance(a, torch.Tensor) else a.transpose(order)

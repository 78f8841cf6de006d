"""The two functions that opt_einsum and cotengra look for in a back end, with NumPy's signatures."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ._caches import cached
from ._einsum import einsum
from ._equation import EinsumError, spell

Axes = int | Sequence[int]


@cached
def _equation(
    left_rank: int, right_rank: int, left_axes: tuple[int, ...], right_axes: tuple[int, ...]
) -> str:
    for axes, rank in (left_axes, left_rank), (right_axes, right_rank):
        if not all(-rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
            raise EinsumError(
                f"tensordot: {axes} are not different axes of a tensor with {rank} dimension(s)"
            )
    if len(left_axes) != len(right_axes):
        raise EinsumError(f"tensordot: axes {left_axes} and {right_axes} differ in number")
    left, right = list(range(left_rank)), list(range(left_rank, left_rank + right_rank))
    for left_axis, right_axis in zip(left_axes, right_axes, strict=True):
        right[right_axis] = left[left_axis]
    return spell([left, right], [label for label in left + right if (label in left) != (label in right)])


def tensordot(a: torch.Tensor, b: torch.Tensor, axes: int | Sequence[Axes] = 2) -> torch.Tensor:
    """Sum over the last `axes` axes of a and the first of b, or over a pair of lists of axes."""
    if isinstance(axes, int):
        if axes < 0:
            raise EinsumError(f"tensordot: cannot sum over {axes} axes")
        axes = range(-axes, 0), range(axes)
    left_axes, right_axes = ((side,) if isinstance(side, int) else tuple(side) for side in axes)
    return einsum(_equation(a.dim(), b.dim(), left_axes, right_axes), a, b)


def transpose(a: torch.Tensor, axes: Sequence[int] | None = None) -> torch.Tensor:
    """A view with the axes in the given order, or reversed."""
    return a.permute(tuple(reversed(range(a.dim())) if axes is None else axes))

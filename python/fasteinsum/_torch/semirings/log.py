"""The product of matrices in log space, with gradients, on any device.

Shifted by the maxima of their rows and columns, the exponentials go through an ordinary product. Where those
maxima belong to different terms, a result can underflow, and each such one is then computed on its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from ..binding import binding
from . import tropical


def _multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b if binding.obstacle((a, b)) else binding.einsum("bik,bkj->bij", (a, b), {}, False)


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    row_shift, column_shift = (
        x.detach().amax(axis, keepdim=True).nan_to_num_(0, 0, 0) for x, axis in ((a, 2), (b, 1))
    )
    sums = _multiply((a - row_shift).exp_(), (b - column_shift).exp_())
    # Above this, the terms that underflowed are far below the last digit, and the 1 / sums**2 of a second
    # derivative is finite.
    floor = torch.finfo(sums.dtype).tiny ** 0.4
    least, most = sums.detach().aminmax()
    if floor <= least and most < math.inf:
        return sums.log().add_(row_shift).add_(column_shift)

    is_safe = (sums >= floor) & (sums < math.inf)
    result = (sums.where(is_safe, 1).log() + row_shift + column_shift).where(is_safe, -math.inf)
    # Masks make many results truly empty, and counting the terms above -inf is an ordinary product too.
    has_terms = _multiply((a != -math.inf).to(a.dtype), (b != -math.inf).to(b.dtype)) > 0
    places = ((has_terms & ~is_safe) | sums.isnan()).nonzero(as_tuple=True)
    if len(places[0]) == 0:
        return result
    return result.index_put(places, _OneByOne.apply(a, b.mT.contiguous(), *places))  # type: ignore[no-untyped-call]


def _blocks(a: torch.Tensor, *lists: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(items.split(max(1, tropical.BLOCK_ELEMENTS // a.shape[2])) for items in lists), strict=True)


class _OneByOne(torch.autograd.Function):
    """logsumexp of rows of `a` plus rows of `b`. Backward makes each block of terms again."""

    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor, *places: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(a, b, *places)
        return torch.cat([(a[n, i] + b[n, j]).logsumexp(1) for n, i, j in _blocks(a, *places)])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        a, b, *places = ctx.saved_tensors
        a_gradient, b_gradient = a.new_zeros(a.shape), b.new_zeros(b.shape)
        for n, i, j, cotangent in _blocks(a, *places, cotangents[0]):
            marginals = (a[n, i] + b[n, j]).softmax(1) * cotangent[:, None]
            a_gradient.flatten(0, 1).index_add_(0, n * a.shape[1] + i, marginals)
            b_gradient.flatten(0, 1).index_add_(0, n * b.shape[1] + j, marginals)
        return a_gradient, b_gradient, None, None, None

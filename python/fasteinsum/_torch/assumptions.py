"""A quick check that a torch which is newer than any we know still behaves as the binding assumes."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from . import internals

# Between them they have a product with swapped sides, copies, a lone sum, a diagonal and a searched path.
_EQUATIONS = [
    "ij,jk->ik",
    "bij,bjk->kbi",
    "bcij,dc->bdij",
    "ij,kj->jki",
    "ijk,j->i",
    "iij,jk->ki",
    "bic,bjc,bjk->ibk",
    "ij,jk,kd,i->di",
]
_SIZES = dict(zip("bcdijk", (2, 3, 4, 5, 6, 7), strict=True))


def _observe(einsum: Callable[..., Any], equation: str, dtype: torch.dtype) -> dict[str, Any]:
    """All that a program can see of one call. The numbers are whole, so every order gives the same sums."""
    shapes = [[_SIZES[label] for label in term] for term in equation.partition("->")[0].split(",")]
    leaves = [(torch.arange(math.prod(shape)) % 3).to(dtype).view(shape) for shape in shapes]
    operands = [leaf.requires_grad_(dtype.is_floating_point) * 1 for leaf in leaves]
    result = einsum(equation, *operands)
    seen = {"values": result.tolist(), "dtypes": result.dtype, "strides": result.stride()}
    if result.requires_grad:
        operands[0].detach().zero_()  # which backward notices only if a view was saved
        try:
            seen["gradients"] = [gradient.tolist() for gradient in torch.autograd.grad(result.sum(), leaves)]
        except RuntimeError:
            seen["gradients"] = "refused"
    return seen


def broken_assumption(try_torch: Callable[[tuple[Any, ...]], Any], connect: Callable[[], None]) -> str | None:
    """What has changed, if anything. `connect` makes the binding ready to run calls."""
    try:
        for name in internals.PRIVATE_NAMES:
            operator.attrgetter(name)(torch)
        connect()
        with (
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            torch.enable_grad(),
            internals.without_function_modes(),
        ):
            for equation, dtype in itertools.product(_EQUATIONS, [torch.float32, torch.int64]):
                ours = _observe(lambda *args: try_torch(args), equation, dtype)
                for aspect, value in _observe(internals.original_einsum, equation, dtype).items():
                    if ours[aspect] != value:
                        return f"its einsum gives other {aspect} for {equation}"
    except Exception as failure:  # a new release can fail in any way
        return f"{type(failure).__name__}: {failure}"
    return None

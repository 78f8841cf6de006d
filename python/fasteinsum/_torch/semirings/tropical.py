"""The max-plus product of matrices, with gradients, on any device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from ..binding import binding

BLOCK_ELEMENTS = 1 << 22  # of the terms that exist at one time


def suit_kernels(operands: Sequence[torch.Tensor]) -> bool:
    if binding.obstacle(tuple(operands)) or binding.is_transformed(operands):
        return False
    return binding.runs_natively(operands[0].device.type)


def _best_terms_in_blocks(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    room, extents = max(1, BLOCK_ELEMENTS // a.shape[2]), []
    for size in (b.shape[2], a.shape[1], a.shape[0]):
        extents.append(min(size, room))
        room = max(1, room // size)
    columns, rows, batch = extents
    matrices = []
    for left, right in zip(a.split(batch), b.split(batch), strict=True):
        blocks = itertools.product(left.split(rows, 1), strips := right.split(columns, 2))
        found = [(x[..., None] + y[:, None]).max(2).indices for x, y in blocks]
        matrices.append(
            torch.cat(
                [torch.cat(found[n : n + len(strips)], 2) for n in range(0, len(found), len(strips))], 1
            )
        )
    return torch.cat(matrices)


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Each result is its first greatest term, picked again where autograd can see it."""
    if a.shape[1] > b.shape[2]:  # the kernel's vectors run along the columns
        return product(b.mT, a.mT).mT
    find = binding.best_terms if suit_kernels((a, b)) else _best_terms_in_blocks
    best = find(a.detach(), b.detach())
    result = a.gather(2, best) + b.gather(1, best)
    return result.where(result != -math.inf, -math.inf)  # with no path at all, nothing gets a gradient

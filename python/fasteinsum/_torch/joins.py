"""The product of two sparse tensors from their entries, by operators that have every derivative."""

from __future__ import annotations

import torch

from .._core import dtypes

Entries = tuple[torch.Tensor, torch.Tensor]  # a row of coordinates for each sparse axis, and the values


def _keys(coordinates: torch.Tensor) -> torch.Tensor:
    """A number for each entry, which orders them as their places do."""
    numbers, count = coordinates.new_zeros(coordinates.shape[1]), 1
    for row in coordinates if len(numbers) else ():
        size = int(row.max()) + 1
        if count * size >= 1 << 63:  # so both are numbered afresh, without gaps
            numbers, row = (x.unique(return_inverse=True)[1] for x in (numbers, row))
            count = size = len(row)
        numbers, count = numbers * size + row, count * size
    return numbers


def numbered(coordinates: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The distinct places in order, and each entry's number among them."""
    distinct, numbers = _keys(coordinates).unique(return_inverse=True)
    places = coordinates.new_empty(len(coordinates), len(distinct))
    places[:, numbers] = coordinates
    return places, numbers


def _matches(left: torch.Tensor, right: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The positions of all pairs of equal keys."""
    ordered, order = right.sort(stable=True)
    first = torch.searchsorted(ordered, left)
    counts = torch.searchsorted(ordered, left, right=True) - first
    in_left = torch.repeat_interleave(counts)
    within = torch.arange(len(in_left), device=left.device) - (counts.cumsum(0) - counts)[in_left]
    return in_left, order[first[in_left] + within]


def join(left: Entries, right: Entries, is_elementwise: bool) -> Entries:
    """Their elementwise product, or that of matrices. Its entries are in order, and none is repeated."""
    (left_at, left_values), (right_at, right_values) = left, right
    if is_elementwise:
        keys = _keys(torch.cat([left_at, right_at], 1))
        in_left, in_right = _matches(keys[: len(left_values)], keys[len(left_values) :])
        places, targets = numbered(left_at[:, in_left])
    else:
        in_left, in_right = _matches(left_at[1], right_at[0])
        places, targets = numbered(torch.stack([left_at[0, in_left], right_at[1, in_right]]))
    dtype = torch.promote_types(left_values.dtype, right_values.dtype)
    working = getattr(torch, dtypes.for_sums(dtypes.name_of(dtype)))
    terms = left_values.to(working)[in_left] * right_values.to(working)[in_right]
    totals = terms.new_zeros(places.shape[1], *terms.shape[1:])
    return places, totals.index_put((targets,), terms, accumulate=True).to(dtype)

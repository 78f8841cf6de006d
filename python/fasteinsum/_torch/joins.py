"""The product of two sparse tensors from their entries, by operators that have every derivative."""

from __future__ import annotations

import torch

from .._core import dtypes
from .._core.equation import Shape
from .._sparse.matching import SortedEntries
from .._sparse.places import numbered
from .entries import INDEXING, sums_by_target

Entries = tuple[torch.Tensor, torch.Tensor]  # a row of coordinates for each sparse axis, and the values
_ALL = 1 << 62


def join(left: Entries, right: Entries, right_shape: Shape, is_elementwise: bool) -> Entries:
    """Their elementwise product, or that of matrices. Its entries are in order, and none is repeated."""
    (left_at, left_values), (right_at, right_values) = left, right
    shared_in_left, shared_in_right = (left_at, right_at) if is_elementwise else (left_at[1:], right_at[:1])
    entries = SortedEntries(INDEXING, shared_in_right, right_shape[: len(shared_in_right)])
    ((in_left, in_right),) = entries.matches(shared_in_left, _ALL)
    if is_elementwise:
        places, targets = numbered(INDEXING, left_at[:, in_left])
    else:
        places, targets = numbered(INDEXING, torch.stack([left_at[0, in_left], right_at[1, in_right]]))
    dtype = torch.promote_types(left_values.dtype, right_values.dtype)
    working = getattr(torch, dtypes.for_sums(dtypes.name_of(dtype)))
    terms = INDEXING.pick(left_values.to(working), [in_left]) * INDEXING.pick(
        right_values.to(working), [in_right]
    )
    return places, sums_by_target(places.shape[1], targets, terms).to(dtype)

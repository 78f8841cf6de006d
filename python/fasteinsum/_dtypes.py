"""The dtype of a result: torch's where torch.einsum accepts the call, and otherwise the promoted one."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from . import _paths
from ._equation import LETTERS, Shapes, bind

DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
)


def promoted(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, set(dtypes))


def is_exact(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def result_dtype(equation: str, shapes: Shapes, dtypes: Sequence[torch.dtype], optimize: Any) -> torch.dtype:
    """Follows torch.einsum along its own path (einsum and sumproduct_pair in ATen's Linear.cpp).

    Its sum within one operand turns integers into int64, and its mul promotes. Its bmm takes two operands of
    one dtype other than bool, unless one is empty: then it checks nothing, and gives the second's dtype.
    """
    common = promoted(dtypes)
    is_mixed_and_empty = len(set(dtypes)) > 1 and any(0 in shape for shape in shapes)
    if not (is_exact(common) or is_mixed_and_empty):
        return common
    parsed, sizes = bind(equation, shapes)
    if len(shapes) == 1:
        return torch.int64 if len(sizes) > parsed.rank else common
    if sum(len(name) == 1 for name in parsed.names) > len(LETTERS):
        return common

    held = [
        {label for label, size in zip(term, shape, strict=True) if size != 1}
        for term, shape in zip(parsed.terms, shapes, strict=True)
    ]
    holders, types = Counter(label for labels in held for label in labels), list(dtypes)
    for pair in _paths.torchs_pairs(equation, shapes, optimize):
        for operand in pair:
            alone = {label for label in held[operand] if label >= parsed.rank and holders[label] == 1}
            held[operand] -= alone
            types[operand] = torch.int64 if alone and is_exact(types[operand]) else types[operand]
        (left, right), (left_type, right_type) = (held[n] for n in pair), (types[n] for n in pair)
        holders.subtract(left & right)
        summed = {label for label in left & right if label >= parsed.rank and holders[label] == 1}
        held.append((left | right) - summed)
        if not summed:
            types.append(torch.promote_types(left_type, right_type))
        elif any(sizes[label] == 0 for label in left | right):
            rows, columns = left - right, set(range(len(sizes))) - left
            types.append(left_type if rows and columns and max(columns) < min(rows) else right_type)
        elif left_type == right_type != torch.bool:
            types.append(left_type)
        else:
            return common
    return types[-1]

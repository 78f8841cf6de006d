"""The dtype of a result: torch's where torch.einsum accepts the call, and otherwise the promoted one."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._equation import LETTERS, Shapes, bind
from .._order import paths
from .._order.network import Network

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

    network = Network.of(equation, shapes)
    shared, pairs = network.summed_alone(), paths.torchs_pairs(equation, shapes, optimize)
    types = [
        torch.int64 if is_exact(dtype) and before != after else dtype
        for dtype, before, after in zip(dtypes, network.inputs, shared.inputs, strict=True)
    ]
    for pair, (left, right, result) in zip(pairs, shared.steps(pairs), strict=True):
        left_type, right_type = (types[n] for n in pair)
        if result == left | right:
            types.append(torch.promote_types(left_type, right_type))
        elif any(sizes[label] == 0 for label in left | right):
            rows, columns = left - right, set(range(len(sizes))) - left
            types.append(left_type if rows and columns and max(columns) < min(rows) else right_type)
        elif left_type == right_type != torch.bool:
            types.append(left_type)
        else:
            return common
    return types[-1]

"""The dtype of a result: torch's where torch.einsum accepts the call, and otherwise the promoted one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._core.dtypes import is_exact, promoted
from .._core.equation import LETTERS, Shapes, bind
from . import paths
from .network import Network


def result_dtype(equation: str, shapes: Shapes, dtypes: Sequence[str], optimize: Any) -> str:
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
        return "int64" if len(sizes) > parsed.rank else common
    if sum(len(name) == 1 for name in parsed.names) > len(LETTERS):
        return common

    network = Network.of(equation, shapes)
    shared, pairs = network.summed_alone(), paths.torchs_pairs(equation, shapes, optimize)
    types = [
        "int64" if is_exact(dtype) and before != after else dtype
        for dtype, before, after in zip(dtypes, network.inputs, shared.inputs, strict=True)
    ]
    for pair, (left, right, result) in zip(pairs, shared.steps(pairs), strict=True):
        left_type, right_type = (types[n] for n in pair)
        if result == left | right:
            types.append(promoted([left_type, right_type]))
        elif any(sizes[label] == 0 for label in left | right):
            rows, columns = left - right, set(range(len(sizes))) - left
            types.append(left_type if rows and columns and max(columns) < min(rows) else right_type)
        elif left_type == right_type != "bool":
            types.append(left_type)
        else:
            return common
    return types[-1]

"""Our options and paths on top of torch.einsum, pair by pair, for tensors that the engine cannot read."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _paths
from ._equation import error, parse, spell
from ._torch_internals import original_einsum, size_hint

DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
)


def common_dtype(operands: Sequence[torch.Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {operand.dtype for operand in operands})


def run(
    equation: str,
    operands: Sequence[torch.Tensor],
    optimize: Any,
    out_dtype: torch.dtype | None,
    contract: Callable[..., torch.Tensor] = original_einsum,
) -> torch.Tensor:
    """The path comes from the sizes' likely values, so symbolic sizes stay symbolic."""
    shapes = tuple(tuple(map(size_hint, operand.shape)) for operand in operands)
    parsed = parse(equation, shapes)
    (pairs,), contiguous = _paths.propose(equation, shapes, _paths.follow_torch_flags(optimize), native=False)
    terms = list(parsed.terms)
    holders = Counter(label for term in terms for label in set(term))

    dtype = out_dtype or common_dtype(operands)
    if out_dtype is None and not (dtype.is_floating_point or dtype.is_complex):
        sizes = [dict(zip(term, shape, strict=True)) for term, shape in zip(terms, shapes, strict=True)]
        varying = Counter(label for own in sizes for label, size in own.items() if size != 1)
        if any(label >= parsed.rank and count == 1 for label, count in varying.items()):
            dtype = torch.int64  # as torch.sum gives
    tensors = {
        n: operand if operand.dtype == dtype else operand.to(dtype) for n, operand in enumerate(operands)
    }

    steps: list[tuple[int, ...]] = [*pairs] or [(0,)]
    for step in steps:
        labels = dict.fromkeys(label for n in step for label in terms[n])
        if len(labels) > 52:
            raise error(
                "under a transform, a mode or a compiler, one step takes at most 52 labels.", equation, shapes
            )
        holders.subtract(label for n in step for label in set(terms[n]))
        kept = tuple(label for label in labels if label < parsed.rank or holders[label])
        output = tuple(range(parsed.rank)) if len(tensors) == len(step) else kept
        holders.update(output)
        tensors[len(terms)] = contract(
            spell([terms[n] for n in step], output), *[tensors.pop(n) for n in step]
        )
        terms.append(output)
    result = tensors[len(terms) - 1].contiguous() if contiguous else tensors[len(terms) - 1]
    return result if out_dtype in (None, result.dtype) else result.to(out_dtype)

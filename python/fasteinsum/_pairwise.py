"""Our options and paths on top of torch.einsum, pair by pair, for tensors that the engine cannot read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _paths
from ._dtypes import is_exact, result_dtype
from ._equation import error, parse, spell
from ._torch_internals import original_einsum, size_hint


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
    optimize = _paths.follow_torch_flags(optimize)
    (pairs,), contiguous = _paths.propose(equation, shapes, optimize, native=False)
    terms = list(parsed.terms)
    holders = Counter(label for term in terms for label in set(term))

    dtype = out_dtype or result_dtype(equation, shapes, [x.dtype for x in operands], optimize)
    # torch has no product of bool matrices, and a count of true terms is safe in a float.
    counted = torch.float32 if dtype == torch.bool and len(parsed.names) > parsed.rank else dtype
    # Some of torch's conversions drop a lazy negation.
    tensors = {n: x if x.dtype == counted else x.resolve_neg().to(counted) for n, x in enumerate(operands)}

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
        if counted != dtype:
            tensors[len(terms)] = tensors[len(terms)].sign()
        terms.append(output)
    result = tensors[len(terms) - 1].contiguous() if contiguous else tensors[len(terms) - 1]
    # Autocast may have lowered a float, which stays so unless a dtype was asked for.
    return result.to(dtype) if result.dtype != dtype and (out_dtype or is_exact(dtype)) else result

"""Attention on tensors: by our kernels on the CPU, and elsewhere by views and torch's fused attention."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
import torch.utils.checkpoint

from .._core import dtypes
from .._core.attention import Attention, Role, check_dtypes, read_attention
from .._core.equation import EinsumError, bind
from .._extension import engine
from . import internals
from .binding import LOADED, binding

MOST_SCORES = 1 << 26  # that torch may write out at once
Tensors = Sequence[torch.Tensor]


def under_autocast(operands: Tensors) -> tuple[torch.Tensor, ...]:
    """As for torch's own attention."""
    device = operands[0].device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return tuple(operands)
    lowered = torch.get_autocast_dtype(device)
    return tuple(x.to(lowered) if x.is_floating_point() and x.dtype != torch.float64 else x for x in operands)


def check(attention: Attention, operands: Tensors) -> None:
    if any(x.layout != torch.strided or x.is_nested for x in operands):
        raise TypeError("attention takes dense tensors")
    check_dtypes([dtypes.name_of(x.dtype) for x in operands])
    bind(attention.equation, tuple(map(internals.likely_shape, operands)))


def attend(equation: str, given: Tensors, scale: float | None, causal: bool | str) -> torch.Tensor:
    attention, operands = read_attention(equation, [x.shape for x in given], causal), under_autocast(given)
    try:
        if LOADED and (result := binding.attention(equation, operands, scale, attention.causal)) is not None:
            return result
    except EinsumError:
        check(attention, operands)  # which words the usual mistakes
        raise
    check(attention, operands)
    if operands[0].is_cpu:
        engine.note_fallback(binding.obstacle(operands) or "FASTEINSUM_ENGINE=aten")
    return by_torch(attention, operands, scale)


def _label_sizes(attention: Attention, operands: Tensors) -> list[int]:
    """They may be symbolic."""
    sizes = [1] * len(attention.roles)
    for term, operand in zip(attention.parsed.terms, operands, strict=True):
        for label, size in zip(term, operand.shape, strict=True):
            if size != 1:
                sizes[label] = size
    return sizes


def _folded(
    operand: torch.Tensor, term: Sequence[int], groups: Sequence[list[int]], sizes: list[int]
) -> torch.Tensor:
    """With one axis for each group of labels. It has size 1 if the operand is broadcast along them all."""
    labels = [label for group in groups for label in group]
    own = dict(zip(term, operand.shape, strict=True))
    operand = operand.permute([term.index(label) for label in labels if label in own])
    operand = operand[tuple(slice(None) if label in own else None for label in labels)]
    full = [[sizes[x] if any(own.get(y, 1) != 1 for y in group) else 1 for x in group] for group in groups]
    return operand.expand([size for group in full for size in group]).reshape(list(map(math.prod, full)))


def by_torch(attention: Attention, operands: Tensors, scale: float | None) -> torch.Tensor:
    sizes, (batch, queries, keys, dot, features) = (
        _label_sizes(attention, operands),
        map(attention.labels, list(Role)[:5]),
    )
    rows = [attention.causal] if attention.causal >= 0 else queries
    leading = batch + [label for label in queries if label not in rows]
    outer, inner = leading[:-1], leading[-1:]
    matrices = [(rows, dot), (keys, dot), (keys, features), (rows, keys)]
    folded: list[torch.Tensor] = []
    for operand, term, last_groups in zip(operands, attention.parsed.terms, matrices, strict=False):
        groups = [outer, inner, *last_groups]
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        folded.append(
            _folded(operand, term, groups, sizes).expand(shape)
            if len(folded) < 3
            else _folded(operand, term, groups, sizes)
        )
    bias = folded[3] if len(folded) > 3 else None
    if bias is not None and bias.is_floating_point():
        bias = bias.to(folded[0].dtype)
    # torch's fused kernels need adjacent elements in each row.
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in folded[:3])
    result = _in_slices(query, key, value, bias, scale, attention.causal >= 0)
    order = outer + inner + rows + features
    return (
        result.reshape([sizes[label] for label in order])
        .permute([order.index(x) for x in range(len(order))])
        .contiguous()
    )


def _from_row(
    first: int,
    scale: float | None,
    is_causal: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """torch takes no mask beside a causal one, and counts positions from 0."""
    if is_causal and (bias is not None or first > 0):
        seen = query.new_ones((query.shape[-2], key.shape[-2]), dtype=torch.bool).tril(first)
        bias = (
            seen if bias is None else bias & seen if bias.dtype == torch.bool else bias.where(seen, -math.inf)
        )
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, bias, is_causal=is_causal and bias is None, scale=scale
    )


def _in_slices(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor | None,
    scale: float | None,
    is_causal: bool,
) -> torch.Tensor:
    """Of heads and of queries, where torch would write out too many scores. Backward runs each again."""
    shape, keys = query.shape[:3], key.shape[2]
    if (
        internals.is_recording()
        or math.prod(shape) * keys <= MOST_SCORES
        or not (
            (is_causal and bias is not None)
            or internals.writes_out_scores(query, key, value, bias, is_causal)
        )
    ):
        return _from_row(0, scale, is_causal, query, key, value, bias)
    steps = [max(MOST_SCORES // (keys * math.prod(shape[axis + 1 :])), 1) for axis in range(3)]
    saves_memory = torch.is_grad_enabled() and not internals.is_under_transform()
    parts = []
    for starts in itertools.product(*map(range, (0, 0, 0), shape, steps)):
        at = tuple(slice(start, start + step) for start, step in zip(starts, steps, strict=True))
        own_bias = (
            bias
            if bias is None
            else bias[tuple(x if size > 1 else slice(None) for x, size in zip(at, bias.shape, strict=False))]
        )
        arguments = starts[2], scale, is_causal, query[at], key[at[:2]], value[at[:2]], own_bias
        part = (
            torch.utils.checkpoint.checkpoint(_from_row, *arguments, use_reentrant=False)
            if saves_memory
            else _from_row(*arguments)
        )
        parts.append(part.flatten(0, 2))
    return torch.cat(parts).view(*shape, value.shape[3])

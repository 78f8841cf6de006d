"""Runs a contraction in a semiring: whole on our kernels, or as a product of matrices for each step."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..._core import dtypes, semirings
from ..._core.call import Call
from ..._core.equation import bind
from ..._order.network import Network
from ..._order.paths import follow_torch_flags, propose
from ..internals import promoted
from . import log, tropical

Term = Sequence[int]


class Semiring(NamedTuple):
    zero: float
    product: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of two batches of matrices
    in_engine: int = 0  # its number in csrc/core/step.h, if the kernels have it


_SEMIRINGS = {
    "log": Semiring(-math.inf, log.product),
    "max_plus": Semiring(-math.inf, tropical.product, 1),
    "min_plus": Semiring(math.inf, lambda a, b: -tropical.product(-a, -b), 2),
}


def run(call: Call) -> torch.Tensor:
    name = call.out_dtype or dtypes.name_of(promoted(call.operands))
    semirings.check(call, name)
    semiring, dtype = _SEMIRINGS[str(call.semiring)], getattr(torch, name)
    parsed, sizes = bind(call.equation, call.shapes)
    wide, device = torch.promote_types(dtype, torch.float32), call.operands[0].device
    result: torch.Tensor
    operands = tuple(operand.resolve_neg().to(wide) for operand in call.operands)
    with torch.autocast(device.type, enabled=False):
        if 0 in sizes:
            nothing = sum(operand.flatten()[:0].sum() for operand in operands)  # which gives gradients of 0
            result = operands[0].new_full(sizes[: parsed.rank], semiring.zero) + nothing
        elif semiring.in_engine and tropical.suit_kernels(operands) and not _need_gradients(operands):
            result = call.library.on_engine(call._replace(operands=operands, out_dtype=dtypes.name_of(wide)))
        else:
            result = _step_by_step(call, operands, semiring)
    return result.to(dtype)


def _need_gradients(operands: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)


def _step_by_step(call: Call, operands: Sequence[torch.Tensor], semiring: Semiring) -> torch.Tensor:
    parsed, sizes = bind(call.equation, call.shapes)
    network = Network.of(call.equation, call.shapes)
    shared = network.summed_alone()
    pairs = propose(call.equation, call.shapes, follow_torch_flags(call.optimize), native=True).paths[0]

    def contract(
        left: torch.Tensor, left_term: Term, right: torch.Tensor, right_term: Term, kept: frozenset[int]
    ) -> tuple[torch.Tensor, Term]:
        batch, summed = (
            [n for n in left_term if n in right_term and (n in kept) == keeps] for keeps in (True, False)
        )
        rows, columns = (
            [n for n in left_term if n not in right_term],
            [n for n in right_term if n not in left_term],
        )
        a, b = (
            _as_matrices(left, left_term, batch, rows, summed),
            _as_matrices(right, right_term, batch, summed, columns),
        )
        term = [*batch, *rows, *columns]
        return (semiring.product(a, b) if summed else a + b).reshape([sizes[n] for n in term]), term

    tensors = {}
    for index, (operand, term) in enumerate(zip(operands, parsed.terms, strict=True)):
        tensor, own = _without_diagonals(operand, term)
        # A sum within one operand is a product with the semiring's one, which is 0.
        alone = [label for label in own if label not in shared.inputs[index]]
        ones = tensor.new_zeros(()).expand([sizes[label] for label in alone])
        tensors[index] = contract(tensor, own, ones, alone, shared.inputs[index]) if alone else (tensor, own)
    for index, (pair, (*_, kept)) in enumerate(zip(pairs, shared.steps(pairs), strict=True), len(operands)):
        tensors[index] = contract(*tensors.pop(pair[0]), *tensors.pop(pair[1]), kept)
    ((result, last),) = tensors.values()
    return (
        result.permute([last.index(label) for label in sorted(last)])
        .reshape(sizes[: parsed.rank])
        .contiguous()
    )


def _without_diagonals(operand: torch.Tensor, term: Term) -> tuple[torch.Tensor, Term]:
    """Nor axes of size 1."""
    labels = [label for label, size in zip(term, operand.shape, strict=True) if size != 1]
    operand = operand.squeeze()
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second, *_ = (axis for axis, label in enumerate(labels) if label == repeated[0])
        operand = operand.diagonal(0, first, second)
        labels = [label for axis, label in enumerate(labels) if axis not in (first, second)] + repeated[:1]
    return operand, labels


def _as_matrices(tensor: torch.Tensor, term: Term, *groups: Term) -> torch.Tensor:
    axes = [[term.index(label) for label in group] for group in groups]
    shape = [math.prod(tensor.shape[axis] for axis in group) for group in axes]
    return tensor.permute([axis for group in axes for axis in group]).reshape(shape)

"""A pass over sparse entries from torch's own operators: gather, a dense einsum, and scatter.

It serves every device but the CPU, and gives a semiring its gradients.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._core import dtypes, semirings
from .._core.equation import spell
from .._sparse.passes import ENTRY, Pass, Pattern, SparseLibrary, Term, coordinates_of

_MOST_ELEMENTS = 1 << 23  # that are gathered from one factor at once


def run_by_gathers(
    library: SparseLibrary, step: Pass, pattern: Pattern, factors: Sequence[torch.Tensor]
) -> torch.Tensor:
    by_label = pattern._replace(axes=step.indexed)
    places = dict(
        zip(step.indexed, (x.long() for x in coordinates_of(library, by_label, step.sizes)), strict=True)
    )
    entries = len(pattern.indices[-1])
    places[ENTRY] = library.count_to(entries, factors[0])
    sizes = [*step.sizes, entries]
    indexed, dense = ([label for label in step.output if (label in places) == flag] for flag in (True, False))
    targets = torch.zeros_like(places[ENTRY])
    for label in indexed:
        targets = targets * sizes[label] + places[label]

    shape = math.prod(sizes[label] for label in indexed), *(sizes[label] for label in dense)
    zero = semirings.zero_of(step.semiring, dtypes.name_of(factors[0].dtype))
    result = factors[0].new_full(shape, zero)
    width = max(
        math.prod(sizes[label] for label in term if label not in places)
        for term in (*step.terms, step.output)
    )
    piece = max(entries if step.semiring else _MOST_ELEMENTS // max(width, 1), 1)
    for start in range(0, entries, piece):
        own = {label: found[start : start + piece] for label, found in places.items()}
        terms = _terms_of(library, step, own, factors, dense).expand(len(own[ENTRY]), *shape[1:])
        result = _added(result, targets[start : start + piece], terms, step.semiring, zero)
    order = indexed + dense
    return result.view([sizes[label] for label in order]).permute(
        [order.index(label) for label in step.output]
    )


def _terms_of(
    library: SparseLibrary,
    step: Pass,
    places: dict[int, Any],
    factors: Sequence[torch.Tensor],
    dense: Sequence[int],
) -> torch.Tensor:
    """Each entry's part of the result. It has size 1 along the labels that no factor has."""
    gathered, terms = [], list[Term]()
    for factor, term in zip(factors, step.terms, strict=True):
        axes = [axis for axis, label in enumerate(term) if label in places]
        gathered.append(
            factor.movedim(axes, list(range(len(axes))))[tuple(places[term[axis]] for axis in axes)]
        )
        terms.append((ENTRY,) * bool(axes) + tuple(label for label in term if label not in places))
    output = [ENTRY, *dense]
    is_present = [any(label in term for term in terms) for label in output]
    equation = spell(terms, [label for label, present in zip(output, is_present, strict=True) if present])
    product: torch.Tensor = library.contract(equation, gathered, semiring=step.semiring)
    return product.to(factors[0].dtype)[tuple(slice(None) if present else None for present in is_present)]


def _added(
    result: torch.Tensor, targets: torch.Tensor, terms: torch.Tensor, semiring: str | None, zero: float
) -> torch.Tensor:
    """index_put_ adds in a fixed order on a GPU, which index_add_ does not."""
    if semiring is None:
        return result.index_put_((targets,), terms, accumulate=True)
    spread = targets.view(-1, *[1] * (terms.ndim - 1)).expand_as(terms)
    best = result.scatter_reduce(0, spread, terms, "amin" if semiring == "min_plus" else "amax")
    if semiring != "log":
        return best.where(best != zero, zero)  # which passes on no gradient
    shift = best.detach().nan_to_num(0, 0, 0)
    sums = torch.zeros_like(result).index_put((targets,), (terms - shift[targets]).exp(), accumulate=True)
    return (sums.where(sums != 0, 1).log() + shift).where(sums != 0, zero)

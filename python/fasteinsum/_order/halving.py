"""Ever finer slices of one order of contraction."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .network import Labels, Network, Pairs

Extents = dict[int, int]  # each label that is cut, with the size of its slices

_LARGEST_TENSORS_TRIED = 3
_SHARE_OF_OPERANDS = 0.01  # they are there anyway, but packing and copies grow with them
_WEIGHT_OF_WORK = 2  # against memory, in powers: a cut that doubles the work has to save three quarters
_PENALTY_OF_SUM = 1.1  # since its slices have to be added up
_SCORE_DIGITS = 1  # among labels that score alike, the first is cut, which is the outermost
# The engine compiles a program for each combination of whole and shorter slices.
_MOST_UNEVEN_LABELS = 3


def _pieces(size: int, extent: int) -> int:
    return (size + extent - 1) // extent


def count_slices(network: Network, extents: Extents) -> int:
    return math.prod(_pieces(network.sizes[label], extent) for label, extent in extents.items())


def _halved(network: Network, extents: list[int], label: int) -> int:
    """The next smaller extent. Once enough other labels are cut unevenly, it divides the size."""
    size, half = network.sizes[label], _pieces(extents[label], 2)
    uneven = sum(n != label and network.sizes[n] % extent > 0 for n, extent in enumerate(extents))
    return half if uneven < _MOST_UNEVEN_LABELS else next(n for n in range(half, 0, -1) if size % n == 0)


def _shrunk(amounts: list[tuple[Labels, float]], label: int, factor: float) -> float:
    """Their total, once those that have the label are smaller by the factor."""
    return sum(amount * factor if label in labels else amount for labels, amount in amounts)


def halvings(network: Network, pairs: Pairs, start: Extents) -> Iterator[Extents]:
    """Each halves the label that frees the most memory for the least repeated work."""
    steps = list(network.steps(pairs))
    products = [left | right for left, right, _ in steps] or network.inputs
    shares = [(result, 1.0) for *_, result in steps[:-1]]
    shares += [(labels, _SHARE_OF_OPERANDS) for labels in (*network.inputs, network.output)]
    extents = [min(size, start.get(label, size)) for label, size in enumerate(network.sizes)]

    while True:
        yield {label: extent for label, extent in enumerate(extents) if extent < network.sizes[label]}
        part = network._replace(sizes=extents)
        memory = [(labels, share * part.elements(labels)) for labels, share in shares]
        work = [(labels, float(part.elements(labels))) for labels in products]
        can_shrink = [item for item in memory if any(extents[label] > 1 for label in item[0])]
        largest = sorted(can_shrink, key=lambda item: -item[1])[:_LARGEST_TENSORS_TRIED]
        scores = []
        for label in {label for labels, _ in largest for label in labels if extents[label] > 1}:
            size, half = network.sizes[label], _halved(network, extents, label)
            factor, more_slices = half / extents[label], _pieces(size, half) / _pieces(size, extents[label])
            score = math.log(
                _shrunk(memory, label, factor) * (1 if label in network.output else _PENALTY_OF_SUM)
            )
            score += _WEIGHT_OF_WORK * math.log(more_slices * _shrunk(work, label, factor))
            scores.append((round(score, _SCORE_DIGITS), label, half))
        if not scores:
            return
        _, label, half = min(scores)
        extents[label] = half

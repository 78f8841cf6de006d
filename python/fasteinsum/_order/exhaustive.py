"""The best order of a few operands, by dynamic programming over their subsets, which are bit masks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy

from .._core.caches import cached
from .network import Network, Pairs, price_step

MOST_OPERANDS = 12
_LARGEST_LOGARITHM = 900  # beyond any real tensor, and sums of such prices stay finite


@cached
def _splits(count: int) -> list[tuple[Any, Any]]:
    """For each size from two up: the subsets, and for each its parts that lack its first operand."""
    members = numpy.arange(1 << count)[:, None] >> numpy.arange(count) & 1
    levels = []
    for size in range(2, count + 1):
        (subsets,) = numpy.nonzero(members.sum(1) == size)
        others = 1 << numpy.nonzero(members[subsets])[1].reshape(-1, size)[:, 1:]
        levels.append((subsets[:, None], others @ members[1 : 1 << size - 1, : size - 1].T))
    return levels


def _logarithms(network: Network) -> tuple[Any, Any]:
    """For each subset: of the elements of its result, and of the sizes that it has summed."""
    count = len(network.inputs)
    holders: dict[int, int] = {}
    for index, labels in enumerate([*network.inputs, network.output]):
        for label in labels:
            holders[label] = holders.get(label, 0) | 1 << index
    masks = numpy.array([*holders.values()], dtype=int)
    sizes = numpy.array([math.log2(network.sizes[label]) for label in holders])
    subsets = numpy.arange(1 << count)[:, None]
    summed = (subsets & masks == masks) & (subsets & subsets - 1 != 0)
    return (((subsets & masks != 0) & ~summed) * sizes).sum(1), (summed * sizes).sum(1)


def _from_logarithms(logarithms: Any) -> Any:
    return numpy.exp2(numpy.minimum(logarithms, _LARGEST_LOGARITHM))


def exhaustive(
    network: Network, most: int = 1, price: Callable[..., Any] = price_step
) -> list[tuple[float, Pairs]]:
    """The best order for each of the `most` best last steps. The network must have two operands or more."""
    count = len(network.inputs)
    kept, summed = _logarithms(network)
    size, least, best_part = _from_logarithms(kept), numpy.zeros(1 << count), numpy.zeros(1 << count, int)
    for subsets, parts in _splits(count):
        others = subsets ^ parts
        products = _from_logarithms((kept + summed)[subsets] - summed[parts] - summed[others])
        prices = least[parts] + least[others] + price(size[parts], size[others], size[subsets], products)
        best = numpy.arange(len(subsets)), prices.argmin(1)
        least[subsets[:, 0]], best_part[subsets[:, 0]] = prices[best], parts[best]

    def unfold(subset: int, part: int, pairs: Pairs) -> int:
        if not part:
            return subset.bit_length() - 1
        left, right = (unfold(side, int(best_part[side]), pairs) for side in (subset ^ part, part))
        pairs.append((left, right))
        return count + len(pairs) - 1

    found = []
    for last in prices[0].argsort(kind="stable")[:most]:
        pairs: Pairs = []
        unfold((1 << count) - 1, int(parts[0, last]), pairs)
        found.append((float(prices[0, last]), pairs))
    return found

"""Searches for the order and the slices that keep a memory limit with the least work."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from .._core import dtypes
from .._core.caches import cached
from .._core.description import Problem
from .._core.equation import EinsumError, error
from .._core.units import format_bytes
from .._order import annealing, search
from .._order.exhaustive import MOST_OPERANDS, exhaustive
from .._order.formats import SlicedPath, to_path
from .._order.network import Network, Pairs, price_step
from .._order.paths import torchs_pairs
from .slicing import MAX_SLICES, Extents, Slicing, halvings

FREE = 1.02  # slices that multiply the FLOPs by no more than this cost nothing to speak of
_MANY_OPERANDS = 60
_INTERMEDIATES_AT_ONCE = 3  # of the largest size: a step's two operands and its result
# A plan is not worth making if its intermediates would exceed the limit so many times. Fused steps can shrink
# them, but seldom those of a large network, whose plans are slow to make.
_HOPELESS, _HOPELESS_IN_A_NETWORK = 16, 1.2


def _frugal_price(left: Any, right: Any, result: Any, products: Any) -> Any:
    return price_step(left, right, result, products) + 100 * result


def _other_orders(first: Slicing, network: Network, limit: int) -> Iterator[tuple[Pairs, Extents]]:
    """Each with the slices to start from. Only those of a large network depend on the limit."""
    count, shared = len(network.inputs), network.summed_alone()
    if count <= MOST_OPERANDS:
        for price in price_step, _frugal_price:
            yield from ((pairs, {}) for _, pairs in exhaustive(shared, most=3, price=price))
    elif annealing.pays(shared, shared.price(first.part.pairs)):
        most_elements = max(limit // (_INTERMEDIATES_AT_ONCE * dtypes.ITEM_BYTES[first.dtype]), 1)
        for pairs, labels in annealing.sliced_orders(shared, first.part.pairs, most_elements):
            yield pairs, dict.fromkeys(labels, 1)
    yield search.left_to_right(count), {}
    yield torchs_pairs(first.problem.equation, first.problem.shapes, "auto"), {}


class _Search:
    def __init__(self, network: Network, limit: int, in_stages: bool) -> None:
        self._network, self._limit, self._in_stages = network, limit, in_stages
        self.best: Slicing | None = None
        self.least_bytes = math.inf

    def _is_beaten(self, slices: int, part: Network, pairs: Pairs) -> bool:
        products = sum(part.elements(left | right) for left, right, _ in part.summed_alone().steps(pairs))
        return self.best is not None and slices * products >= self.best.cost

    def try_order(self, whole: Slicing, start: Extents, skips_hopeless: bool = True) -> None:
        """Finds its coarsest slices that fit, unless they would cost more than the best so far."""
        if self.best and whole.flops >= self.best.cost:
            return
        is_large = len(whole.terms) > _MANY_OPERANDS
        most_bytes = self._limit * (_HOPELESS_IN_A_NETWORK if is_large else _HOPELESS)
        for extents in halvings(self._network, whole.part.pairs, start):
            slices = whole._replace(extents=extents).slices
            sizes = [extents.get(label, size) for label, size in enumerate(self._network.sizes)]
            part = self._network._replace(sizes=sizes)
            if slices > MAX_SLICES or (is_large and self._is_beaten(slices, part, whole.part.pairs)):
                return
            held = part.peak_elements(whole.part.pairs) * dtypes.ITEM_BYTES[whole.dtype]
            if skips_hopeless and held > most_bytes and (is_large or extents != start):
                continue
            slicing = whole.cut(extents, self._in_stages)
            self.least_bytes = min(self.least_bytes, slicing.peak_bytes)
            if self.best and slicing.cost >= self.best.cost:
                return
            if slicing.peak_bytes <= self._limit:
                self.best = slicing
                return


def _candidates(
    first: Slicing, start: Extents, network: Network, limit: int
) -> Iterator[tuple[Slicing, Extents]]:
    yield first, start
    if first.problem.optimize != "auto" or len(first.terms) < 3:
        return
    for pairs, extents in _other_orders(first, network, limit):
        with contextlib.suppress(EinsumError):  # a step of this order is past what the engine takes
            other = Slicing.whole(first.problem._replace(optimize=to_path(pairs)))
            yield (
                other._replace(dtype=first.dtype, strides=first.strides, unsliced_flops=first.unsliced_flops),
                extents,
            )


def _refusal(first: Slicing, start: Extents, network: Network, limit: int, in_stages: bool) -> EinsumError:
    problem = first.problem
    if problem.optimize == "auto" and len(first.terms) > MOST_OPERANDS:
        fault = f"memory_limit cannot be met by any order that was found, in up to {MAX_SLICES:,} slices."
        return error(fault, problem.equation, problem.shapes)
    everything = _Search(network, 0, in_stages)
    for whole, extents in _candidates(first, start, network, limit):
        everything.try_order(whole, extents, skips_hopeless=False)
    least = everything.least_bytes
    fault = f"memory_limit cannot be met: the least that would do is {least} bytes ({format_bytes(least)})."
    return error(fault, problem.equation, problem.shapes)


@cached
def find_slicing(problem: Problem, limit: int | None, in_stages: bool, threads: int) -> Slicing:
    """It keeps the slices that a path brings. The threads are for the cache: scratch grows with them."""
    start: Extents = {}
    if isinstance(problem.optimize, SlicedPath):
        problem, start = problem._replace(optimize=problem.optimize.path), dict(problem.optimize.extents)
    first = Slicing.whole(problem)
    if first.part.is_view or 0 in first.sizes:
        return first
    start = {label: extent for label, extent in start.items() if extent < first.sizes[label]}
    if limit is None:
        return first.cut(start, in_stages) if start else first

    network = Network.of(problem.equation, problem.shapes)
    for skips_hopeless in True, False:
        found = _Search(network, limit, in_stages)
        for whole, extents in _candidates(first, start, network, limit):
            found.try_order(whole, extents, skips_hopeless)
            if found.best and found.best.flops <= FREE * first.flops:
                break
        if found.best:
            return found.best._replace(is_tight=True)
        if len(first.terms) > MOST_OPERANDS:
            break
    raise _refusal(first, start, network, limit, in_stages)

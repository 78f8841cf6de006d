"""Searches for the order and the slices that save enough memory with the least work. The engine runs them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy

from .._core.equation import EinsumError, Shapes, error, spell
from .._core.units import format_bytes
from .._extension import engine
from . import annealing, search
from .exhaustive import MOST_OPERANDS, exhaustive
from .formats import to_pairs
from .halving import Extents, count_slices, halvings
from .network import Network, Pairs, price_step

MAX_SLICES = 1 << 40
_FREE = 1.02  # slices that multiply the FLOPs by no more than this cost nothing to speak of
_FLOPS_PER_SLICE = 2e5  # that could be done in the time that it takes to start one
_MOST_SLICE_OVERHEAD = 1.1  # of slices that nobody asked for
_CACHED_BYTES = 8 << 20  # slices as small stay in the cache, and in memory that a thread keeps
_MANY_OPERANDS = 60
_INTERMEDIATES_AT_ONCE = 3  # of the largest size: a step's two operands and its result
# A plan is not worth making if its intermediates would exceed the limit so many times. Fused steps can shrink
# them, but seldom those of a large network, whose plans are slow to make.
_HOPELESS, _HOPELESS_IN_A_NETWORK = 16, 1.2


class Problem(NamedTuple):
    """A plan that may need too much memory. csrc/python/planner.cpp fills this in."""

    equation: str
    shapes: Shapes
    terms: list[list[int]]
    rank: int
    item_bytes: int
    pairs: Pairs
    extents: Extents  # that the path has brought
    limit: int | None
    may_reorder: bool
    slices_unasked: bool  # wherever that is free, or keeps a patched call near the original
    original: str | None  # how the function that the call stands in for would contract
    original_pairs: Pairs
    # Plans a path with its slices. It gives the FLOPs, and the bytes of intermediates and of scratch memory,
    # or None if a step is past what the engine takes.
    measure: Callable[[Pairs, Extents], tuple[float, int, int] | None]


class _Slicing(NamedTuple):
    pairs: Pairs
    extents: Extents
    slices: int
    flops: float
    held_bytes: int
    scratch_bytes: int

    @property
    def peak_bytes(self) -> int:
        return self.held_bytes + self.scratch_bytes

    @property
    def cost(self) -> float:
        return self.flops + _FLOPS_PER_SLICE * self.slices


class _Search:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._network = Network.from_terms(problem.terms, problem.rank, problem.shapes)
        self._is_large = len(problem.terms) > _MANY_OPERANDS
        self._least_bytes = math.inf  # of all that have been measured

    def measured(self, pairs: Pairs, extents: Extents) -> _Slicing | None:
        if (costs := self._problem.measure(pairs, extents)) is None:
            return None
        slicing = _Slicing(pairs, extents, count_slices(self._network, extents), *costs)
        self._least_bytes = min(self._least_bytes, slicing.peak_bytes)
        return slicing

    def for_free(self, whole: _Slicing) -> _Slicing:
        """The finest slices that repeat no work, down to those that suit the cache."""
        best = whole
        for extents in filter(None, halvings(self._network, whole.pairs, {})):
            slicing = self.measured(whole.pairs, extents)
            if (
                not slicing
                or slicing.flops > _FREE * whole.flops
                or slicing.cost > _MOST_SLICE_OVERHEAD * whole.cost + 1e7
            ):
                break
            best = min(best, slicing, key=lambda candidate: candidate.held_bytes)
            if best.held_bytes <= _CACHED_BYTES:
                break
        return best

    def within(self, limit: int, first: _Slicing, may_reorder: bool) -> _Slicing | None:
        """Hopeless slices are measured only if no others will do."""
        for skips_hopeless in [True, False][
            : 1 if len(self._problem.terms) > MOST_OPERANDS and may_reorder else 2
        ]:
            best = None
            for pairs, start in self._orders(first, limit, may_reorder):
                best = self._coarsest(pairs, start, limit, best, skips_hopeless) or best
                if best and best.flops <= _FREE * first.flops:
                    break
            if best:
                return best
        return None

    def refusal(self) -> EinsumError:
        problem, least = self._problem, self._least_bytes
        if problem.may_reorder and len(problem.terms) > MOST_OPERANDS:
            fault = f"memory_limit cannot be met by any order that was found, in up to {MAX_SLICES:,} slices."
        else:
            amount = f"{least} bytes ({format_bytes(least)})"
            fault = f"memory_limit cannot be met: the least that would do is {amount}."
        return error(fault, problem.equation, problem.shapes)

    def originals_bytes(self) -> int:
        """At least this much goes to the original's intermediates."""
        problem, pairs = self._problem, self._problem.original_pairs
        if problem.original == "numpy in pairs" and len(problem.terms) > 2:
            equation, stand_ins = (
                spell(problem.terms, range(problem.rank)),
                [numpy.broadcast_to(0, shape) for shape in problem.shapes],
            )
            path = numpy.einsum_path(equation, *stand_ins, optimize=True)[0][1:]
            # Where it refuses an intermediate, it sums the rest term by term.
            pairs = to_pairs(path, equation, problem.shapes) if max(map(len, path)) <= 2 else []
        return self._network.summed_alone().peak_elements(pairs) * problem.item_bytes

    def _orders(self, first: _Slicing, limit: int, may_reorder: bool) -> Iterator[tuple[Pairs, Extents]]:
        """Each with the slices to start from. Only those of a large network depend on the limit."""
        yield first.pairs, first.extents
        count, shared = len(self._problem.terms), self._network.summed_alone()
        if not may_reorder or count < 3:
            return
        if count <= MOST_OPERANDS:
            for price in price_step, _frugal_price:
                yield from ((pairs, {}) for _, pairs in exhaustive(shared, most=3, price=price))
        elif annealing.pays(shared, shared.price(first.pairs)):
            most_elements = max(limit // (_INTERMEDIATES_AT_ONCE * self._problem.item_bytes), 1)
            for pairs, labels in annealing.sliced_orders(shared, first.pairs, most_elements):
                yield pairs, dict.fromkeys(labels, 1)
        yield search.left_to_right(count), {}
        yield self._problem.original_pairs or search.greedy(self._network), {}

    def _coarsest(
        self, pairs: Pairs, start: Extents, limit: int, best: _Slicing | None, skips_hopeless: bool
    ) -> _Slicing | None:
        """The coarsest slices of one order that fit, unless they would cost more than the best so far."""
        hopeless_bytes = limit * (_HOPELESS_IN_A_NETWORK if self._is_large else _HOPELESS)
        for extents in halvings(self._network, pairs, start):
            slices, part = count_slices(self._network, extents), self._network.cut(extents)
            if slices > MAX_SLICES or (best and slices * part.summed_alone().products(pairs) >= best.cost):
                return None
            is_hopeless = part.peak_elements(pairs) * self._problem.item_bytes > hopeless_bytes
            if skips_hopeless and is_hopeless and (self._is_large or extents != start):
                continue
            slicing = self.measured(pairs, extents)
            if not slicing or (best and slicing.cost >= best.cost):
                return None
            if slicing.peak_bytes <= limit:
                return slicing
        return None


def _frugal_price(left: Any, right: Any, result: Any, products: Any) -> Any:
    return price_step(left, right, result, products) + 100 * result


def _unasked(found: _Search, whole: _Slicing, problem: Problem) -> _Slicing:
    """Slices that are free, and under the patch any that keep a call near the original."""
    free = found.for_free(whole)
    if problem.original is None or free.held_bytes <= (
        allowed := found.originals_bytes() + engine.UNASKED_BYTES
    ):
        return free
    # If there are none, so many slices would be needed that the original could never finish either.
    return found.within(allowed + whole.scratch_bytes, whole, problem.may_reorder) or free


def find_slices(fields: dict[str, Any]) -> tuple[Pairs, Extents]:
    problem = Problem(**fields)
    found = _Search(problem)
    first = best = found.measured(problem.pairs, problem.extents)
    assert first and best, "the engine has planned it"
    if problem.slices_unasked and not first.extents and first.held_bytes > engine.UNASKED_BYTES:
        best = _unasked(found, first, problem)
    if problem.limit is not None and best.peak_bytes > problem.limit:
        best = found.within(problem.limit, first, problem.may_reorder)
    if best is None:
        raise found.refusal()
    return best.pairs, best.extents

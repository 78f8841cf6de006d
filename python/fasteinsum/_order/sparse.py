"""Finds the cheapest order of steps for a sparse call. csrc/core/pass.h says how such a call is written."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._core.equation import EinsumError

Term = Sequence[int]
Labels = frozenset[int]

MOST_OPERANDS = 10  # since every subset is tried
DENSE = -1  # in place of a pattern

# With several sparse operands, one might be written out. So there, intermediates may be only this many times
# as large as the operands and the result, or else this small.
_MOST_GROWTH, _FEW_ELEMENTS = 16, 1 << 22

# In cycles of one core, roughly.
_STEP, _ELEMENT, _DENSE_PRODUCT = 10_000, 0.3, 0.05
_ENTRY, _GATHERED_ELEMENT = 4, 0.15


class OrderedStep(NamedTuple):
    inputs: list[int]  # factors count from 0, and each step's result takes the next number
    pattern: int  # that it is a pass over, or DENSE
    output: Term


class Order(NamedTuple):
    steps: list[OrderedStep]
    elements: int  # of all its intermediates


class _Value(NamedTuple):
    """A factor, or the result of a step on other values."""

    labels: Labels
    source: int | tuple[_Value, ...]
    pattern: int = DENSE
    cycles: float = 0  # these two of all its steps
    elements: int = 0


_Factors = tuple[_Value, ...]


class _Search:
    """Finds the best way to contract each set of members, from those of its subsets.

    A member is a dense factor, or a pattern with the factors that lie on it. In "ij,jd,de->ie" with a sparse
    ij, the set {ij, jd} can end as the dense id. It can also stay open, as two factors for a later pass to
    multiply, which needs no intermediate. Sets are bits, with the patterns first.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        output: Term,
        patterns: Sequence[tuple[int, Term]],
        sizes: Sequence[int],
        most_elements: float,
        may_write_out: bool,
    ) -> None:
        self._may_write_out = may_write_out
        self._output, self._patterns, self._sizes, self._most_elements = (
            output,
            patterns,
            sizes,
            most_elements,
        )
        self._dense: dict[int, _Value] = {}
        self._open: dict[tuple[int, int], list[_Factors]] = {}  # by set and pattern
        self._on_pattern: dict[tuple[int, int], _Value] = {}

        factors = [_Value(frozenset(term), n) for n, term in enumerate(terms)]
        own = [tuple(x for x in factors if entry in x.labels) for entry, _ in patterns]
        dense = [x for x in factors if not any(x in those for those in own)]
        self._members = [
            frozenset([entry, *indexed]).union(*(x.labels for x in those))
            for (entry, indexed), those in zip(patterns, own, strict=True)
        ] + [x.labels for x in dense]
        self._all = (1 << len(self._members)) - 1
        for n, factor in enumerate(dense, len(patterns)):
            self._dense[1 << n] = self._summed_alone(factor, 1 << n)
        for chosen in range(1, self._all + 1):
            self._solve(chosen, own)

    def best(self) -> _Value | None:
        for pattern, (entry, _) in enumerate(self._patterns):
            if entry in self._output:
                return self._on_pattern.get((self._all, pattern))
        return self._dense.get(self._all)

    def _kept(self, chosen: int) -> Labels:
        inside, outside = set[int](), set(self._output)
        for n, labels in enumerate(self._members):
            (inside if chosen >> n & 1 else outside).update(labels)
        return frozenset(inside & outside)

    def _volume(self, labels: Labels) -> int:
        return math.prod(self._sizes[label] for label in labels)

    def _summed_alone(self, factor: _Value, chosen: int) -> _Value:
        kept = self._kept(chosen)
        if self._volume(factor.labels - kept) == 1:
            return factor._replace(labels=kept)
        return self._step(chosen, _Value(kept, (factor,)), 0)

    def _solve(self, chosen: int, own: Sequence[_Factors]) -> None:
        kept, dense = self._kept(chosen), list[_Value]()
        for left, right in _splits(chosen):
            if left < right and left in self._dense and right in self._dense:
                parts = self._dense[left], self._dense[right]
                products = self._volume(parts[0].labels | parts[1].labels)
                dense.append(self._step(chosen, _Value(kept, parts), products * _DENSE_PRODUCT))
        for pattern, factors in enumerate(own):
            if chosen >> pattern & 1:
                options = [factors] if chosen == 1 << pattern else self._extended(chosen, pattern)
                dense += self._solve_passes(chosen, kept, pattern, options)
        if allowed := [x for x in dense if x.elements <= self._most_elements]:
            self._dense[chosen] = min(allowed, key=lambda x: x.cycles)

    def _extended(self, chosen: int, pattern: int) -> list[_Factors]:
        return [
            (*factors, self._dense[right])
            for left, right in _splits(chosen)
            if right in self._dense
            for factors in self._open.get((left, pattern), ())
        ]

    def _solve_passes(self, chosen: int, kept: Labels, pattern: int, options: list[_Factors]) -> list[_Value]:
        """Returns the pass with a dense result, unless that would write the operand out."""
        entry, indexed = self._patterns[pattern]
        if not (allowed := [x for x in options if sum(value.elements for value in x) <= self._most_elements]):
            return []

        def passing(factors: _Factors) -> float:
            width = self._volume(frozenset[int]().union(*(x.labels for x in factors)) - {entry, *indexed})
            return self._sizes[entry] * (_ENTRY + len(factors) * width * _GATHERED_ELEMENT)

        factors = min(allowed, key=lambda x: passing(x) + sum(value.cycles for value in x))
        self._open[chosen, pattern] = [factors]
        if not factors:  # the gradient of stored values has a bare pattern
            return []
        labels = kept if chosen == self._all else kept.difference(indexed) | {entry}
        summed = self._step(chosen, _Value(labels, factors, pattern), passing(factors))
        self._open[chosen, pattern].append((summed,))
        if summed.elements <= self._most_elements:
            self._on_pattern[chosen, pattern] = summed
        writes_out = kept.issuperset(indexed) and chosen != self._all
        if entry in kept or (writes_out and not self._may_write_out):
            return []
        return [self._step(chosen, _Value(kept, factors, pattern), passing(factors))]

    def _step(self, chosen: int, value: _Value, cycles: float) -> _Value:
        parts, elements = value.source, self._volume(value.labels)
        assert isinstance(parts, tuple)
        return value._replace(
            cycles=sum(part.cycles for part in parts) + _STEP + cycles + elements * _ELEMENT,
            elements=sum(part.elements for part in parts) + elements * (chosen != self._all),
        )


def _splits(chosen: int) -> Iterator[tuple[int, int]]:
    left = chosen
    while left := (left - 1) & chosen:
        yield left, chosen ^ left


def order_steps(
    terms: Sequence[Term],
    output: Term,
    patterns: Sequence[tuple[int, Term]],
    sizes: Sequence[int],
    most_elements: float,
    is_gradient: bool = False,
) -> Order:
    """A pattern is the label of its entries, and those that it indexes. `sizes` is by label."""
    held = sum(math.prod(sizes[label] for label in set(term)) for term in (*terms, output))
    most = max(_MOST_GROWTH * held, _FEW_ELEMENTS) if len(patterns) > 1 else math.inf
    if (
        best := _Search(terms, output, patterns, sizes, min(most, most_elements), is_gradient).best()
    ) is None:
        if most_elements < math.inf:
            order_steps(terms, output, patterns, sizes, math.inf)  # which raises if no limit would do
            raise EinsumError("memory_limit is too low for these sparse operands.")
        raise EinsumError(
            "sparse times sparse is not supported here. Multiply those two first, or make one dense."
        )
    steps: list[OrderedStep] = []

    def number_of(value: _Value) -> int:
        if isinstance(value.source, int):
            return value.source
        inputs = list(map(number_of, value.source))
        steps.append(OrderedStep(inputs, value.pattern, output if value is best else sorted(value.labels)))
        return len(terms) + len(steps) - 1

    number_of(best)
    return Order(steps, best.elements)

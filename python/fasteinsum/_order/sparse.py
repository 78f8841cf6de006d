"""Finds the cheapest order of steps for a sparse call. csrc/core/pass.h says how such a call is written."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._core.caches import cached
from .._core.equation import EinsumError

Term = Sequence[int]
Labels = frozenset[int]

MOST_OPERANDS = 10  # since every subset is tried

# With several sparse operands, one might be written out. So there, intermediates may be only this many times
# as large as the operands and the result, or else this small.
_MOST_GROWTH, _FEW_ELEMENTS = 16, 1 << 22

# In cycles of one core, roughly.
_STEP, _ELEMENT, _DENSE_PRODUCT = 10_000, 0.3, 0.05
_ENTRY, _GATHERED_ELEMENT = 4, 0.15
_CACHED_ELEMENTS, _UNCACHED_ELEMENT = 1 << 18, 0.8
_TURN, _GATHERED_VECTOR, _LANES = 3, 1.2, 16  # of one-hot passes, whose entries often have several axes
_GROUPED_ENTRY = 40
# The bounds of csrc/cpu/groups.cpp, which has the last word.
_LEAST_MATRIX, _LEAST_SIDE, _LEAST_GROUP, _LEAST_MATRIX_FOR_ONE_ROW = 128, 4, 4, 4096


class Avoid(enum.IntEnum):
    """Which orders to avoid, of those that multiply rows that no entry picks. As in csrc/engine/binding.h."""

    NONE = 0
    WHERE_CHEAP = 1  # not if a pass would have to make an outer product for each entry, as in "ij,jd,ie->de"
    ALL = 2


class Indexed(NamedTuple):
    """A pattern."""

    entry: int
    labels: Term
    leading: int = 0  # how many of the labels, if it is one-hot


class OrderedStep(NamedTuple):
    inputs: list[int]  # factors count from 0, and each step's result takes the next number
    patterns: Term  # that it is a pass over
    output: Term


class Order(NamedTuple):
    steps: list[OrderedStep]
    elements: int  # of all its intermediates
    exposed: Term = ()  # the factors whose rows are multiplied even if no entry picks them


class _Value(NamedTuple):
    """A factor, or the result of a step on other values."""

    labels: Labels
    source: int | tuple[_Value, ...]
    patterns: Term = ()
    cycles: float = 0  # these three of all its steps
    elements: int = 0
    exposed: frozenset[int] = frozenset()


_Factors = tuple[_Value, ...]


class _Search:
    """Finds the best way to contract each set of members, from those of its subsets.

    A member is a dense factor, or a pattern with the factors that lie on it. In "ij,jd,de->ie" with a sparse
    ij, the set {ij, jd} can end as the dense id. It can also stay open, as two factors for a later pass to
    multiply, which needs no intermediate. Sets are bits, with the patterns first.

    A one-hot pattern has only ordinary labels, so every set with it can end as a dense value. One pass takes
    any of them that have the same leading labels.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        output: Term,
        patterns: Sequence[Indexed],
        sizes: Sequence[int],
        most_elements: float,
        may_write_out: bool,
        most_written_out: float,
        avoid: Avoid,
    ) -> None:
        self._avoid = avoid
        self._may_write_out, self._most_written_out = may_write_out, most_written_out
        self._output, self._patterns, self._sizes, self._most_elements = (
            output,
            patterns,
            sizes,
            most_elements,
        )
        self._dense: dict[int, _Value] = {}
        self._open: dict[tuple[int, int], list[_Factors]] = {}  # by set and pattern
        self._on_pattern: dict[tuple[int, int], _Value] = {}
        self._apart: dict[int, list[_Factors]] = {0: [()]}  # ways to split a set into dense values
        self._one_hots = sum(1 << n for n, x in enumerate(patterns) if x.leading)

        factors = [_Value(frozenset(term), n) for n, term in enumerate(terms)]
        own = [tuple(x for x in factors if its.entry in x.labels) for its in patterns]
        dense = [x for x in factors if not any(x in those for those in own)]
        self._members = [
            frozenset(indexed) if leading else frozenset([entry, *indexed]).union(*(x.labels for x in those))
            for (entry, indexed, leading), those in zip(patterns, own, strict=True)
        ] + [x.labels for x in dense]
        self._tables = {1 << n: x for n, x in enumerate(dense, len(patterns))}
        self._all = (1 << len(self._members)) - 1
        for member, factor in self._tables.items():
            self._dense[member] = self._summed_alone(factor, member)
        for chosen in range(1, self._all + 1):
            self._solve(chosen, own)

    def best(self) -> _Value | None:
        for pattern, (entry, _, _) in enumerate(self._patterns):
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
        if not self._volume(factor.labels):  # only a pass knows a semiring's empty sum
            return factor
        if self._volume(factor.labels - kept) == 1:
            return factor._replace(labels=kept)
        return self._step(chosen, _Value(kept, (factor,)), 0)

    def _solve(self, chosen: int, own: Sequence[_Factors]) -> None:
        kept, dense = self._kept(chosen), list[_Value]()
        for left, right in _splits(chosen):
            if left < right and left in self._dense and right in self._dense:
                parts = self._dense[left], self._dense[right]
                if products := self._volume(parts[0].labels | parts[1].labels):
                    dense.append(self._step(chosen, _Value(kept, parts), products * _DENSE_PRODUCT))
        for pattern, factors in enumerate(own):
            if (chosen & ~self._one_hots) >> pattern & 1:
                options = [factors] if chosen == 1 << pattern else self._extended(chosen, pattern)
                dense += self._solve_passes(chosen, kept, pattern, options)
        hot = chosen & self._one_hots
        for together in (hot, *(left for left, _ in _splits(hot))) if hot else ():
            dense += self._one_hot_passes(chosen, kept, together, own)
        allowed, exposed = [x for x in dense if x.elements <= self._most_elements], self._exposed_by(chosen)
        if allowed and not any(self._avoids(x, kept) for x in exposed):
            best = min(allowed, key=lambda x: x.cycles)
            numbers = {x.source for x in exposed if isinstance(x.source, int)}
            self._dense[chosen] = best._replace(exposed=best.exposed | numbers)
        if self._one_hots:
            self._apart[chosen] = self._ways_apart(chosen)

    def _exposed_by(self, chosen: int) -> list[_Value]:
        """In "ej,jd->d", the counts j have zeros for the rows that nothing picks. They expose jd.

        So they do a table without such rows, if it is the only one, as in "ej,d->jd".
        """
        inside = (x for n, x in enumerate(self._patterns) if chosen >> n & 1)
        picked = {label for x in inside for label in x.labels[x.leading :]}
        outside = (x for member, x in self._tables.items() if picked and not chosen & member)
        return [x for x in outside if x.labels & picked or len(self._tables) == 1]

    def _avoids(self, table: _Value, kept: Labels) -> bool:
        if self._avoid != Avoid.WHERE_CHEAP:
            return self._avoid == Avoid.ALL
        indexed = {label for x in self._patterns for label in (x.entry, *x.labels)}
        return kept <= indexed or table.labels - indexed <= kept

    def _ways_apart(self, chosen: int) -> list[_Factors]:
        """The cheapest for each count of values and each set of their labels."""
        ways: dict[tuple[int, Labels], _Factors] = {}
        for left, right in (chosen, 0), *_splits(chosen):
            for others in self._apart[right] if left > right and left in self._dense else ():
                way = self._dense[left], *others
                key = len(way), _labels_of(way)
                ways[key] = min(ways.get(key, way), way, key=lambda x: sum(value.cycles for value in x))
        return list(ways.values())

    def _one_hot_passes(
        self, chosen: int, kept: Labels, together: int, own: Sequence[_Factors]
    ) -> list[_Value]:
        numbers = tuple(n for n in range(len(self._patterns)) if together >> n & 1)
        patterns = [self._patterns[n] for n in numbers]
        leading, *others = {tuple(x.labels[: x.leading]) for x in patterns}
        picked = [label for x in patterns for label in x.labels[x.leading :]]
        writes_out = kept.issuperset(leading) and not kept.isdisjoint(picked) and chosen != self._all
        if (
            others
            or len(set(picked)) < len(picked)
            or (writes_out and self._volume(kept) > self._most_written_out)
        ):
            return []
        return [
            self._step(
                chosen,
                _Value(kept, factors or own[numbers[0]], numbers),
                self._picking(leading, picked, factors, kept),
            )
            for factors in self._apart[chosen ^ together]
            if factors or own[numbers[0]]
        ]

    def _picking(self, leading: Term, picked: Term, factors: _Factors, kept: Labels) -> float:
        entries, indexed = self._volume(frozenset(leading)), frozenset([*leading, *picked])
        dense = _labels_of(factors) - indexed
        width, inner = self._volume(dense), max([1, *(self._sizes[label] for label in dense)])
        if len(factors) == 2 and width >= _LEAST_MATRIX:
            *rows, matrix = sorted(
                [kept, *(x.labels for x in factors)], key=lambda x: self._volume(x & dense)
            )
            sides, picks = [self._volume(x & dense) for x in rows], matrix & indexed
            is_worth = entries >= _LEAST_GROUP * self._volume(picks) or width >= _LEAST_MATRIX_FOR_ONE_ROW
            if is_worth and len(picks) == 1 and picks <= set(picked) and _LEAST_SIDE * max(sides) <= width:
                return entries * (_GROUPED_ENTRY + sum(sides) * _ELEMENT + width * _DENSE_PRODUCT)
        weights = sum(x.labels.issubset(leading) for x in factors)  # which are read in order
        gathered = (len(factors) - weights) * math.ceil(inner / _LANES) * _GATHERED_VECTOR
        return entries * (_ENTRY + width / inner * (_TURN * (inner > 1) + weights * _ELEMENT + gathered))

    def _extended(self, chosen: int, pattern: int) -> list[_Factors]:
        return [
            (*factors, self._dense[right])
            for left, right in _splits(chosen)
            if right in self._dense
            for factors in self._open.get((left, pattern), ())
        ]

    def _solve_passes(self, chosen: int, kept: Labels, pattern: int, options: list[_Factors]) -> list[_Value]:
        """Returns the pass with a dense result, unless that would write the operand out."""
        entry, indexed, _ = self._patterns[pattern]
        if not (allowed := [x for x in options if sum(value.elements for value in x) <= self._most_elements]):
            return []

        def passing(factors: _Factors) -> float:
            width = self._volume(_labels_of(factors) - {entry, *indexed})
            return self._sizes[entry] * (_ENTRY + len(factors) * width * _GATHERED_ELEMENT)

        factors = min(allowed, key=lambda x: passing(x) + sum(value.cycles for value in x))
        self._open[chosen, pattern] = [factors]
        if not factors:  # the gradient of stored values has a bare pattern
            return []
        labels = kept if chosen == self._all else kept.difference(indexed) | {entry}
        summed = self._step(chosen, _Value(labels, factors, (pattern,)), passing(factors))
        self._open[chosen, pattern].append((summed,))
        if summed.elements <= self._most_elements:
            self._on_pattern[chosen, pattern] = summed
        writes_out = kept.issuperset(indexed) and chosen != self._all
        if entry in kept or (writes_out and not self._may_write_out):
            return []
        return [self._step(chosen, _Value(kept, factors, (pattern,)), passing(factors))]

    def _step(self, chosen: int, value: _Value, cycles: float) -> _Value:
        parts, elements = value.source, self._volume(value.labels)
        assert isinstance(parts, tuple)
        return value._replace(
            cycles=sum(part.cycles for part in parts)
            + _STEP
            + cycles
            + elements * (_ELEMENT if elements <= _CACHED_ELEMENTS else _UNCACHED_ELEMENT),
            elements=sum(part.elements for part in parts) + elements * (chosen != self._all),
            exposed=frozenset[int]().union(*(part.exposed for part in parts)),
        )


def _labels_of(factors: _Factors) -> Labels:
    return frozenset[int]().union(*(x.labels for x in factors))


def _splits(chosen: int) -> Iterator[tuple[int, int]]:
    left = chosen
    while left := (left - 1) & chosen:
        yield left, chosen ^ left


def order_steps(
    terms: Sequence[Term],
    output: Term,
    patterns: Sequence[tuple[int, Term, int]],
    sizes: Sequence[int],
    most_elements: float,
    is_gradient: bool = False,
    avoid: int = Avoid.NONE,
) -> Order:
    """Each pattern has the fields of `Indexed`. `sizes` is by label."""
    indexed = tuple(Indexed(entry, tuple(labels), leading) for entry, labels, leading in patterns)
    if most_elements == math.inf and any(x.leading for x in indexed):
        sizes = list(map(rounded, sizes))  # so that graphs of about one size share a search
    return _order_steps(
        tuple(map(tuple, terms)),
        tuple(output),
        indexed,
        tuple(sizes),
        most_elements,
        is_gradient,
        Avoid(avoid),
    )


def rounded(count: int) -> int:
    """Up, to four bits."""
    spare = max(count.bit_length() - 4, 0)
    return -(-count >> spare) << spare


@cached
def _order_steps(
    terms: Sequence[Term],
    output: Term,
    patterns: Sequence[Indexed],
    sizes: Sequence[int],
    most_elements: float,
    is_gradient: bool,
    avoid: Avoid,
) -> Order:
    held = sum(math.prod(sizes[label] for label in set(term)) for term in (*terms, output))
    grown = max(_MOST_GROWTH * held, _FEW_ELEMENTS)
    most = min(grown, most_elements) if sum(not x.leading for x in patterns) > 1 else most_elements
    search = functools.partial(_Search, terms, output, patterns, sizes, most, is_gradient, grown)
    if (best := search(Avoid.NONE).best()) is None:
        if most_elements < math.inf:
            order_steps(terms, output, patterns, sizes, math.inf)  # which raises if no limit would do
            raise EinsumError("memory_limit is too low for these sparse operands.")
        raise EinsumError(
            "sparse times sparse is not supported under a plan, a memory_limit, a tracer or a transform, "
            "or without a label that is sparse in both. Multiply those two first, or make one dense."
        )
    if most_elements < math.inf:  # a second run might not fit the limit
        avoid = max(avoid, Avoid.WHERE_CHEAP)
    if best.exposed and avoid:
        best = search(avoid).best() or best
    steps: list[OrderedStep] = []
    # A pass reads best where the labels of one-hot patterns are outermost, and the leading ones in order.
    outer = [label for x in patterns for label in x.labels[: x.leading]]
    outer += [label for x in patterns if x.leading for label in x.labels[x.leading :]]

    def number_of(value: _Value) -> int:
        if isinstance(value.source, int):
            return value.source
        inputs = list(map(number_of, value.source))
        term = list(dict.fromkeys([*(x for x in outer if x in value.labels), *sorted(value.labels)]))
        steps.append(OrderedStep(inputs, value.patterns, output if value is best else term))
        return len(terms) + len(steps) - 1

    number_of(best)
    return Order(steps, best.elements, sorted(best.exposed))

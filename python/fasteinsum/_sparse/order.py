"""Finds the cheapest order of steps, counting stored entries. Steps on one pattern may run as one pass."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

Labels = frozenset[int]

MOST_OPERANDS = 10  # since every subset is tried

# In cycles of one core, roughly.
_STEP, _ELEMENT, _DENSE_PRODUCT = 10_000, 0.3, 0.05
_ENTRY, _GATHERED_ELEMENT = 4, 0.15


class Node(NamedTuple):
    """An operand, or the result of a step on some `parts`."""

    labels: Labels  # without the sparse ones, if it lies on a pattern
    operand: int | None = None
    parts: tuple[Node, ...] = ()
    over: int | None = None  # the sparse operand whose entries its step runs over
    is_on_pattern: bool = False  # it has that operand's entries as an axis
    cycles: float = 0  # these two of all its steps
    elements: float = 0


class Search:
    def __init__(
        self,
        terms: Sequence[Labels],
        output: Labels,
        sizes: Sequence[int],
        sparse: Mapping[int, tuple[Labels, int]],
        most_elements: float,
    ) -> None:
        """`sparse` has the sparse labels and the entries of each such operand. Sets of operands are bits."""
        self._terms, self._output, self._sizes, self._sparse = terms, output, sizes, sparse
        self._most_elements, self._all = most_elements, (1 << len(terms)) - 1
        self._dense: dict[int, Node] = {}
        # For each sparse operand in a set: factors that a pass could multiply, on their own or once summed.
        self._factors: dict[tuple[int, int], list[tuple[Node, ...]]] = {}
        self._on_pattern: dict[tuple[int, int], Node] = {}
        for chosen in range(1, self._all + 1):
            self._solve(chosen)

    def best(self, on_pattern_of: int | None) -> Node | None:
        if on_pattern_of is None:
            return self._dense.get(self._all)
        return self._on_pattern.get((self._all, on_pattern_of))

    def _kept(self, chosen: int) -> Labels:
        inside, outside = set[int](), set(self._output)
        for n, term in enumerate(self._terms):
            (inside if chosen >> n & 1 else outside).update(term)
        return frozenset(inside & outside)

    def _volume(self, labels: Labels) -> int:
        return math.prod(self._sizes[label] for label in labels)

    def _solve(self, chosen: int) -> None:
        kept, dense = self._kept(chosen), list[Node]()
        if chosen.bit_count() == 1 and (operand := chosen.bit_length() - 1) not in self._sparse:
            dense.append(Node(kept, operand))
        for left, right in _splits(chosen):
            if left < right and left in self._dense and right in self._dense:
                parts = self._dense[left], self._dense[right]
                products = self._volume(parts[0].labels | parts[1].labels)
                dense.append(
                    self._step(chosen, Node(kept, None, parts), products * _DENSE_PRODUCT, self._volume(kept))
                )
        for owner in self._sparse:
            if chosen >> owner & 1:
                dense += self._solve_passes(chosen, kept, owner)
        if allowed := [node for node in dense if node.elements <= self._most_elements]:
            self._dense[chosen] = min(allowed, key=lambda node: node.cycles)

    def _solve_passes(self, chosen: int, kept: Labels, owner: int) -> list[Node]:
        """Returns the pass with a dense result, unless that would write the operand out."""
        indexed, entries = self._sparse[owner]
        if chosen == 1 << owner:
            options: list[tuple[Node, ...]] = [(Node(kept - indexed, owner, over=owner, is_on_pattern=True),)]
        else:
            options = [
                (*factors, self._dense[right])
                for left, right in _splits(chosen)
                if right in self._dense
                for factors in self._factors.get((left, owner), ())
            ]
        if not (allowed := [x for x in options if sum(node.elements for node in x) <= self._most_elements]):
            return []

        def passing(factors: tuple[Node, ...]) -> float:
            width = self._volume(frozenset[int]().union(*(node.labels for node in factors)) - indexed)
            return entries * (_ENTRY + len(factors) * width * _GATHERED_ELEMENT)

        factors = min(allowed, key=lambda x: passing(x) + sum(node.cycles for node in x))
        summed = Node(kept - indexed, None, factors, owner, is_on_pattern=True)
        summed = self._step(chosen, summed, passing(factors), entries * self._volume(summed.labels))
        self._factors[chosen, owner] = [factors, (summed,)]
        if summed.elements <= self._most_elements:
            self._on_pattern[chosen, owner] = summed
        if indexed <= kept and chosen != self._all:
            return []
        return [self._step(chosen, Node(kept, None, factors, owner), passing(factors), self._volume(kept))]

    def _step(self, chosen: int, node: Node, cycles: float, elements: int) -> Node:
        return node._replace(
            cycles=sum(part.cycles for part in node.parts) + _STEP + cycles + elements * _ELEMENT,
            elements=sum(part.elements for part in node.parts) + elements * (chosen != self._all),
        )


def _splits(chosen: int) -> Iterator[tuple[int, int]]:
    left = chosen
    while left := (left - 1) & chosen:
        yield left, chosen ^ left

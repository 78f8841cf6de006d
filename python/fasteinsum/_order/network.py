"""The operands as sets of labels, and a rough price for contracting them in some order."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .._core.equation import Shapes, bind
from .._extension import engine

Labels = frozenset[int]
# Operands count from 0, and each pair's result takes the next number.
Pairs = list[tuple[int, int]]

_COSTS = engine.COSTS  # in cycles of one core, for float32
_LEAST_REUSE = 3.99  # four, whichever way the counts were rounded


def price_step(left: Any, right: Any, result: Any, products: Any) -> Any:
    """From the elements of the three tensors, and the multiplications: numbers, or arrays of them."""
    reused = (
        (products >= _LEAST_REUSE * left) & (products >= _LEAST_REUSE * right) & (products > 1.5 * result)
    )
    streamed, cached = _COSTS["streamed_product"], _COSTS["cached_element"]
    return (
        products * (streamed - reused * (streamed - _COSTS["matrix_product"]))
        + (left + right + result) * cached
        + (result > _COSTS["cache_elements"]) * result * (_COSTS["uncached_element"] - cached)
    )


class Network(NamedTuple):
    inputs: list[Labels]  # without axes of size 1
    output: Labels
    sizes: list[int]  # an empty axis counts as 1, or every order would cost nothing

    @classmethod
    def of(cls, equation: str, shapes: Shapes) -> Network:
        parsed = bind(equation, shapes)[0]
        return cls.from_terms(parsed.terms, parsed.rank, shapes)

    @classmethod
    def from_terms(cls, terms: Sequence[Sequence[int]], rank: int, shapes: Shapes) -> Network:
        axes = [
            [axis for axis in zip(term, shape, strict=True) if axis[1] != 1]
            for term, shape in zip(terms, shapes, strict=True)
        ]
        sizes = [1] * max(rank, 1 + max((label for term in terms for label in term), default=-1))
        for label, size in itertools.chain(*axes):
            sizes[label] = size or 1
        return cls([frozenset([label for label, _ in own]) for own in axes], frozenset(range(rank)), sizes)

    def cut(self, extents: dict[int, int]) -> Network:
        """One slice."""
        return self._replace(sizes=[extents.get(label, size) for label, size in enumerate(self.sizes)])

    def products(self, pairs: Pairs) -> int:
        return sum(self.elements(left | right) for left, right, _ in self.steps(pairs))

    def elements(self, labels: Iterable[int]) -> int:
        return math.prod([self.sizes[label] for label in labels])

    def holders(self) -> Counter[int]:
        """How many operands, the output among them, have each label."""
        return Counter([label for labels in (*self.inputs, self.output) for label in labels])

    def summed_alone(self) -> Network:
        """After the sums that involve one operand only, which always come first."""
        holders = self.holders()
        inputs = [frozenset([label for label in labels if holders[label] > 1]) for labels in self.inputs]
        return self._replace(inputs=inputs)

    def steps(self, pairs: Pairs) -> Iterator[tuple[Labels, Labels, Labels]]:
        """The labels of each step's operands and result."""
        holders, tensors = self.holders(), list(self.inputs)
        for left, right in pairs:
            for label in tensors[left] & tensors[right]:
                holders[label] -= 1
            tensors.append(
                frozenset([label for label in tensors[left] | tensors[right] if holders[label] > 1])
            )
            yield tensors[left], tensors[right], tensors[-1]

    def peak_elements(self, pairs: Pairs) -> int:
        """Of the intermediates that exist at once, when the steps run in this order."""
        alive: dict[int, int] = {}
        peak = total = 0
        for number, (pair, (*_, result)) in enumerate(
            zip(pairs[:-1], self.steps(pairs), strict=False), len(self.inputs)
        ):
            alive[number] = self.elements(result)
            peak = max(peak, total := total + alive[number])
            total -= alive.pop(pair[0], 0) + alive.pop(pair[1], 0)
        return peak

    def price(self, pairs: Pairs) -> float:
        """Infinity if a step is past what the engine takes."""
        total = 0.0
        for left, right, result in self.steps(pairs):
            products = self.elements(left | right)
            if products > 1 << 58:
                return math.inf
            total += price_step(self.elements(left), self.elements(right), self.elements(result), products)
        return total

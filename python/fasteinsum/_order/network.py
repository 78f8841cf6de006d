"""The operands as sets of labels, and a rough price for contracting them in some order."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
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
        parsed, sizes = bind(equation, shapes)
        inputs = [
            frozenset([label for label, size in zip(term, shape, strict=True) if size != 1])
            for term, shape in zip(parsed.terms, shapes, strict=True)
        ]
        return cls(inputs, frozenset(range(parsed.rank)), [size or 1 for size in sizes])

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

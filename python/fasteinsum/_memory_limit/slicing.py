"""A path with its slices, and what they cost."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from .._core import dtypes
from .._core.description import Description, Problem
from .._core.equation import Shape, bind
from .._order.formats import to_path
from .._order.network import Network, Pairs

MAX_SLICES = 1 << 40
_LARGEST_TENSORS_TRIED = 3
_FLOPS_PER_SLICE = 2e6  # that could be done in the time that Python takes to start one

Extents = dict[int, int]  # each label that is cut, with the size of its slices


class Slicing(NamedTuple):
    problem: Problem
    terms: tuple[tuple[int, ...], ...]
    sizes: list[int]
    rank: int
    dtype: str  # of the result
    strides: Shape
    unsliced_flops: int
    part: Description  # of one slice
    peak_bytes: int
    extents: Extents
    is_tight: bool = False  # a user has set the limit, and spare pages count against it

    @classmethod
    def whole(cls, problem: Problem) -> Slicing:
        (parsed, sizes), whole = bind(problem.equation, problem.shapes), problem.describe()
        return cls(
            problem,
            parsed.terms,
            sizes,
            parsed.rank,
            whole.dtype,
            whole.strides,
            whole.flops,
            whole,
            whole.peak_bytes,
            {},
        )

    @property
    def path(self) -> tuple[tuple[int, ...], ...]:
        return to_path(self.part.pairs)

    @property
    def slices(self) -> int:
        return math.prod(-(-self.sizes[label] // extent) for label, extent in self.extents.items())

    @property
    def flops(self) -> int:
        """The last slice along a label may be shorter."""
        return round(self.part.flops * math.prod(self.sizes[label] / n for label, n in self.extents.items()))

    @property
    def cost(self) -> float:
        return self.flops + _FLOPS_PER_SLICE * self.slices

    @property
    def cuts_a_sum(self) -> bool:
        return max(self.extents, default=-1) >= self.rank

    def gradient_dtype(self, operand: int, dtype: str) -> str:
        """An operand that lacks a label that is cut gets a part of its gradient from each slice."""
        term, shape = self.terms[operand], self.problem.shapes[operand]
        own = {label for label, size in zip(term, shape, strict=True) if size != 1}
        return dtype if own >= self.extents.keys() else dtypes.for_sums(dtype)

    def cut(self, extents: Extents, in_stages: bool) -> Slicing:
        """The same path on other slices."""
        sliced = self._replace(extents=extents)
        peak, part = sliced._measure(extents, in_stages)
        # The last slices are shorter, and may be planned differently.
        if (last := {label: self.sizes[label] % n or n for label, n in extents.items()}) != extents:
            peak = max(peak, sliced._measure(last, in_stages)[0])
        return sliced._replace(part=part, peak_bytes=peak)

    def _measure(self, extents: Extents, in_stages: bool) -> tuple[int, Description]:
        problem = self.problem
        outlines = tuple(
            outline._replace(
                shape=tuple(
                    min(n, extents.get(label, n)) for label, n in zip(term, outline.shape, strict=True)
                ),
                twin=-1 if extents else outline.twin,
            )
            for term, outline in zip(self.terms, problem.outlines, strict=True)
        )
        dtype = dtypes.for_sums(problem.out_dtype or self.dtype) if self.cuts_a_sum else problem.out_dtype
        piece = problem._replace(outlines=outlines, optimize=self.path, out_dtype=dtype)
        part, network = piece.describe(), Network.of(piece.equation, piece.shapes)
        # A slice of the result waits apart unless our kernels write it in place. A cut sum may add a total.
        is_in_place = problem.planner.runs_natively(problem.device) and part.dtype == self.dtype != "bool"
        is_in_place &= not (self.cuts_a_sum and problem.semiring)
        waiting = 0 if is_in_place or not extents else 3 if self.cuts_a_sum else 1
        peak = part.peak_bytes + waiting * network.elements(network.output) * dtypes.ITEM_BYTES[part.dtype]
        return max(peak, _peak_in_stages(network, part)) if in_stages else peak, part


def _peak_in_stages(network: Network, part: Description) -> int:
    """Under autograd every intermediate is kept, and gradients of them and of the operands come and go."""
    intermediates = [network.elements(result) for *_, result in network.steps(part.pairs)]
    of_operands = sum(map(network.elements, network.inputs))
    elements = sum(intermediates) + 2 * max(intermediates, default=0) + 3 * of_operands
    return elements * dtypes.ITEM_BYTES[part.dtype] + 2 * part.scratch_bytes


def halvings(network: Network, pairs: Pairs, start: Extents) -> Iterator[Extents]:
    """Ever finer slices. Each halves the label that frees the most memory for the least repeated work."""
    steps = list(network.steps(pairs))
    products = [left | right for left, right, _ in steps] or network.inputs
    # Operands count a little, because packing and copies grow with them.
    weighted = [(result, 1.0) for *_, result in steps[:-1]] + [
        (x, 0.01) for x in (*network.inputs, network.output)
    ]
    extents = [min(size, start.get(label, size)) for label, size in enumerate(network.sizes)]

    while True:
        yield {label: n for label, n in enumerate(extents) if n < network.sizes[label]}
        current = network._replace(sizes=extents)
        held = [(labels, weight * current.elements(labels), weight) for labels, weight in weighted]
        works = [(labels, current.elements(labels)) for labels in products]
        largest = sorted(held, key=lambda item: item[2] - item[1])[:_LARGEST_TENSORS_TRIED]
        scores = []
        for label in {label for labels, *_ in largest for label in labels if extents[label] > 1}:
            half = -(-extents[label] // 2)
            shrinking = half / extents[label]
            more_slices = -(-network.sizes[label] // half) / -(-network.sizes[label] // extents[label])
            memory = sum(size * (shrinking if label in labels else 1) for labels, size, _ in held)
            work = more_slices * sum(size * (shrinking if label in labels else 1) for labels, size in works)
            scores.append(
                (round(math.log(memory) + 2 * math.log(work) + 0.1 * (label not in network.output), 1), label)
            )
        if not scores:
            return
        chosen = min(scores)[1]
        extents[chosen] = -(-extents[chosen] // 2)

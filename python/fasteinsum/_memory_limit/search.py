"""Chooses the slices that keep a contraction within a memory limit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from .._core import dtypes
from .._core.caches import cached
from .._core.description import Description, Problem
from .._core.equation import bind, error
from .._core.units import format_bytes
from .._order.formats import to_path
from .._order.network import Network

MAX_SLICES = 1 << 20
_LARGEST_TENSORS_TRIED = 3


class Slicing(NamedTuple):
    problem: Problem
    terms: tuple[tuple[int, ...], ...]
    sizes: list[int]
    rank: int
    extents: dict[int, int]  # of the labels that are cut
    path: tuple[tuple[int, ...], ...]
    whole: Description
    part: Description
    peak_bytes: int

    @property
    def slices(self) -> int:
        return math.prod(-(-self.sizes[label] // extent) for label, extent in self.extents.items())

    @property
    def flops(self) -> int:
        return self.slices * self.part.flops

    def gradient_dtype(self, operand: int, dtype: str) -> str:
        """An operand that lacks a label that is cut gets a part of its gradient from each slice."""
        term, shape = self.terms[operand], self.problem.shapes[operand]
        own = {label for label, size in zip(term, shape, strict=True) if size != 1}
        return dtype if own >= self.extents.keys() else dtypes.for_sums(dtype)

    @property
    def cuts_a_sum(self) -> bool:
        return max(self.extents, default=-1) >= self.rank


def _halvings(network: Network, pairs: list[tuple[int, int]]) -> Iterator[dict[int, int]]:
    """Ever finer slices. Each halves the label that frees the most memory for the least repeated work."""
    steps = list(network.steps(pairs))
    products = [left | right for left, right, _ in steps] or network.inputs
    # Operands count a little, because packing and copies grow with them.
    weighted = [(result, 1.0) for *_, result in steps[:-1]] + [
        (x, 0.01) for x in (*network.inputs, network.output)
    ]
    extents = list(network.sizes)

    def score(label: int) -> tuple[float, int]:
        trial = network._replace(sizes=[-(-n // 2) if at == label else n for at, n in enumerate(extents)])
        memory = sum(weight * trial.elements(labels) for labels, weight in weighted)
        work = sum(map(trial.elements, products)) * -(-network.sizes[label] // trial.sizes[label])
        repeated = work / -(-network.sizes[label] // extents[label])
        return round(
            math.log(memory) + 2 * math.log(repeated) + 0.1 * (label not in network.output), 1
        ), label

    while True:
        yield {label: n for label, n in enumerate(extents) if n < network.sizes[label]}
        current = network._replace(sizes=extents)
        largest = sorted(weighted, key=lambda item: -item[1] * (current.elements(item[0]) - 1))
        labels = {
            label for held, _ in largest[:_LARGEST_TENSORS_TRIED] for label in held if extents[label] > 1
        }
        if not labels:
            return
        chosen = min(labels, key=score)
        extents[chosen] = -(-extents[chosen] // 2)


def _peak_in_stages(network: Network, part: Description) -> int:
    """Under autograd every intermediate is kept, and gradients of them and of the operands come and go."""
    intermediates = [network.elements(result) for *_, result in network.steps(part.pairs)]
    elements = (
        sum(intermediates)
        + 2 * max(intermediates, default=0)
        + 3 * sum(map(network.elements, network.inputs))
    )
    return elements * dtypes.ITEM_BYTES[part.dtype] + 2 * part.scratch_bytes


def unsliced(problem: Problem) -> Slicing:
    (parsed, sizes), whole = bind(problem.equation, problem.shapes), problem.describe()
    return Slicing(
        problem, parsed.terms, sizes, parsed.rank, {}, to_path(whole.pairs), whole, whole, whole.peak_bytes
    )


def _measure(slicing: Slicing, extents: dict[int, int], in_stages: bool) -> tuple[int, Description]:
    """The peak memory and the steps of a slice with these extents."""
    problem = slicing.problem
    outlines = tuple(
        outline._replace(
            shape=tuple(min(n, extents.get(label, n)) for label, n in zip(term, outline.shape, strict=True)),
            twin=-1 if extents else outline.twin,
        )
        for term, outline in zip(slicing.terms, problem.outlines, strict=True)
    )
    dtype = dtypes.for_sums(slicing.whole.dtype) if slicing.cuts_a_sum else problem.out_dtype
    piece = problem._replace(outlines=outlines, optimize=slicing.path, out_dtype=dtype)
    part, network = piece.describe(), Network.of(piece.equation, piece.shapes)
    # A slice of the result waits apart unless our kernels write it in place. A cut sum may add a total.
    waiting = (
        2 if slicing.cuts_a_sum else int(bool(extents) and not problem.planner.runs_natively(problem.device))
    )
    peak = part.peak_bytes + waiting * network.elements(network.output) * dtypes.ITEM_BYTES[part.dtype]
    return max(peak, _peak_in_stages(network, part)) if in_stages else peak, part


@cached
def find_slicing(problem: Problem, limit: int, in_stages: bool, threads: int) -> Slicing:
    """The coarsest slicing that fits. No candidate depends on the limit, so a refusal can name the least.

    The threads are only for the cache: scratch memory grows with them.
    """
    whole = unsliced(problem)
    if whole.whole.is_view or 0 in whole.sizes:
        return whole
    least = math.inf
    for extents in _halvings(Network.of(problem.equation, problem.shapes), whole.whole.pairs):
        slicing = whole._replace(extents=extents)
        if slicing.slices > MAX_SLICES:
            break
        peak, part = _measure(slicing, extents, in_stages)
        # The last slices are shorter, and may be planned differently.
        if (last := {label: whole.sizes[label] % n or n for label, n in extents.items()}) != extents:
            peak = max(peak, _measure(slicing, last, in_stages)[0])
        if peak <= limit:
            return slicing._replace(part=part, peak_bytes=peak)
        least = min(least, peak)
    fault = f"memory_limit cannot be met: the least that would do is {least} bytes ({format_bytes(least)})."
    raise error(fault, problem.equation, problem.shapes)

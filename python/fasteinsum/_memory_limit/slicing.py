"""Chooses the slices that keep a contraction within a memory limit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._caches import cached
from .._equation import bind, error
from .._extension import engine
from .._order.formats import to_path
from .._order.network import Network
from .._report.description import Description, Layout, describe
from .._report.units import format_bytes

MAX_SLICES = 1 << 20
_LARGEST_TENSORS_TRIED = 3


class Slicing(NamedTuple):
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
    return elements * part.dtype.itemsize + 2 * part.scratch_bytes


@cached
def find_slicing(
    equation: str,
    layouts: tuple[Layout, ...],
    optimize: Any,
    out_dtype: torch.dtype | None,
    device: str,
    limit: int,
    in_stages: bool,
    threads: int,  # only for the cache: scratch memory grows with them
) -> Slicing:
    """The coarsest slicing that fits. No candidate depends on the limit, so a refusal can name the least."""
    shapes = tuple(layout.shape for layout in layouts)
    parsed, sizes = bind(equation, shapes)
    whole = describe(equation, layouts, optimize, out_dtype, device)
    unsliced = Slicing(parsed.terms, sizes, parsed.rank, {}, to_path(whole.pairs), whole, whole, 0)
    if whole.is_view or 0 in sizes:
        return unsliced

    def measure(slicing: Slicing, extents: dict[int, int]) -> tuple[int, Description]:
        parts = [
            layout._replace(
                shape=tuple(
                    min(n, extents.get(label, n)) for label, n in zip(term, layout.shape, strict=True)
                )
            )
            for term, layout in zip(parsed.terms, layouts, strict=True)
        ]
        dtype = sum_dtype(whole.dtype) if slicing.cuts_a_sum else out_dtype
        part = describe(equation, parts, slicing.path, dtype, device)
        network = Network.of(equation, tuple(layout.shape for layout in parts))
        # A slice of the result waits apart unless our kernels write it in place. A cut sum adds a total.
        waiting = 2 if slicing.cuts_a_sum else int(bool(extents) and not engine.runs_natively(device))
        peak = part.peak_bytes + waiting * network.elements(network.output) * part.dtype.itemsize
        return max(peak, _peak_in_stages(network, part)) if in_stages else peak, part

    least = math.inf
    for extents in _halvings(Network.of(equation, shapes), whole.pairs):
        slicing = unsliced._replace(extents=extents)
        if slicing.slices > MAX_SLICES:
            break
        peak, part = measure(slicing, extents)
        # The last slices are shorter, and may be planned differently.
        if (last := {label: sizes[label] % n or n for label, n in extents.items()}) != extents:
            peak = max(peak, measure(slicing, last)[0])
        if peak <= limit:
            return slicing._replace(part=part, peak_bytes=peak)
        least = min(least, peak)
    fault = f"memory_limit cannot be met: the least that would do is {least} bytes ({format_bytes(least)})."
    raise error(fault, equation, shapes)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """What the parts of a cut sum are added in."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype

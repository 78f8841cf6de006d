"""The orders and slices of large networks, by cotengra's simulated annealing.

Every search is seeded and bounded by a count of sweeps, never by the clock, so every run finds the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy

from .exhaustive import MOST_OPERANDS
from .network import Network, Pairs

_CYCLES_PER_SECOND = 3e9
_LEAST_SECONDS = 2  # of a contraction, for a search to repay importing cotengra too
_SHARE_OF_CONTRACTION = 0.25  # that the search may take
_MOST_SECONDS = 4  # half as much again may go to finding slices
# For each operand, on a slow core.
_SWEEP_SECONDS, _GREEDY_SECONDS = 22e-6, 400e-6
_GREEDY_RUNS, _SWEEPS_AT_A_TEMPERATURE, _MOST_TEMPERATURES = 8, 20, 30
_MOST_RESLICINGS = 8  # each takes as long as many sweeps
_MOST_OPERANDS_SWEPT = 1500
_MOST_OPERANDS = 10_000  # beyond which not even a few sweeps fit in the time


def pays(network: Network, price: float) -> bool:
    return (
        MOST_OPERANDS < len(network.inputs) <= _MOST_OPERANDS and price > _LEAST_SECONDS * _CYCLES_PER_SECOND
    )


def _in_cotengras_terms(network: Network) -> tuple[Any, Any, Any]:
    """Integers hash alike in every process, as strings do not."""
    inputs = [tuple(sorted(labels)) for labels in network.inputs]
    present = set().union(*inputs)
    return (
        inputs,
        tuple(sorted(network.output & present)),
        {label: network.sizes[label] for label in sorted(present)},
    )


def _tree_along(network: Network, pairs: Pairs) -> Any:
    import cotengra

    return cotengra.ContractionTree.from_path(*_in_cotengras_terms(network), ssa_path=pairs)


def _pairs_of(tree: Any) -> Pairs:
    return [(min(pair), max(pair)) for pair in tree.get_ssa_path()]


def _seconds_for(price: float) -> float:
    return min(_SHARE_OF_CONTRACTION * price / _CYCLES_PER_SECOND, _MOST_SECONDS)


def _temperatures(network: Network, seconds: float) -> int:
    each = len(network.inputs) * _SWEEP_SECONDS * _SWEEPS_AT_A_TEMPERATURE
    return int(min(max(seconds / each, 2), _MOST_TEMPERATURES))


def _sweep(network: Network) -> Pairs:
    """Takes the operands in their order along the network's longest extent, by its Fiedler vector.

    Annealing seldom finds its way from a greedy order to this one, which suits a lattice best.
    """
    count = len(network.inputs)
    incidence = numpy.zeros((count, len(network.sizes)))
    for operand, labels in enumerate(network.inputs):
        incidence[operand, list(labels)] = 1
    links = incidence * (numpy.log(network.sizes) / numpy.maximum(incidence.sum(0) - 1, 1)) @ incidence.T
    along = numpy.linalg.eigh(numpy.diag(links.sum(1)) - links)[1][:, 1]
    order = numpy.argsort(along.round(9), kind="stable").tolist()
    return [(order[step + 1], count + step - 1 if step else order[0]) for step in range(count - 1)]


def cheap_orders(network: Network, start: Pairs) -> Iterator[Pairs]:
    """Anneals `start` or a sweep, and then greedy orders, for as long as the best so far repays that."""
    from cotengra.pathfinders.path_basic import RandomGreedyOptimizer

    if len(network.inputs) <= _MOST_OPERANDS_SWEPT:
        start = min(start, _sweep(network), key=network.price)
        yield start
    least, spent, count = network.price(start), 0.0, len(network.inputs)
    tree = _tree_along(network, start)
    for seed in range(100):
        temperatures = _temperatures(network, _seconds_for(least) - spent)
        tree.simulated_anneal_(tstart=1, tsteps=temperatures, numiter=_SWEEPS_AT_A_TEMPERATURE, seed=seed)
        yield (pairs := _pairs_of(tree))
        least = min(least, network.price(pairs))
        spent += count * (
            temperatures * _SWEEPS_AT_A_TEMPERATURE * _SWEEP_SECONDS + _GREEDY_RUNS * _GREEDY_SECONDS
        )
        if spent * (seed + 2) / (seed + 1) > _seconds_for(least):
            return
        # Without its optional accelerator, whose random numbers differ.
        greedy = RandomGreedyOptimizer(max_repeats=_GREEDY_RUNS, seed=seed, accel=False, parallel=False)
        tree = greedy.search(*_in_cotengras_terms(network))


def sliced_orders(network: Network, start: Pairs, most_elements: int) -> Iterator[tuple[Pairs, list[int]]]:
    """Orders, each with the labels to slice so that no intermediate has more elements."""
    tree = _tree_along(network, start).slice(target_size=most_elements, seed=0)
    yield _pairs_of(tree), list(tree.sliced_inds)
    temperatures = _temperatures(network, _seconds_for(network.price(start)) / 4)
    tree.simulated_anneal_(
        tstart=0.5,
        tsteps=min(temperatures, _MOST_RESLICINGS),
        numiter=2 * _SWEEPS_AT_A_TEMPERATURE,
        target_size=most_elements,
        slice_mode="reslice",
        seed=0,
    )
    tree.slice_(target_size=most_elements, seed=0)
    yield _pairs_of(tree), list(tree.sliced_inds)

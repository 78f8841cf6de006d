"""The orders and slices of large networks, by cotengra's simulated annealing.

Every search is seeded and bounded by a count of sweeps, never by the clock, so every run finds the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .exhaustive import MOST_OPERANDS
from .network import Network, Pairs

_CYCLES_PER_SECOND = 3e9
_LEAST_SECONDS = 2  # of a contraction, for a search to repay importing cotengra too
_SHARE_OF_CONTRACTION = 0.25  # that the search may take
_MOST_SECONDS = 6  # as much again may go to finding slices
# For each operand, on a slow core.
_SWEEP_SECONDS, _GREEDY_SECONDS = 18e-6, 200e-6
_GREEDY_RUNS, _SWEEPS_AT_A_TEMPERATURE, _MOST_TEMPERATURES = 8, 20, 30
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


def cheap_orders(network: Network, start: Pairs) -> Iterator[Pairs]:
    """Anneals `start`, and then greedy orders, for as long as the best order so far makes that worthwhile."""
    from cotengra.pathfinders.path_basic import RandomGreedyOptimizer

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
    temperatures = _temperatures(network, _seconds_for(network.price(start)) / 2)
    tree.simulated_anneal_(
        tstart=0.5,
        tsteps=temperatures,
        numiter=_SWEEPS_AT_A_TEMPERATURE,
        target_size=most_elements,
        slice_mode="reslice",
        seed=0,
    )
    tree.slice_(target_size=most_elements, seed=0)
    yield _pairs_of(tree), list(tree.sliced_inds)

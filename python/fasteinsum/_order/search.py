"""Searches for cheap orders of contraction, for about as long as the contraction itself will take.

Budgets are estimates, never clocks, so the same call always gets the same path.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Callable
from typing import Any

from . import annealing
from .exhaustive import MOST_OPERANDS, exhaustive
from .network import Network, Pairs

_CYCLES_PER_MICROSECOND = 3000
_LEAST_BUDGET = 300  # microseconds: what torch.einsum spends on five operands at every call
_MOST_BUDGET = 500_000  # beyond which cotengra takes over
_SPLIT_MICROSECONDS = 0.03  # of the exhaustive search, for each way to split each subset
_GREEDY_MICROSECONDS = 60  # for each operand
_MOST_GREEDY_RUNS, _GREEDY_RUNS_BEFORE_ANNEALING = 64, 8
_MERGING_MICROSECONDS = 0.8  # times the cube of the operands
_OPERANDS_AFTER_MERGING = 9
_RIVAL_MICROSECONDS = 2000

# The engine compiles this many near-best paths of a large job, and keeps the cheapest by its own model.
_SHORTLIST = 4
_SHORTLIST_FACTOR = 2.0
_SHORTLIST_CYCLES_PER_STEP = 500_000


def left_to_right(count: int) -> Pairs:
    return [(count + step - 1 if step else 0, step + 1) for step in range(count - 1)]


def greedy(network: Network, cost: Any = "memory-removed") -> Pairs:
    from opt_einsum import paths

    # opt_einsum compares all operands that share a label, in pairs. One that thousands share is a batch.
    crowded = {label for label, count in network.holders().items() if count > 100}
    sizes = dict(enumerate(network.sizes))
    inputs: Any = network.inputs
    found = paths.ssa_greedy_optimize(inputs, network.output | crowded, sizes, cost_fn=cost)
    return [(min(pair), max(pair)) for pair in found]


def _jittered_cost(
    rng: random.Random, weight: float, result: int, left: int, right: int, *_: object
) -> float:
    return (min(result, 1 << 200) - weight * min(left + right, 1 << 200)) * rng.uniform(0.8, 1.25)


def _after_merging(network: Network, most: int) -> Pairs:
    """Merges the operands that make the smallest tensors, until the exhaustive search can take the rest.

    A greedy search never builds up small tensors so, as many vectors against one core need.
    """
    alive, pairs = dict(enumerate(network.inputs)), Pairs()
    while len(alive) > most:
        holders = network._replace(inputs=list(alive.values())).holders()
        merged = {
            (a, b): frozenset(
                n for n in alive[a] | alive[b] if holders[n] > (n in alive[a]) + (n in alive[b])
            )
            for a, b in itertools.combinations(alive, 2)
        }
        a, b = min(merged, key=lambda pair: network.elements(merged[pair]))
        alive[len(network.inputs) + len(pairs)] = merged[a, b]
        del alive[a], alive[b]
        pairs.append((a, b))
    numbers = [*alive, *range(len(network.inputs) + len(pairs), 2 * len(network.inputs))]
    rest = exhaustive(network._replace(inputs=list(alive.values())))[0][1]
    return pairs + [(numbers[a], numbers[b]) for a, b in rest]


def _budget(price: float) -> float:
    return min(max(_LEAST_BUDGET, price / _CYCLES_PER_MICROSECOND), _MOST_BUDGET)


def shortlist(
    network: Network, may_anneal: bool = True, rival: Callable[[], Pairs] | None = None
) -> list[Pairs]:
    """Paths worth compiling, the most promising first. None is to cost more than the rival's."""
    network, count = network.summed_alone(), len(network.inputs)
    exhaustive_time = 3**count * _SPLIT_MICROSECONDS if count <= MOST_OPERANDS else math.inf
    found = []
    if exhaustive_time > _LEAST_BUDGET or len(network.sizes) > 500:
        found = [(network.price(pairs), pairs) for pairs in (greedy(network), left_to_right(count))]
    if len(network.sizes) <= 500 and (not found or exhaustive_time <= _budget(min(found)[0])):
        found = exhaustive(network, _SHORTLIST)
    else:
        if len(network.sizes) <= 500 and count**3 * _MERGING_MICROSECONDS <= _budget(min(found)[0]) / 2:
            found.append((network.price(pairs := _after_merging(network, _OPERANDS_AFTER_MERGING)), pairs))
        if rival and _budget(min(found)[0]) >= _RIVAL_MICROSECONDS:
            found.append((network.price(pairs := rival()), pairs))
        rng = random.Random(0)
        for run in range(1, _MOST_GREEDY_RUNS):
            if run > _GREEDY_RUNS_BEFORE_ANNEALING and annealing.pays(network, min(found)[0]):
                break
            if run * count * _GREEDY_MICROSECONDS > _budget(min(found)[0]):
                break
            pairs = greedy(network, functools.partial(_jittered_cost, rng, rng.uniform(0, 2)))
            found.append((network.price(pairs), pairs))
        if may_anneal and annealing.pays(network, min(found)[0]):
            found += [
                (network.price(pairs), pairs) for pairs in annealing.cheap_orders(network, min(found)[1])
            ]
    found.sort()
    least = found[0][0]
    if least == math.inf or least < _SHORTLIST_CYCLES_PER_STEP * count:
        return [found[0][1]]
    return [pairs for price, pairs in found[:_SHORTLIST] if price <= _SHORTLIST_FACTOR * least]

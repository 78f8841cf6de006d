"""What each name of an opt_einsum strategy runs. Several of opt_einsum's own searches can take hours."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from .._core.equation import MAX_OPERANDS, Shapes, bind
from . import annealing, search
from .exhaustive import MOST_OPERANDS, exhaustive
from .formats import search_with, to_pairs
from .network import Network, Pairs

_MOST_CONNECTED_PARTS = 700
_MOST_OPERANDS_COMPARED = 6


def _flops(left: Any, right: Any, result: Any, products: Any) -> Any:
    return products * (1 + (products > result * (1 + 1e-10)))


def _padded(equation: str, shapes: Shapes) -> Network:
    """To opt_einsum a sum of one term is a sum too, hence the sizes just above 1."""
    parsed, sizes = bind(equation, shapes)
    padded: list = [size if size > 1 else 1 + 1e-9 for size in sizes]  # type: ignore[type-arg]
    return Network(list(map(frozenset, parsed.terms)), frozenset(range(parsed.rank)), padded)


def _fewest_flops(equation: str, shapes: Shapes) -> Pairs:
    """As opt_einsum counts them."""
    return exhaustive(_padded(equation, shapes), price=_flops)[0][1]


def _optimal(equation: str, shapes: Shapes) -> Pairs:
    """Where opt_einsum finds the same steps, they come in its order, which is torch's."""
    from opt_einsum.paths import optimal

    ours = _fewest_flops(equation, shapes)
    if len(shapes) > _MOST_OPERANDS_COMPARED:
        return ours
    theirs, network = (
        to_pairs(search_with(optimal, equation, shapes), equation, shapes),
        _padded(equation, shapes),
    )
    our_steps, their_steps = (
        Counter((frozenset(step[:2]), step[2]) for step in network.steps(pairs)) for pairs in (ours, theirs)
    )
    return theirs if our_steps == their_steps else ours


def _is_sparse(network: Network) -> bool:
    """Whether it has few enough connected parts for opt_einsum's dynamic programming to be quick."""
    if len(network.inputs) ** 2 > 2 * _MOST_CONNECTED_PARTS:
        return False
    links = [labels - network.output for labels in network.inputs]
    parts = [frozenset([operand]) for operand in range(len(links))]
    seen = set(parts)
    for part in parts:  # grows as it goes
        labels = frozenset().union(*(links[operand] for operand in part))
        larger = {part | {operand} for operand, own in enumerate(links) if own & labels} - seen
        parts += larger
        seen |= larger
        if len(parts) > _MOST_CONNECTED_PARTS:
            return False
    return True


def _thorough(equation: str, shapes: Shapes) -> Pairs:
    if len(shapes) <= MOST_OPERANDS:
        return _fewest_flops(equation, shapes)
    network = Network.of(equation, shapes).summed_alone()
    if _is_sparse(network):
        from opt_einsum.paths import dynamic_programming

        return to_pairs(search_with(dynamic_programming, equation, shapes), equation, shapes)
    start = search.shortlist(network, may_anneal=False)[0]
    return min([start, *annealing.cheap_orders(network, start)], key=network.price)


def _greedy(equation: str, shapes: Shapes) -> Pairs:
    return search.greedy(Network.of(equation, shapes))


class Strategy(NamedTuple):
    search: Callable[[str, Shapes], Pairs]
    most_operands: int = MAX_OPERANDS
    opt_einsums_up_to: int = 0  # where opt_einsum's own search is quick, it runs, and finds torch's path


STRATEGIES = {
    **dict.fromkeys(["auto", "greedy", "eager", "opportunistic"], Strategy(_greedy, opt_einsums_up_to=14)),
    "optimal": Strategy(_optimal, 10),
    "branch-all": Strategy(_fewest_flops, 12),
    "branch-2": Strategy(_thorough, 20),
    **dict.fromkeys(
        ["auto-hq", "branch-1", "dp", "dynamic-programming", "random-greedy", "random-greedy-128"],
        Strategy(_thorough),
    ),
}

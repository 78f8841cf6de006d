"""Turns any `optimize=` into the pairs to contract."""

from __future__ import annotations

import bisect
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import opt_einsum.paths
import torch

from . import _search
from ._equation import Shapes, bind, error
from ._network import Network, Pairs

# opt_einsum's format: positions in a list that loses each step's operands and gains its result at the end.
Path = Sequence[Sequence[int]]
Optimize: TypeAlias = bool | str | Path | opt_einsum.paths.PathOptimizer

# Past these counts, a search takes hours.
MAX_OPERANDS_OF = {"optimal": 10, "branch-all": 12, "branch-2": 20}
_MOST_OPERANDS_UNPRICED = 14
# Away from our kernels the path is torch's, unless it is priced this high and ours this many times lower.
_LEAST_PRICE_TO_IMPROVE = 1e6
_LEAST_IMPROVEMENT = 2


class Proposal(NamedTuple):
    paths: list[Pairs]  # of which the engine keeps the cheapest
    # On a path of our own nothing tells torch's layout, and a contiguous result is safe for any caller.
    contiguous: bool


def to_pairs(path: Path, equation: str, shapes: Shapes) -> Pairs:
    alive, count = list(range(len(shapes))), len(shapes)
    pairs: Pairs = []
    for step in path:
        if not step or len(set(step)) < len(step) or not 0 <= min(step) <= max(step) < len(alive):
            fault = f"path step {tuple(step)} must name different positions below {len(alive)}."
            raise error(fault, equation, shapes)
        result, *others = reversed([alive.pop(position) for position in sorted(step, reverse=True)])
        for other in others:
            pairs.append((result, other))
            result = count + len(pairs) - 1
        alive.append(result)
    if len(alive) > 1:
        raise error(f"the path leaves {len(alive)} operands uncontracted.", equation, shapes)
    return pairs


def to_path(pairs: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    count = len(pairs) + 1
    alive, path = list(range(count)), []
    for step, pair in enumerate(pairs):
        first, second = sorted(bisect.bisect_left(alive, number) for number in pair)
        del alive[second], alive[first]
        alive.append(count + step)
        path.append((first, second))
    return tuple(path) or ((0,),)


@functools.lru_cache(maxsize=256)
def search_with(search: Callable[..., Path], equation: str, shapes: Shapes) -> tuple[tuple[int, ...], ...]:
    """Poses the problem as opt_einsum.contract_path does, so a strategy finds the same path as for torch."""
    parsed, sizes = bind(equation, shapes)
    inputs = [frozenset(parsed.names[label] for label in term) for term in parsed.terms]
    size_of = {name: size or 1 for name, size in zip(parsed.names, sizes, strict=True)}
    return tuple(map(tuple, search(inputs, frozenset(parsed.names[: parsed.rank]), size_of)))


def normalize(optimize: Any, equation: str, shapes: Shapes) -> bool | str | Path:
    """Leaves False, a strategy's name or a path of plain tuples: what the engine's cache can compare."""
    if isinstance(optimize, bool | str):
        return "auto" if optimize is True else optimize and str(optimize)
    if callable(optimize):
        search = search_with if optimize.__hash__ else search_with.__wrapped__
        return search(optimize, equation, shapes) if len(shapes) > 2 else False
    try:
        steps = [step for step in optimize if not (isinstance(step, str) and step == "einsum_path")]
        return tuple(tuple(map(operator.index, step)) for step in steps)
    except TypeError:
        raise TypeError(
            f"optimize must be a bool, a strategy's name, a path or a PathOptimizer, not {optimize!r:.80}"
        ) from None


def follow_torch_flags(optimize: bool | str | Path) -> bool | str | Path:
    flags: Any = torch.backends.opt_einsum
    return (flags.enabled and flags.strategy) if optimize == "auto" else optimize


def _automatic(equation: str, shapes: Shapes, native: bool) -> Proposal:
    network = Network.of(equation, shapes)
    if native:
        return Proposal(_search.shortlist(network), contiguous=True)
    torchs = _by_strategy("auto", equation, shapes)
    price = network.summed_alone().price
    if price(torchs) >= _LEAST_PRICE_TO_IMPROVE:
        ours = _search.shortlist(network)[0]
        if _LEAST_IMPROVEMENT * price(ours) < price(torchs):
            return Proposal([ours], contiguous=True)
    return Proposal([torchs], contiguous=False)


def _by_strategy(name: str, equation: str, shapes: Shapes) -> Pairs:
    try:
        search = opt_einsum.paths.get_path_fn(name)
    except KeyError:
        fault = f"optimize={name!r} is no opt_einsum strategy; try 'auto', 'greedy', 'dp' or 'optimal'."
        raise error(fault, equation, shapes) from None
    name = name.lower()
    if len(shapes) > MAX_OPERANDS_OF.get(name, math.inf):
        fault = f"optimize={name!r} takes at most {MAX_OPERANDS_OF[name]} operands; use 'auto' or 'greedy'."
        raise error(fault, equation, shapes)
    if len(shapes) <= 2:
        return _search.left_to_right(len(shapes))
    if name in ("auto", "greedy") and len(shapes) > _MOST_OPERANDS_UNPRICED:
        return _search.greedy(Network.of(equation, shapes))
    return to_pairs(search_with.__wrapped__(search, equation, shapes), equation, shapes)


def _as_told(equation: str, shapes: Shapes, optimize: bool | str | Path) -> Pairs:
    if isinstance(optimize, str):
        return _by_strategy(optimize, equation, shapes)
    if isinstance(optimize, bool):
        return _search.left_to_right(len(shapes))
    return to_pairs(optimize, equation, shapes)


def propose(equation: str, shapes: Shapes, optimize: bool | str | Path, native: bool) -> Proposal:
    """One path, or for our own kernels a few."""
    many = len(shapes) > 2
    if many and optimize == "auto":
        proposal = _automatic(equation, shapes, native)
    else:
        proposal = Proposal([_as_told(equation, shapes, optimize)], contiguous=many and native)
    if (
        len(shapes) > _MOST_OPERANDS_UNPRICED
        and Network.of(equation, shapes).summed_alone().price(proposal.paths[0]) == math.inf
    ):
        raise error("on this path one step would take more than 2^58 multiplications.", equation, shapes)
    return proposal

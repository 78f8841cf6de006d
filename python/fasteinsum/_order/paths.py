"""Turns any `optimize=` into the pairs to contract."""

from __future__ import annotations

import functools
import math
import operator
from collections import ChainMap
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from .._core.caches import cached
from .._core.equation import MAX_OPERANDS, Shapes, error, parse
from . import search
from .formats import Path, SlicedPath, search_with, to_pairs
from .network import Network, Pairs
from .strategies import STRATEGIES


class Tree(Protocol):
    """Such as cotengra's."""

    def get_path(self) -> Any: ...


Optimize: TypeAlias = bool | str | Path | Callable[..., Any] | Tree | None

_MOST_OPERANDS_UNPRICED = 14
# torch's own search runs on up to this many operands. It would take hours on more, and ours stands in for it.
_MOST_OPERANDS_OF_TORCHS = {"auto": 200, "greedy": 200, "optimal": 8}

_search_once = cached(search_with)

# The dicts that hold torch.backends.opt_einsum's flags, once torch is loaded. The first with a flag counts.
flag_scopes: list[dict[str, Any]] = []


def _cuts_of(tree: Any, equation: str, shapes: Shapes) -> tuple[tuple[int, int], ...]:
    """The tree may name its labels otherwise, so they are matched by where they stand."""
    terms = parse(equation, shapes).terms
    if list(map(len, terms)) != list(map(len, tree.inputs)):
        raise error("the tree was made for operands with other dimensions.", equation, shapes)
    pairs = (zip(theirs, ours, strict=True) for theirs, ours in zip(tree.inputs, terms, strict=True))
    return tuple(sorted({(label, 1) for pair in pairs for name, label in pair if name in tree.sliced_inds}))


def normalize(optimize: Any, equation: str, shapes: Shapes) -> Any:
    """Leaves False, a strategy's name, a path of plain tuples or a SlicedPath: what a cache can compare."""
    if isinstance(optimize, SlicedPath):
        return optimize
    if optimize is None or isinstance(optimize, bool | str):
        return "auto" if optimize is True or optimize is None else optimize and str(optimize)
    if hasattr(optimize, "get_path"):  # a cotengra tree
        path = normalize(optimize.get_path(), equation, shapes)
        return (
            SlicedPath(path, _cuts_of(optimize, equation, shapes))
            if getattr(optimize, "sliced_inds", None)
            else path
        )
    if callable(optimize):
        search = _search_once if optimize.__hash__ else search_with
        return search(optimize, equation, shapes) if len(shapes) > 2 else False
    try:
        steps = [step for step in optimize if not (isinstance(step, str) and step == "einsum_path")]
        path = tuple(tuple(map(operator.index, step)) for step in steps)
    except TypeError:
        raise TypeError(
            f"optimize must be a bool, a strategy's name, a path or a PathOptimizer, not {optimize!r:.80}"
        ) from None
    if any(abs(position) > MAX_OPERANDS for step in path for position in step):
        to_pairs(path, equation, shapes)  # which refuses it, where the engine could not even read it
    return path


def follow_torch_flags(optimize: Any) -> Any:
    """What "auto" stands for under torch.backends.opt_einsum."""
    if optimize != "auto":
        return optimize
    flags = ChainMap[str, Any](*flag_scopes, {"enabled": True, "strategy": "auto"})
    return flags["enabled"] and flags["strategy"]


def _automatic(equation: str, shapes: Shapes, native: bool) -> list[Pairs]:
    # Away from our kernels nothing can check another order's range, so the path is torch's if it has one.
    if not native and equation.isascii():
        return [torchs_pairs(equation, shapes, "auto")]
    # Among more operands, torch's order is the greedy one, which the search starts from.
    differs = len(shapes) <= STRATEGIES["auto"].opt_einsums_up_to
    rival = functools.partial(_by_strategy, "auto", equation, shapes) if differs else None
    paths = search.shortlist(Network.of(equation, shapes), rival=rival)
    return paths if native else paths[:1]


def _by_strategy(name: str, equation: str, shapes: Shapes) -> Pairs:
    import opt_einsum.paths  # here, since many programs never need it, and it takes a while

    try:
        theirs = opt_einsum.paths.get_path_fn(name)
    except KeyError:
        fault = f"optimize={name!r} is no opt_einsum strategy; try 'auto', 'greedy', 'dp' or 'optimal'."
        raise error(fault, equation, shapes) from None
    ours = STRATEGIES.get(name.lower())  # none if another library registered the name
    if ours and len(shapes) > ours.most_operands:
        fault = f"optimize={name!r} takes at most {ours.most_operands} operands; use 'auto' or 'dp'."
        raise error(fault, equation, shapes)
    if len(shapes) <= 2:
        return search.left_to_right(len(shapes))
    if ours and len(shapes) > ours.opt_einsums_up_to:
        return ours.search(equation, shapes)
    return to_pairs(search_with(theirs, equation, shapes), equation, shapes)


def torchs_pairs(equation: str, shapes: Shapes, optimize: bool | str | Path) -> Pairs:
    """The path that torch.einsum takes, with opt_einsum or without."""
    if optimize is False or len(shapes) <= 2:
        return search.left_to_right(len(shapes))
    return _torchs_search(equation, shapes, optimize if optimize in ("greedy", "optimal") else "auto")


@cached
def _torchs_search(equation: str, shapes: Shapes, strategy: str) -> Pairs:
    import opt_einsum.paths

    if len(shapes) > _MOST_OPERANDS_OF_TORCHS[strategy]:
        return _by_strategy(strategy, equation, shapes)
    return to_pairs(
        search_with(opt_einsum.paths.get_path_fn(strategy), equation, shapes, 0), equation, shapes
    )


def _as_told(equation: str, shapes: Shapes, optimize: bool | str | Path) -> Pairs:
    if isinstance(optimize, str):
        return _by_strategy(optimize, equation, shapes)
    if isinstance(optimize, bool):
        return search.left_to_right(len(shapes))
    return to_pairs(optimize, equation, shapes)


def propose(equation: str, shapes: Shapes, optimize: bool | str | Path, native: bool) -> list[Pairs]:
    """One path, or for our own kernels a few."""
    is_automatic = len(shapes) > 2 and optimize == "auto"
    paths = _automatic(equation, shapes, native) if is_automatic else [_as_told(equation, shapes, optimize)]
    if (
        len(shapes) > _MOST_OPERANDS_UNPRICED
        and Network.of(equation, shapes).summed_alone().price(paths[0]) == math.inf
    ):
        raise error("on this path one step would take more than 2^58 multiplications.", equation, shapes)
    return paths

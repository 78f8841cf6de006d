"""Translates problems and paths to and from opt_einsum's formats."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._core.equation import Shapes, bind, error
from .network import Pairs

# opt_einsum's format: positions in a list that loses each step's operands and gains its result at the end.
Path = Sequence[Sequence[int]]


class SlicedPath(NamedTuple):
    """A path whose steps are to run on slices."""

    path: tuple[tuple[int, ...], ...]
    extents: tuple[tuple[int, int], ...]  # each label that is cut, with the size of its slices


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


def search_with(
    search: Callable[..., Path], equation: str, shapes: Shapes, least_size: int = 1
) -> tuple[tuple[int, ...], ...]:
    """Poses the problem as opt_einsum.contract_path does, so a strategy finds the same path as for torch."""
    parsed, sizes = bind(equation, shapes)
    inputs = [frozenset(parsed.names[label] for label in term) for term in parsed.terms]
    size_of = {name: size or least_size for name, size in zip(parsed.names, sizes, strict=True)}
    return tuple(map(tuple, search(inputs, frozenset(parsed.names[: parsed.rank]), size_of)))

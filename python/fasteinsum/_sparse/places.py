"""Numbers and matches the places of entries. Each axis has a row of coordinates, in int64."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .library import Indexing


def keys_of(library: Indexing, coordinates: Any) -> Any:
    """A number for each entry, which orders them as their places do."""
    numbers, count = coordinates[0] * 0, 1
    for row in coordinates if len(numbers) else ():
        size = int(row.max()) + 1
        if count * size >= 1 << 63:  # so both are numbered afresh, without gaps
            numbers, row = (library.functions.unique(x, return_inverse=True)[1] for x in (numbers, row))
            count = size = len(row)
        numbers, count = numbers * size + row, count * size
    return numbers


def numbered(library: Indexing, coordinates: Any) -> tuple[Any, Any]:
    """The distinct places in order, and each entry's number among them."""
    distinct, numbers = library.functions.unique(keys_of(library, coordinates), return_inverse=True)
    distinct[numbers] = library.count_to(len(numbers), numbers)  # now one entry at each place
    return coordinates[:, distinct], numbers


def matches(library: Indexing, left: Any, right: Any, most: int) -> Iterator[tuple[Any, Any]]:
    """The positions of all pairs of entries with equal coordinates, in one or more pieces of about `most`."""
    functions, count = library.functions, left.shape[1]
    keys = keys_of(library, functions.concatenate([left, right], 1))
    order = keys[count:].argsort(stable=True)
    ordered = keys[count:][order]
    first = functions.searchsorted(ordered, keys[:count])
    counts = functions.searchsorted(ordered, keys[:count], side="right") - first
    ends = counts.cumsum(0)
    shifts, start, done = first - (ends - counts), 0, 0
    while True:
        stop = min(max(int(functions.searchsorted(ends, done + most, side="right")), start + 1), count)
        pairs = int(ends[stop - 1]) - done if count else 0
        in_left = library.repeat(library.count_to(stop - start, keys) + start, counts[start:stop], pairs)
        yield in_left, order[shifts[in_left] + library.count_to(pairs, keys) + done]
        if stop == count:
            return
        start, done = stop, done + pairs

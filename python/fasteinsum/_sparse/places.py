"""Numbers and matches the places of entries. Each axis has a row of coordinates, in int64."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .library import Indexing

_PLACES_FOR_ENTRY = 4  # in a table that stands in for a search
_BITS_OF_SIEVE = 20
_PLACES_IN_SIEVE = 1 << _BITS_OF_SIEVE
_SCRAMBLER = 0x61C8864680B583EB  # from the golden ratio, for hashing by multiplication


def keys_of(library: Indexing, coordinates: Any) -> Any:
    """A number for each entry, which orders them as their places do."""
    numbers = coordinates[0]
    for row in coordinates[1:] if len(numbers) else ():
        size = int(row.max()) + 1
        if (int(numbers.max()) + 1) * size >= 1 << 63:  # so both are numbered afresh, without gaps
            numbers, row = (library.functions.unique(x, return_inverse=True)[1] for x in (numbers, row))
            size = len(row)
        numbers = numbers * size + row
    return numbers


def numbered(library: Indexing, coordinates: Any) -> tuple[Any, Any]:
    """The distinct places in order, and each entry's number among them."""
    distinct, numbers = library.functions.unique(keys_of(library, coordinates), return_inverse=True)
    distinct[numbers] = library.count_to(len(numbers), numbers)  # now one entry at each place
    return library.functions.stack([row[distinct] for row in coordinates]), numbers


def _hashed(keys: Any) -> Any:
    return ((keys * _SCRAMBLER) >> (64 - _BITS_OF_SIEVE)) & (_PLACES_IN_SIEVE - 1)


def _find(library: Indexing, keys: Any, ordered: Any) -> tuple[Any, Any, Any]:
    """Which keys may be among the ordered ones, where each of those begins, and how often it comes."""
    functions, which = library.functions, library.count_to(len(keys), keys)
    if len(keys) and len(ordered):
        size = max(int(keys.max()), int(ordered[-1])) + 1
        if size <= _PLACES_FOR_ENTRY * (len(keys) + len(ordered)):
            counts = functions.bincount(ordered, minlength=size)
            return which, (counts.cumsum(0) - counts)[keys], counts[keys]
    # A search is slow for keys in no order, so a sieve first drops most of those that it would not find.
    if (
        len(keys) > _PLACES_IN_SIEVE // 16
        and len(ordered) < _PLACES_IN_SIEVE // 2
        and (keys[1:] < keys[:-1]).any()
    ):
        sieve = functions.zeros(_PLACES_IN_SIEVE, dtype=functions.bool, device=keys.device)
        sieve[_hashed(ordered)] = True
        which = functions.argwhere(sieve[_hashed(keys)])[:, 0]
        keys = keys[which]
    first = functions.searchsorted(ordered, keys)
    return which, first, functions.searchsorted(ordered, keys, side="right") - first


def matches(library: Indexing, left: Any, right: Any, most: int) -> Iterator[tuple[Any, Any]]:
    """The positions of all pairs of entries with equal coordinates, in one or more pieces of about `most`."""
    functions, count = library.functions, len(left[0])
    keys = keys_of(library, [functions.concatenate(rows) for rows in zip(left, right, strict=True)])
    order = keys[count:].argsort(stable=True)
    which, first, counts = _find(library, keys[:count], keys[count:][order])
    count = len(which)
    ends = counts.cumsum(0)
    shifts, start, done = first - (ends - counts), 0, 0
    while True:
        stop = min(max(int(functions.searchsorted(ends, done + most, side="right")), start + 1), count)
        pairs = int(ends[stop - 1]) - done if count else 0
        in_left = library.repeat(library.count_to(stop - start, keys) + start, counts[start:stop], pairs)
        yield which[in_left], order[shifts[in_left] + library.count_to(pairs, keys) + done]
        if stop == count:
            return
        start, done = stop, done + pairs

"""Finds the pairs of entries that have equal coordinates. Each axis has a row of coordinates, in int64."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from .library import Indexing

_PLACES_FOR_ENTRY = 4  # in a table that stands in for a search
_LEAST_KEYS_FOR_SIEVE, _SIEVE_PLACES_FOR_ENTRY = 1 << 16, 8
_SCRAMBLER = 0x61C8864680B583EB  # from the golden ratio, for hashing by multiplication


def _keys_of(coordinates: Any, factors: Sequence[int]) -> Any:
    """There is a factor for each axis but the first. The products may wrap around."""
    keys = coordinates[0]
    for row, factor in zip(coordinates[1:], factors, strict=True):
        keys = keys * factor + row
    return keys


def most_pairs(library: Indexing, left: Any, right: Any) -> int:
    """A bound on how many there are, found without sorting."""
    bins = (len(left[0]) + len(right[0])) | 1
    in_left, in_right = (
        library.functions.bincount(_keys_of(x, [_SCRAMBLER] * (len(x) - 1)) % bins, minlength=bins)
        for x in (left, right)
    )
    return int((in_left * in_right).sum())


class SortedEntries:
    """Sorted once, so that matching a piece of other entries with them takes time in step with that piece."""

    def __init__(self, library: Indexing, coordinates: Any, sizes: Sequence[int]) -> None:
        self._library, self._coordinates, self._sizes = library, coordinates, sizes
        # If int64 cannot number all places, a key is a hash, which two places may share.
        self._keys_are_exact = math.prod(sizes) < 1 << 63
        self._factors = [size if self._keys_are_exact else _SCRAMBLER for size in sizes[1:]]
        keys = _keys_of(coordinates, self._factors)
        self._order = keys.argsort(stable=True)
        self._keys = keys[self._order]

    def matches(self, others: Any, most: int) -> Iterator[tuple[Any, Any]]:
        """The position of each pair among the others and among these, in pieces of about `most` pairs.

        There is at least one piece.
        """
        library = self._library
        which, first, counts = self._find(_keys_of(others, self._factors))
        count, ends = len(which), counts.cumsum(0)
        shifts, start, done = first - (ends - counts), 0, 0
        while True:
            fitting = int(library.functions.searchsorted(ends, done + most, side="right"))
            stop = min(max(fitting, start + 1), count)
            pairs = int(ends[stop - 1]) - done if count else 0
            found = library.repeat(library.count_to(stop - start, ends) + start, counts[start:stop], pairs)
            theirs, ours = which[found], self._order[shifts[found] + library.count_to(pairs, ends) + done]
            if not self._keys_are_exact:
                for their_row, our_row in zip(others, self._coordinates, strict=True):
                    agrees = their_row[theirs] == our_row[ours]
                    theirs, ours = theirs[agrees], ours[agrees]
            yield theirs, ours
            if stop == count:
                return
            start, done = stop, done + pairs

    def _find(self, keys: Any) -> tuple[Any, Any, Any]:
        """Which keys may be among the sorted ones, where each of those begins, and how often it comes."""
        functions = self._library.functions
        if math.prod(self._sizes) <= _PLACES_FOR_ENTRY * (len(keys) + len(self._keys)):
            first, counts = self._table
            return self._library.count_to(len(keys), keys), first[keys], counts[keys]
        # A search is slow for keys in no order, so a sieve first drops most of those that it would not find.
        if len(keys) > _LEAST_KEYS_FOR_SIEVE and (keys[1:] < keys[:-1]).any():
            which = functions.argwhere(self._sieve[self._hashed(keys)])[:, 0]
            keys = keys[which]
        else:
            which = self._library.count_to(len(keys), keys)
        first = functions.searchsorted(self._keys, keys)
        return which, first, functions.searchsorted(self._keys, keys, side="right") - first

    @functools.cached_property
    def _table(self) -> tuple[Any, Any]:
        """For every place, where its entries begin and how many they are."""
        counts = self._library.functions.bincount(self._keys, minlength=math.prod(self._sizes))
        return counts.cumsum(0) - counts, counts

    @functools.cached_property
    def _sieve(self) -> Any:
        functions = self._library.functions
        sieve = functions.zeros(1 << self._bits_of_sieve, dtype=functions.bool, device=self._keys.device)
        sieve[self._hashed(self._keys)] = True
        return sieve

    @property
    def _bits_of_sieve(self) -> int:
        return (_SIEVE_PLACES_FOR_ENTRY * (len(self._keys) + 1)).bit_length()

    def _hashed(self, keys: Any) -> Any:
        return ((keys * _SCRAMBLER) >> (64 - self._bits_of_sieve)) & ((1 << self._bits_of_sieve) - 1)

"""Numbers the places of entries. Each axis has a row of coordinates, in int64."""

from __future__ import annotations

from typing import Any

from .library import Indexing


def _keys_of(library: Indexing, coordinates: Any) -> Any:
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
    distinct, numbers = library.functions.unique(_keys_of(library, coordinates), return_inverse=True)
    distinct[numbers] = library.count_to(len(numbers), numbers)  # now one entry at each place
    return library.functions.stack([row[distinct] for row in coordinates]), numbers

"""The dtypes that the engine computes with. They go by their names, which torch and NumPy share."""

from __future__ import annotations

import functools
from collections.abc import Iterable

# In the order of csrc/core/element.h, each with the bytes of an element.
ITEM_BYTES = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}
_NEITHER_HOLDS_BOTH = {
    ("uint8", "int8"): "int16",
    ("float16", "bfloat16"): "float32",
    ("float64", "complex64"): "complex128",
}


def name_of(dtype: object) -> str:
    """Of one of torch's dtypes or NumPy's."""
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def _promote_pair(*two: str) -> str:
    earlier, later = sorted(two, key=list(ITEM_BYTES).index)
    return _NEITHER_HOLDS_BOTH.get((earlier, later), later)


def promoted(dtypes: Iterable[str]) -> str:
    """By torch's rules."""
    return functools.reduce(_promote_pair, dict.fromkeys(dtypes))


def is_exact(dtype: str) -> bool:
    return dtype.startswith(("bool", "int", "uint"))


def is_complex(dtype: str) -> bool:
    return dtype.startswith("complex")


def for_sums(dtype: str) -> str:
    """The dtype to add many parts in, or to scale in."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def in_engine(dtype: str) -> str:
    """Sums of unsigned integers have the bits of signed ones."""
    return dtype if dtype == "uint8" else dtype.removeprefix("u")

"""The dtypes that the engine computes with. They go by their names, which torch and NumPy share."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from .._extension import engine

ITEM_BYTES = engine.ITEM_BYTES


def name_of(dtype: object) -> str:
    """Of one of torch's dtypes or NumPy's."""
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def promoted(dtypes: Iterable[str]) -> str:
    """By torch's rules."""
    return functools.reduce(engine.promoted, dict.fromkeys(dtypes))


def is_exact(dtype: str) -> bool:
    return dtype.startswith(("bool", "int", "uint"))


def is_complex(dtype: str) -> bool:
    return dtype.startswith("complex")


def for_sums(dtype: str) -> str:
    """The dtype to scale in."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def in_engine(dtype: str) -> str:
    """Sums of unsigned integers have the bits of signed ones."""
    return dtype if dtype == "uint8" else dtype.removeprefix("u")

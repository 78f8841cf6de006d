"""Reads and writes quantities as people do."""

from __future__ import annotations

import contextlib
import math
import numbers

from .caches import cached
from .equation import EinsumError


def parse_bytes(amount: object) -> int:
    """An integer, or text such as "256MiB" (powers of 1024) or "1.5 GB" (powers of 1000)."""
    if isinstance(amount, bool) or not isinstance(amount, str | numbers.Real):
        raise TypeError(f"memory_limit must be a number of bytes or text such as '256MiB', not {amount!r}")
    with contextlib.suppress(ValueError):
        if 0 <= (count := _bytes_in(amount) if isinstance(amount, str) else float(amount)) < math.inf:
            return int(count)
    raise EinsumError(
        f"memory_limit={amount!r} is no amount of memory: write it like 1000000, '256MiB' or '1.5GB'"
    )


@cached
def _bytes_in(text: str) -> float:
    import bitmath

    # A lone small b would mean bits.
    return float(
        bitmath.parse_string("".join(text.split()).replace("b", "B"), bitmath.SI, strict=False).bytes
    )


def format_bytes(count: float) -> str:
    import humanize

    return humanize.naturalsize(count, binary=True) if count >= 1024 else f"{count:.0f} B"


def format_count(count: float) -> str:
    import humanize

    return humanize.metric(count) if count >= 1000 else f"{count:.0f}"


def format_seconds(seconds: float) -> str:
    value, unit = (
        (seconds, "s")
        if seconds >= 1
        else (seconds * 1e3, "ms")
        if seconds >= 1e-3
        else (seconds * 1e6, "us")
    )
    return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def format_shapes(shapes: tuple[tuple[int, ...], ...]) -> str:
    shown = ["x".join(map(str, shape)) or "()" for shape in shapes[:6]]
    return " ".join(shown) + (f" and {len(shapes) - 6} more" if len(shapes) > 6 else "")


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would act on."""
    return "".join(c if c.isprintable() else "?" for c in text)


def format_equation(equation: str, width: int = 60) -> str:
    text = printable("".join(equation.split()))
    return text if len(text) <= width else text[: width - 6] + " [cut]"

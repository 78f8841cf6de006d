"""Reads and writes quantities as people do."""

from __future__ import annotations

import math
import numbers
import re

from .equation import EinsumError

_BYTES = re.compile(r"(\d+(?:\.\d*)?(?:e\+?\d+)?|\.\d+)(?:([kmgt])(i?))?b?")


def parse_bytes(amount: object) -> int:
    """An integer, or text such as "256MiB" (powers of 1024) or "1.5 GB" (powers of 1000)."""
    if isinstance(amount, bool) or not isinstance(amount, str | numbers.Real):
        raise TypeError(f"memory_limit must be a number of bytes or text such as '256MiB', not {amount!r}")
    match = _BYTES.fullmatch("".join(str(amount).replace("_", "").split()).lower())
    power = " kmgt".index(match[2] or " ") if match else 0
    count = float(match[1]) * (1024 if match[3] else 1000) ** power if match else math.inf
    if math.isinf(count):
        raise EinsumError(
            f"memory_limit={amount!r} is no amount of memory: write it like 1000000, '256MiB' or '1.5GB'"
        )
    return int(count)


def _scaled(value: float, base: int, units: list[str]) -> str:
    power = min(int(math.log(max(value, 1), base)), len(units) - 1)
    scaled = value / base**power
    return f"{scaled:.0f} {units[power]}".strip() if scaled >= 100 else f"{scaled:.3g} {units[power]}".strip()


def format_bytes(count: float) -> str:
    return _scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"])


def format_count(count: float) -> str:
    return _scaled(count, 1000, ["", "k", "M", "G", "T", "P"])


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ["us", "ms", "s"])


def format_shapes(shapes: tuple[tuple[int, ...], ...]) -> str:
    shown = ["x".join(map(str, shape)) or "()" for shape in shapes[:6]]
    return " ".join(shown) + (f" and {len(shapes) - 6} more" if len(shapes) > 6 else "")


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would act on."""
    return "".join(c if c.isprintable() else "?" for c in text)


def format_equation(equation: str, width: int = 60) -> str:
    text = printable("".join(equation.split()))
    return text if len(text) <= width else text[: width - 6] + " [cut]"

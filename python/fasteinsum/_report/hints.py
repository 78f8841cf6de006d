"""Notices a product, a softmax and a product in a profile, and spells the attention that they are."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import numpy

from .._core.attention import read_attention
from .._core.call import Call
from .._core.description import label_letters
from .._core.equation import LETTERS, EinsumError, parse

_recent = threading.local()  # the equation and the shapes of each thread's last call, and of its result


def _is_softmax(weights: Any, axis: int) -> bool:
    """One row tells well enough. After dropout its sum is only near 1."""
    row = weights.detach() if hasattr(weights, "detach") else numpy.asarray(weights)
    row = row[tuple(slice(None) if place == axis else 0 for place in range(row.ndim))]
    with contextlib.suppress(RuntimeError, TypeError, IndexError):  # as under vmap, which shows no values
        return (
            "float" in str(row.dtype)
            and len(row) > 1
            and float(row.min()) >= 0
            and abs(float(row.sum()) - 1) < (1e-5 if row.dtype.itemsize > 2 else 0.01)
        )
    return False


def _attention_of(first_equation: str, first_shapes: Any, call: Call, place: int) -> str | None:
    """`place` is that of the weights in the second call."""
    first, second = parse(first_equation, first_shapes), parse(call.equation, call.shapes)
    of_weights, letters = second.terms[place], label_letters(first.names)
    summed = [axis for axis, label in enumerate(of_weights) if label >= second.rank]
    if len(summed) != 1 or not all(call.shapes[place]) or not _is_softmax(call.operands[place], summed[0]):
        return None
    unused = (letter for letter in "efg" + LETTERS[::-1] * 2 if letter not in letters)
    names = [
        letters[of_weights.index(x)] if x in of_weights else next(unused) for x in range(len(second.names))
    ]
    query, key = (
        "".join(letters[x] for x in term) for term in sorted(first.terms, key=lambda term: summed[0] in term)
    )
    equation = (
        f"{query},{key},{''.join(names[x] for x in second.terms[1 - place])}->{''.join(names[: second.rank])}"
    )
    read_attention(equation, [query, key, second.terms[1 - place]], False)
    return equation


def find_attention(call: Call, result: Any, looks: bool) -> str | None:
    """If it `looks`, the equation of the attention that would replace this call and the one before."""
    before, is_pair = getattr(_recent, "call", None), len(call.operands) == 2
    _recent.call = (call.equation, call.shapes, call.library.shape_of(result)) if is_pair else None
    if not (looks and is_pair and before and before[2] in call.shapes):
        return None
    with contextlib.suppress(EinsumError, RuntimeError, StopIteration):
        return _attention_of(before[0], before[1], call, call.shapes.index(before[2]))
    return None

"""Parses an equation, and checks it against the operands' shapes."""

from __future__ import annotations

import functools
import operator
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]
Shapes = tuple[Shape, ...]

MAX_EQUATION_LENGTH = 1_000_000
MAX_OPERANDS = 100_000
MAX_DIMENSIONS = 256

LETTERS = string.ascii_uppercase + string.ascii_lowercase
_SPACES = frozenset(string.whitespace + "\N{NO-BREAK SPACE}")
_ELLIPSIS = "."
_PASTED = {"→": "->", "⟶": "->", "…": "...", "，": ",", "–": "-", "—": "-", "−": "-"}  # noqa: RUF001


class EinsumError(RuntimeError, ValueError):
    """A bad equation, shape or option. torch raises RuntimeError for these, and numpy ValueError."""


class Equation(NamedTuple):
    """Labels are numbered as torch numbers them: the result's axes first, then the summed ones."""

    terms: tuple[tuple[int, ...], ...]
    rank: int
    names: tuple[str, ...]  # an axis of an ellipsis is "." and its distance from the right


class _Fault(Exception):
    """What is wrong, before the call is added to the message."""


def error(fault: str, equation: str, shapes: Sequence[Sequence[Any]]) -> EinsumError:
    """Every complaint about a call is worded here."""
    shown = equation if len(equation) <= 200 else equation[:200] + " [and more]"
    listed = ", ".join(str(tuple(shape)) for shape in shapes[:12]) + (
        ", and more" if len(shapes) > 12 else ""
    )
    return EinsumError(f"{fault}\n  equation: {shown!r}\n  shapes:   {listed}")


def _pasting_hints(equation: str) -> str:
    hints = []
    for character in sorted(set(equation) - _SPACES):
        if character in _PASTED:
            hints.append(f" Type {_PASTED[character]!r} in place of {character!r}.")
        elif unicodedata.category(character) in ("Zs", "Zl", "Zp", "Cf"):
            hints.append(f" Remove the invisible character U+{ord(character):04X}.")
    return "".join(hints[:3])


def _read_term(text: str, owner: str, digits_are_labels: bool) -> list[str]:
    before, dots, after = text.partition("...")
    if "." in before + after:
        raise _Fault(f"{owner} has " + ("more than one '...'" if "..." in after else "a '.' outside a '...'"))
    term = [c for c in before + _ELLIPSIS * bool(dots) + after if c not in _SPACES]
    for c in term:
        if c.isascii() and not (c.isalpha() or c == _ELLIPSIS or (digits_are_labels and c.isdigit())):
            raise _Fault(
                f"{c!r} in {owner} is no label: labels are letters, and one '->' comes before the output"
            )
    return term


def _spell_out(term: list[str], hidden: int) -> list[str]:
    if _ELLIPSIS not in term:
        return term
    at = term.index(_ELLIPSIS)
    return [*term[:at], *(f".{n}" for n in range(hidden, 0, -1)), *term[at + 1 :]]


def _parse(equation: str, ranks: tuple[int, ...]) -> Equation:
    if len(equation) > MAX_EQUATION_LENGTH:
        raise _Fault(f"the equation is longer than the limit of {MAX_EQUATION_LENGTH:,} characters")
    if len(ranks) > MAX_OPERANDS:
        raise _Fault(f"there are more operands than the limit of {MAX_OPERANDS:,}")
    inputs, arrow, output = equation.partition("->")
    texts = inputs.split(",")
    if len(texts) != len(ranks):
        raise _Fault(f"the equation has {len(texts)} term(s), but {len(ranks)} operand(s) were given")
    # A digit is usually a typing mistake, but generated networks turn to digits when letters run out.
    digits = not equation.isascii() or set(equation).issuperset(LETTERS)

    terms, most_hidden = [], 0
    for index, (text, rank) in enumerate(zip(texts, ranks, strict=True)):
        if rank > MAX_DIMENSIONS:
            raise _Fault(f"operand {index} has more dimensions than the limit of {MAX_DIMENSIONS}")
        term = _read_term(text, f"operand {index}", digits)
        named = len(term) - (_ELLIPSIS in term)
        if named > rank or (named < rank and _ELLIPSIS not in term):
            raise _Fault(
                f"operand {index} has {rank} dimension(s), but {text.strip()[:80]!r} has {named} label(s)"
            )
        terms.append(_spell_out(term, rank - named))
        most_hidden = max(most_hidden, rank - named)

    counts = Counter(label for term in terms for label in term)
    named_labels = sorted(label for label in counts if label[0] != _ELLIPSIS)
    implicit = [_ELLIPSIS, *(label for label in named_labels if counts[label] == 1)]
    kept = _spell_out(_read_term(output, "the output", digits) if arrow else implicit, most_hidden)
    for label, count in Counter(kept).items():
        if count > 1 or label not in counts:
            raise _Fault(
                f"output label {label!r} " + ("appears more than once" if count > 1 else "is in no operand")
            )
    if len(kept) > MAX_DIMENSIONS:
        raise _Fault(f"the result has more dimensions than the limit of {MAX_DIMENSIONS}")

    names = tuple(dict.fromkeys([*kept, *_spell_out([_ELLIPSIS], most_hidden), *named_labels]))
    numbers = {name: number for number, name in enumerate(names)}
    return Equation(tuple(tuple(numbers[label] for label in term) for term in terms), len(kept), names)


_parse_cached = functools.lru_cache(maxsize=256)(_parse)


def parse(equation: str, shapes: Sequence[Sequence[Any]]) -> Equation:
    """Only the shapes' lengths matter, so their sizes may be symbolic."""
    try:
        return _parse_cached(equation, tuple(map(len, shapes)))
    except _Fault as fault:
        raise error(f"{fault}.{_pasting_hints(equation)}", equation, shapes) from None


def numbered(equation: str, shapes: Shapes) -> tuple[Sequence[Sequence[int]], int, int]:
    """What the engine keeps of an equation."""
    terms, rank, names = parse(equation, shapes)
    return terms, rank, len(names)


def _describe_label(name: str) -> str:
    return f"axis -{name[1:]} of '...'" if name[0] == _ELLIPSIS else f"label {name!r}"


def bind(equation: str, shapes: Shapes) -> tuple[Equation, list[int]]:
    """The parsed equation, and each label's size."""
    parsed = parse(equation, shapes)
    sizes, owners = [1] * len(parsed.names), [0] * len(parsed.names)
    for index, (term, shape) in enumerate(zip(parsed.terms, shapes, strict=True)):
        for label, size in zip(term, shape, strict=True):
            if size != (first := shape[term.index(label)]):
                clash = f"is repeated in operand {index} with sizes {first} and {size}"
            elif size != 1 and sizes[label] not in (1, size):
                clash = f"has size {sizes[label]} in operand {owners[label]} but {size} in operand {index}"
            else:
                if size != 1:
                    sizes[label], owners[label] = size, index
                continue
            fault = f"{_describe_label(parsed.names[label])} {clash}.{_pasting_hints(equation)}"
            raise error(fault, equation, shapes)
    return parsed, sizes


def symbol(number: int) -> str:
    """Labels in sorting order, beginning with torch's 52."""
    if number < len(LETTERS):
        return LETTERS[number]
    return chr(0x4E00 + number if number < 0x5000 else 0x20000 + number)  # blocks without spaces or arrows


def spell(terms: Iterable[Iterable[int]], output: Iterable[int]) -> str:
    """An equation for numbered labels, with as few different letters as it takes."""
    letters: dict[int, str] = {}

    def word(labels: Iterable[int]) -> str:
        return "".join(letters.setdefault(label, symbol(len(letters))) for label in labels)

    return ",".join(map(word, terms)) + "->" + word(output)


def from_sublists(args: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """Turns (operand, labels, ..., [output labels]) into an equation and its operands."""
    has_output = len(args) % 2
    sublists = [
        [label if label is Ellipsis else operator.index(label) for label in sublist]
        for sublist in (*args[1::2], *args[len(args) - has_output :])
    ]
    numbers = {label for sublist in sublists for label in sublist if isinstance(label, int)}
    if min(numbers, default=0) < 0:
        raise EinsumError(f"labels in a sublist must not be negative, but one is {min(numbers)}")
    letters: dict[Any, str] = {Ellipsis: "...", **dict(enumerate(LETTERS))}
    for rank, number in enumerate(sorted(numbers - letters.keys()), len(LETTERS)):
        letters[number] = symbol(rank)
    words = ["".join(letters[label] for label in sublist) for sublist in sublists]
    output = "->" + words.pop() if has_output else ""
    return ",".join(words) + output, tuple(args[: len(args) - has_output : 2])

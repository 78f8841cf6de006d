"""Parses an equation, and checks it against the operands' shapes."""

from __future__ import annotations

import contextlib
import itertools
import operator
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

from .._extension import engine
from .caches import cached

Shape = tuple[int, ...]
Shapes = tuple[Shape, ...]

MAX_EQUATION_LENGTH = 1_000_000
MAX_OPERANDS = 100_000
MAX_DIMENSIONS = 256

LETTERS = string.ascii_uppercase + string.ascii_lowercase
symbol = engine.symbol  # the character for a numbered label
_SPACES = frozenset(string.whitespace + "\N{NO-BREAK SPACE}")
_ELLIPSIS = "."
# What editors and other documents put in place of our punctuation, by words of the character's name.
_PASTED = {"ARROW": "->", "ELLIPSIS": "...", "COMMA": ",", "DASH": "-", "MINUS": "-", "HYPHEN": "-"}
_PASTED |= {"GREATER-THAN": ">", "FULL STOP": "."}
_INVISIBLE = ("FILLER", "VARIATION SELECTOR", "GRAPHEME JOINER", "BLANK")


class EinsumError(RuntimeError, ValueError):
    """A bad equation, shape or option. torch raises RuntimeError for these, and numpy ValueError."""


class Equation(NamedTuple):
    """Labels are numbered as torch numbers them: the result's axes first, then the summed ones."""

    terms: tuple[tuple[int, ...], ...]
    rank: int
    names: tuple[str, ...]  # an axis of an ellipsis is "." and its distance from the right


class _Fault(Exception):
    """What is wrong, before the call is added to the message."""


def _quoted(equation: str) -> str:
    return repr(equation if len(equation) <= 200 else equation[:200] + " [and more]")


def error(fault: str, equation: str, shapes: Sequence[Sequence[Any]]) -> EinsumError:
    """Every complaint about a call is worded here."""
    listed = ", ".join(str(tuple(shape)) for shape in shapes[:12]) + (
        ", and more" if len(shapes) > 12 else ""
    )
    return EinsumError(f"{fault}\n  equation: {_quoted(equation)}\n  shapes:   {listed}")


@contextlib.contextmanager
def quoting(written: str, instead_of: str) -> Iterator[None]:
    """Complaints about an equation that we derived quote the one that the user wrote."""
    try:
        yield
    except EinsumError as mistake:
        mistake.args = (str(mistake).replace(_quoted(instead_of), _quoted(written)),)
        raise


def _pasting_hint(character: str) -> str:
    """What to do about a character that is unlikely to be meant as a label, and otherwise nothing."""
    if character.isascii() or character in _SPACES:
        return ""
    name, category = unicodedata.name(character, ""), unicodedata.category(character)
    if category[0] == "Z" or category in ("Cc", "Cf", "Cs") or any(word in name for word in _INVISIBLE):
        return f" Remove the invisible character U+{ord(character):04X}."
    if category[0] == "M":
        return f" The accent U+{ord(character):04X} is a character of its own: use a letter that includes it."
    meant = next((text for word, text in _PASTED.items() if word in name and category[0] in "PS"), None)
    return f" Type {meant!r} in place of {character!r}." if meant else ""


def _pasting_hints(equation: str) -> str:
    return "".join([*filter(None, map(_pasting_hint, sorted(set(equation[:MAX_EQUATION_LENGTH]))))][:3])


def _refuse_doubtful_labels(equation: str) -> None:
    """Counting dimensions exposes a stray character, unless an ellipsis absorbs the difference.

    opt_einsum and cotengra take every code point in turn, so one of a long series is a label after all.
    """
    present = set(equation)
    codes = set(map(ord, present)) if len(present) > len(LETTERS) else set()
    doubtful = {c for c in present if not codes & {ord(c) - 1, ord(c) + 1} and _pasting_hint(c)}
    dots = {c for c in doubtful if "'...'" in _pasting_hint(c)}
    # As a label, a pasted ellipsis means the same only if it is alone, and the output is spelled out.
    harmless = not dots or (len(doubtful) == 1 and "->" in equation)
    if (doubtful and "..." in equation) or not harmless or any("\ud800" <= c <= "\udfff" for c in present):
        raise _Fault("the equation has a character that is unlikely to be a label")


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


@cached
def _parse(equation: str, ranks: tuple[int, ...]) -> Equation:
    if len(ranks) > MAX_OPERANDS:
        raise _Fault(f"there are more operands than the limit of {MAX_OPERANDS:,}")
    if not equation.isascii():
        _refuse_doubtful_labels(equation)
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


def parse(equation: str, shapes: Sequence[Sequence[Any]]) -> Equation:
    """Only the shapes' lengths matter, so their sizes may be symbolic."""
    try:
        if len(equation) > MAX_EQUATION_LENGTH:
            raise _Fault(f"the equation is longer than the limit of {MAX_EQUATION_LENGTH:,} characters")
        return _parse(equation, tuple(map(len, shapes)))
    except _Fault as fault:
        raise error(f"{fault}.{_pasting_hints(equation)}", equation, shapes) from None


def _describe_label(name: str) -> str:
    return f"axis -{name[1:]} of '...'" if name[0] == _ELLIPSIS else f"label {name!r}"


def bind(equation: str, shapes: Shapes) -> tuple[Equation, list[int]]:
    """The parsed equation, and each label's size."""
    parsed = parse(equation, shapes)
    sizes = engine.bind_sizes(parsed.terms, len(parsed.names), shapes)
    if isinstance(sizes, list):
        return parsed, sizes
    index, axis = sizes
    label, size = parsed.terms[index][axis], shapes[index][axis]
    if size != (first := shapes[index][parsed.terms[index].index(label)]):
        clash = f"is repeated in operand {index} with sizes {first} and {size}"
    else:
        axes = ((n, *axis) for n in range(index) for axis in zip(parsed.terms[n], shapes[n], strict=True))
        owner, other = [
            (n, its_size) for n, its_label, its_size in axes if its_label == label and its_size != 1
        ][-1]
        clash = f"has size {other} in operand {owner} but {size} in operand {index}"
    raise error(
        f"{_describe_label(parsed.names[label])} {clash}.{_pasting_hints(equation)}", equation, shapes
    )


def spell(terms: Iterable[Iterable[int]], output: Iterable[int]) -> str:
    """An equation for numbered labels, with as few different letters as it takes."""
    letters: dict[int, str] = {}

    def word(labels: Iterable[int]) -> str:
        return "".join(letters.setdefault(label, symbol(len(letters))) for label in labels)

    return ",".join(map(word, terms)) + "->" + word(output)


def _number_labels(labels: Iterable[Any], has_output: bool) -> dict[Any, int]:
    """torch's 52 labels keep their numbers. Others follow in sorting order, which an implicit output has."""
    numbers = {label: label for label in labels if isinstance(label, int) and 0 <= label < len(LETTERS)}
    others = [label for label in labels if label not in numbers]
    if not has_output and others:
        try:
            return {label: rank for rank, label in enumerate(sorted(labels))}
        except TypeError:
            raise TypeError("labels that cannot be sorted need a list of the output's labels") from None
    return numbers | {label: number for number, label in enumerate(others, len(LETTERS))}


def _as_label(label: Any) -> Any:
    with contextlib.suppress(TypeError):
        return operator.index(label)  # a tensor's hash is its identity
    return label


def from_sublists(args: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """Turns (operand, labels, ..., [output labels]) into an equation and its operands."""
    has_output = len(args) % 2
    if len(args) // 2 > MAX_OPERANDS:
        raise EinsumError(f"there are more operands than the limit of {MAX_OPERANDS:,}")
    sublists, room = [], MAX_EQUATION_LENGTH // 2
    for sublist in (*args[1::2], *args[len(args) - has_output :]):
        # It may be lazy, and endless.
        sublists.append([x if type(x) is int else _as_label(x) for x in itertools.islice(sublist, room + 1)])
        if (room := room - len(sublists[-1])) < 0:
            raise EinsumError(f"the sublists hold more labels than the limit of {MAX_EQUATION_LENGTH // 2:,}")
    labels = dict.fromkeys(label for sublist in sublists for label in sublist if label is not Ellipsis)
    letters = {label: symbol(number) for label, number in _number_labels(labels, bool(has_output)).items()}
    words = ["".join([letters.get(label, "...") for label in sublist]) for sublist in sublists]
    output = "->" + words.pop() if has_output else ""
    return ",".join(words) + output, tuple(args[: len(args) - has_output : 2])


def can_read_twice(sublist: Any) -> bool:
    """Reading an iterator would leave the original nothing."""
    return isinstance(sublist, Sized) and not isinstance(sublist, Iterator)


def peek_arguments(args: Sequence[Any], may_hold_list: bool = False) -> tuple[str, tuple[Any, ...]] | None:
    """The equation and the operands, if reading them neither fails nor uses them up."""
    if len(args) < 2:
        return None
    if isinstance(args[0], str):
        is_list = may_hold_list and len(args) == 2 and isinstance(args[1], list | tuple)
        return args[0], tuple(args[1] if is_list else args[1:])
    if not all(map(can_read_twice, [*args[1::2], args[-1]])):
        return None
    try:
        return from_sublists(args)
    except (TypeError, EinsumError):
        return None


def without_repeats(equation: str) -> str:
    """Leaves each label of the output where it first stands. If it is too long, parse will refuse it."""
    return equation if len(equation) > MAX_EQUATION_LENGTH else _without_repeats(equation)


@cached
def _without_repeats(equation: str) -> str:
    inputs, arrow, output = equation.partition("->")
    first = {c: at for at, c in reversed(list(enumerate(output))) if c not in _SPACES and c != _ELLIPSIS}
    return inputs + arrow + "".join([c for at, c in enumerate(output) if first.get(c, at) == at])


def repeated_axes(equation: str, rank: int) -> list[int]:
    """For each axis of the output, the axis that it is in the output without repeats, which has this rank."""
    output = _read_term(equation.partition("->")[2], "the output", digits_are_labels=True)
    labels = _spell_out(output, rank - len(set(output) - {_ELLIPSIS}))
    if len(labels) > MAX_DIMENSIONS:
        raise EinsumError(f"the result has more dimensions than the limit of {MAX_DIMENSIONS}")
    return list(map(list(dict.fromkeys(labels)).index, labels))


def _plain_axes(axes: Any, depth: int = 2) -> Any:
    """As ints and lists of them, from whatever NumPy takes."""
    if depth == 0 or not hasattr(axes, "__len__") or getattr(axes, "ndim", 1) == 0:
        return operator.index(axes)
    if len(axes) > MAX_DIMENSIONS:
        raise EinsumError(f"tensordot: cannot sum over {len(axes)} axes")
    return [_plain_axes(item, depth - 1) for item in axes]


def tensordot_equation(left_rank: int, right_rank: int, axes: Any) -> str:
    equation = engine.tensordot_equation(left_rank, right_rank, axes)
    if equation := equation or engine.tensordot_equation(left_rank, right_rank, axes := _plain_axes(axes)):
        return equation
    wanted = f"sum over {axes} axes" if isinstance(axes, int) else f"pair up {axes} as different axes"
    raise EinsumError(
        f"tensordot: cannot {wanted} of operands with {left_rank} and {right_rank} dimension(s)"
    )

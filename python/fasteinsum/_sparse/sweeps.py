"""One run of the engine over the entries of a call's sparse or one-hot operands."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._core.call import Call
from .._core.description import Outline
from .._core.equation import EinsumError
from .._extension import engine
from .forms import Form, outlook, prepared
from .joins import sharing_labels
from .library import SparseLibrary, ascends
from .one_hot import bare
from .operands import Patterns, factors_of, read, without_unread_rows


class Sweep(NamedTuple):
    form: Form
    expression: object
    patterns: Patterns
    result: Any  # dense, or with one value for each entry
    faults: int  # the floating-point flags that it raised

    def may_be_spoilt_by_repeats(self, library: SparseLibrary) -> bool:
        """Entries of 2 and -1 at one place make a NaN of an infinity, where their sum would not."""
        if not self.faults & ~engine.UNDERFLOW and not self.form.owner:
            return False
        sparse = [self.patterns[x.operand] for x in self.form.stored if not x.leading]
        # A sparse result keeps the repeats apart, so there they raise no flag.
        return bool(
            (self.faults & ~engine.UNDERFLOW or any(x.may_repeat for x in sparse))
            and library.is_eager()
            and not library.is_finite(self.result)
            and not all(map(ascends, sparse))
        )


def run(
    library: SparseLibrary, call: Call, outlines: tuple[Outline, ...], form: Form, sums_repeats: bool = False
) -> Sweep:
    values, patterns = read(library, call, outlines, form, sums_repeats)
    # A table that has shrunk lies on one operand's entries, which could leave no order for two that meet.
    may_shrink = (
        _converts(form, outlines) and library.is_eager() and not (form.diagonals or sharing_labels(form))
    )
    if may_shrink and not _reads_narrow_table(library, call, form, patterns):
        form = without_unread_rows(library, outlines, form, values, patterns)
    limit: Any = call.memory_limit
    keywords: dict[str, Any] = {"semiring": call.semiring}
    if limit is not None:
        keywords["memory_limit"] = min(
            limit - outlook(call.equation, form, outlines, limit).copied_bytes, engine.NO_LIMIT
        )
    factors = factors_of(library, outlines, form, values, call.semiring)
    listed = [patterns[x.operand] for x in form.stored]
    expression = prepared(form, tuple(x.is_compressed for x in listed))
    engine.take_float_faults()  # of earlier work
    try:
        result = library.on_engine(
            expression, (*factors, *(x for its in listed for x in its.indices)), keywords
        )
    except EinsumError as refusal:
        raise call.error(f"{str(refusal).rstrip('.')}.") from None
    return Sweep(form, expression, patterns, result, engine.take_float_faults())


def as_scalar(library: SparseLibrary, result: Any) -> Any:
    """NumPy gives one in place of an array without axes."""
    return result if result.ndim or library.dense.name == "torch" else result[()]


def _converts(form: Form, outlines: tuple[Outline, ...]) -> bool:
    return {form.dtype, *(x.dtype for x in outlines)} != {form.working}


def _reads_narrow_table(library: SparseLibrary, call: Call, form: Form, patterns: Patterns) -> bool:
    """Whether the call only adds up rows of a 16-bit table, so that the engine will not widen that."""
    stored, *more = form.stored
    adds_up_rows = stored.leading >= 2 or patterns[stored.operand].is_compressed
    if more or not adds_up_rows or call.has_options or form.output[:-1] != stored.labels[:1]:
        return False
    rows, weights = (stored.labels[-1], form.output[-1]), stored.labels[: stored.leading]
    dense = {term: call.operands[n] for n, term in enumerate(form.terms) if n != stored.operand}
    return (
        len(dense) == len(form.terms) - 1
        and dense.keys() in ({rows}, {rows, weights or rows})
        and 1 not in (form.sizes[x] for x in (*stored.labels, *rows))  # which would make it another pass
        and all(library.outline(x).dtype == form.dtype for x in dense.values())
        and library.widens_itself(form.dtype, dense[rows])
        and dense[rows].stride(1) == 1
        and not any(x.requires_grad for x in bare(call.operands))  # backward would widen it
    )


def needs_only_reading(
    library: SparseLibrary, call: Call, outlines: tuple[Outline, ...], sweep: Sweep
) -> bool:
    """Whether a shortcut serves for other operands of the same signature."""
    form = sweep.form
    are_one_hot = all(x.leading for x in form.stored)
    has_fixed_form = are_one_hot or sum(bool(x.sparse_axes) for x in outlines) == 1
    if not has_fixed_form or form.diagonals:
        return False
    return not _converts(form, outlines) or (
        are_one_hot and _reads_narrow_table(library, call, form, sweep.patterns)
    )

"""Runs a contraction slice by slice, on tensors or on arrays."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from .._core import dtypes, scaling
from .._core.call import Call
from .._core.description import Problem, contiguous_strides
from .._core.units import parse_bytes
from .._extension import engine
from .._order.paths import follow_torch_flags
from .search import find_slicing
from .slicing import Slicing

Window = dict[int, slice]  # by label


@contextlib.contextmanager
def without_spare_pages() -> Iterator[None]:
    """Freed blocks that the engine kept for later would count against the limit."""
    before = engine.pause_page_reuse(True)
    try:
        yield
    finally:
        engine.pause_page_reuse(before)


def problem_of(call: Call) -> Problem:
    library, optimize = call.library, follow_torch_flags(call.optimize)
    outlines, device = library.outlines(call.operands), library.device_of(call.operands[0])
    return Problem(library, call.equation, outlines, optimize, call.out_dtype, device, call.semiring)


def slicing_for(call: Call, in_stages: bool = False) -> Slicing:
    limit = None if call.memory_limit is None else parse_bytes(call.memory_limit)
    return find_slicing(problem_of(call), limit, in_stages, call.library.thread_count())


def windows(slicing: Slicing, kept: bool) -> Iterator[Window]:
    """Over the labels that the result keeps, or over the others."""
    cuts = {label: n for label, n in slicing.extents.items() if (label < slicing.rank) == kept}
    for starts in itertools.product(
        *(range(0, slicing.sizes[label], extent) for label, extent in cuts.items())
    ):
        yield {label: slice(start, start + cuts[label]) for label, start in zip(cuts, starts, strict=True)}


def cut(array: Any, term: Sequence[int], window: Window) -> Any:
    whole = slice(None)
    cuts = [
        whole if size == 1 else window.get(label, whole)
        for label, size in zip(term, array.shape, strict=True)
    ]
    return array[(*cuts, ...)]  # the ellipsis keeps an array without axes an array


def part_of(call: Call, slicing: Slicing, window: Window) -> Call:
    operands = tuple(cut(x, term, window) for x, term in zip(call.operands, slicing.terms, strict=True))
    return call._replace(operands=operands, optimize=slicing.path)


def run_in_slices(call: Call, slicing: Slicing, dtype: str) -> Any:
    """The dtype is the result's. None if `out` or the factors do not suit it."""
    library, out, shape = call.library, call.out, tuple(slicing.sizes[: slicing.rank])
    if not (scaling.can_hold(dtype, call.alpha) and scaling.can_hold(dtype, call.beta)):
        return None
    if out is None:
        out = library.empty(call.operands[0], shape, slicing.strides, dtype)
    elif (tuple(out.shape), dtypes.name_of(out.dtype)) != (shape, dtype) or not library.may_write_into(
        out, call.operands
    ):
        return None
    with without_spare_pages() if slicing.is_tight else contextlib.nullcontext():
        for kept in windows(slicing, kept=True):
            target = call._replace(out=cut(out, range(slicing.rank), kept))
            if slicing.cuts_a_sum and call.semiring:
                _add_up_in_semiring(target, slicing, kept, dtypes.for_sums(dtype))
            elif slicing.cuts_a_sum:
                _add_up_slices(target, slicing, kept, dtypes.for_sums(dtype))
            else:
                scaling.deliver(part_of(target, slicing, kept), library.run_whole)
    return out


def _add_up_slices(call: Call, slicing: Slicing, kept: Window, dtype: str) -> None:
    library, shape = call.library, tuple(call.out.shape)
    is_wider = dtype != dtypes.name_of(call.out.dtype)
    total = library.empty(call.out, shape, contiguous_strides(shape), dtype) if is_wider else call.out
    beta = 0 if is_wider else call.beta
    for summed in windows(slicing, kept=False):
        part = part_of(call, slicing, kept | summed)._replace(out=total, out_dtype=dtype, beta=beta)
        scaling.deliver(part, library.run_whole)
        beta = 1
    if is_wider:
        scaling.store(call, total)


def _add_up_in_semiring(call: Call, slicing: Slicing, kept: Window, dtype: str) -> None:
    """The kernels cannot add to a result there, so each part is put beside the total, to be summed."""
    library, shape = call.library, (2, *call.out.shape)
    both = library.empty(call.out, shape, contiguous_strides(shape), dtype)
    for number, summed in enumerate(windows(slicing, kept=False)):
        part = part_of(call, slicing, kept | summed)._replace(out=both[min(number, 1), ...], out_dtype=dtype)
        scaling.deliver(part, library.run_whole)
        if number:
            total = Call(library, "a...->...", (both,), semiring=call.semiring)
            library.store(both[0, ...], library.run_whole(total))
    library.store(call.out, both[0, ...])

"""A plan as a table of its steps."""

from __future__ import annotations

from .._core.description import label_letters
from .._core.equation import parse
from .._core.units import format_bytes, format_count, format_equation
from .._memory_limit.slicing import Slicing
from .tables import Report

_HEADERS = ["step", "kernel", "batch x M x N x K", "FLOPs", "copied", "peak memory"]


def _rows(slicing: Slicing) -> list[list[str]]:
    return [
        [
            format_equation(step.equation),
            step.kernel + (f", {step.slices} slices" if step.slices > 1 else ""),
            " x ".join(map(str, step.batch_m_n_k)),
            format_count(step.flops),
            format_bytes(step.copied_bytes),
            format_bytes(step.live_bytes + step.scratch_bytes),
        ]
        for step in slicing.part.steps
    ]


def _cuts(slicing: Slicing) -> list[str]:
    if slicing.slices == 1:
        return []
    letters = label_letters(parse(slicing.problem.equation, slicing.problem.shapes).names)
    cuts = ", ".join(f"{letters[label]} by {extent}" for label, extent in slicing.extents.items())
    extra = slicing.flops / max(slicing.unsliced_flops, 1) - 1
    cost = f"That takes {extra:.0%} more FLOPs." if extra >= 0.005 else "That takes no more FLOPs."
    return [f"To save memory, these steps run {slicing.slices} times, on slices of {cuts}. {cost}"]


def _total(slicing: Slicing) -> str:
    if not slicing.part.steps:
        return "Nothing to compute: the result is " + (
            "a view." if slicing.part.is_view else "empty or zero."
        )
    copied = format_bytes(slicing.slices * sum(step.copied_bytes for step in slicing.part.steps))
    peak = f"{format_bytes(slicing.peak_bytes)} of peak memory beyond operands and result"
    return f"Total: {format_count(slicing.flops)} FLOPs, {copied} copied, {peak}"


def report_of(title: str, slicing: Slicing) -> Report:
    rows = [dict(zip(_HEADERS, row, strict=True)) for row in _rows(slicing)]
    return Report([title, *_cuts(slicing)], rows, _HEADERS[3:], [_total(slicing)])

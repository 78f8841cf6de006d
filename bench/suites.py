"""Loads benchmark cases: a suite in cases/ by name, or any file of that format by path."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch

from fasteinsum._core.description import Problem
from fasteinsum._order.paths import normalize
from fasteinsum._torch.adapter import TENSORS
from scoreboard import load_cases

SUITES = ["seeds", "tiny", "tccg", "models", "reported", "dtypes", "weak"]


class Case(NamedTuple):
    name: str
    equation: str
    shapes: list[list[int]]
    dtype: str
    strides: list[list[int] | None] | None = None
    conj: list[bool] | None = None
    path: list[list[int]] | None = None

    def operands(self, device: str = "cpu") -> list[torch.Tensor]:
        dtype, made = getattr(torch, self.dtype), []
        for n, shape in enumerate(self.shapes):
            strides = (self.strides and self.strides[n]) or torch.empty(shape, device="meta").stride()
            span = (
                1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
                if math.prod(shape)
                else 0
            )
            inexact = dtype.is_floating_point or dtype.is_complex
            draw = torch.rand if inexact else functools.partial(torch.randint, 4)
            operand = draw((span,), dtype=dtype, device=device).as_strided(shape, strides)
            made.append(operand.conj() if self.conj and self.conj[n] else operand)
        return made

    @property
    def optimize(self) -> Any:
        return self.path or "auto"

    def problem(self) -> Problem:
        outlines = TENSORS.outlines(self.operands("meta"))
        optimize = normalize(self.optimize, self.equation, tuple(outline.shape for outline in outlines))
        return Problem(TENSORS, self.equation, outlines, optimize)


def load(suite: str) -> list[Case]:
    cases = load_cases(suite)
    return [Case(**{field: case[field] for field in Case._fields if field in case}) for case in cases]

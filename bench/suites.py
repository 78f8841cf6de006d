"""Loads benchmark cases: a suite in cases/ by name, or any file of that format by path."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fasteinsum._core.description import Outline, Problem, contiguous_strides
from fasteinsum._order.paths import normalize
from fasteinsum._torch.adapter import TENSORS

SUITES = ["seeds", "tiny", "tccg", "models", "reported", "dtypes", "weak"]


class Case(NamedTuple):
    name: str
    equation: str
    shapes: list[list[int]]
    dtype: str
    strides: list[list[int] | None] | None = None
    conj: list[bool] | None = None
    path: list[tuple[int, ...]] | None = None
    scale: float = 1  # of a network's operands, which keeps its long products finite

    def operands(self, device: str = "cpu") -> list[torch.Tensor]:
        dtype, generator, made = getattr(torch, self.dtype), torch.Generator().manual_seed(0), []
        for n, shape in enumerate(self.shapes):
            strides = tuple((self.strides and self.strides[n]) or contiguous_strides(shape))
            span = Outline(tuple(shape), strides, self.dtype).span
            if device == "meta":
                flat = torch.empty(span, device="meta")
            elif not (dtype.is_floating_point or dtype.is_complex):
                flat = torch.randint(-3, 4, (span,), generator=generator)
            elif self.path:
                flat = (torch.rand(span, generator=generator, dtype=torch.float64) * 0.5 + 0.25) * self.scale
            else:
                flat = torch.randn(
                    span, generator=generator, dtype=torch.complex64 if dtype.is_complex else torch.float32
                )
            operand = flat.to(device, dtype).as_strided(shape, strides)
            made.append(operand.conj() if self.conj and self.conj[n] else operand)
        return made

    @property
    def has_gradients(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def optimize(self) -> Any:
        return self.path or "auto"

    def problem(self) -> Problem:
        outlines = TENSORS.outlines(self.operands("meta"))
        optimize = normalize(self.optimize, self.equation, tuple(outline.shape for outline in outlines))
        return Problem(TENSORS, self.equation, outlines, optimize)


def load(suite: str) -> list[Case]:
    file = Path(suite) if suite.endswith(".json") else Path(__file__).parent / f"cases/{suite}.json"
    records = json.loads(file.read_text(encoding="utf-8-sig"))["cases"]
    cases = [
        Case(**{field: record[field] for field in Case._fields if field in record}) for record in records
    ]
    return [case._replace(path=case.path and list(map(tuple, case.path))) for case in cases]

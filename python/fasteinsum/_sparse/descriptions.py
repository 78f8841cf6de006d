"""What a plan says of a call with sparse operands."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .._core import dtypes
from .._core.description import (
    Description,
    Outline,
    Problem,
    StepRow,
    contiguous,
    contiguous_strides,
    label_letters,
)
from .._core.equation import parse
from .._order.dtypes import result_dtype
from .forms import Form, form_of, outlook

_CYCLES_OF_ENTRY, _CYCLES_OF_FLOP = 4, 0.1  # roughly


class SparseProblem(Problem):
    def describe(self) -> Description:
        names = [x.dtype for x in self.outlines]
        form = form_of(
            self.equation, self.outlines, self.out_dtype or self._dtype(names), self.semiring, self.dense
        )
        expected = outlook(self.equation, form, self.outlines, self.memory_limit)
        steps, pairs = list[StepRow](), list[tuple[int, int]]()
        # For each value: its number in the path, and its term.
        numbers, terms = list(range(len(names))), list[Sequence[int]](form.terms)
        for inputs, patterns, output in expected.steps:
            one_hots = [
                x.operand
                for x in (form.stored[n] for n in patterns)
                if x.leading and x.entry in form.terms[x.operand]
            ]
            inputs = list(dict.fromkeys([*one_hots, *inputs]))  # the engine leaves their factors of 1 out
            number, *others = (numbers[n] for n in inputs)
            for other in others:
                pairs.append((number, other))
                number = len(names) + len(pairs) - 1
            numbers.append(number)
            terms.append(output)
            steps += self._steps_of(form, [terms[n] for n in inputs], output, patterns)
        return Description(
            steps, pairs, form.dtype, contiguous_strides(form.shape), False, {}, expected.peak_bytes
        )

    def _dtype(self, names: Sequence[str]) -> str:
        if self.semiring or not set(names) <= dtypes.ITEM_BYTES.keys():
            return dtypes.promoted(map(dtypes.in_engine, names))
        return result_dtype(self.equation, self.shapes, names, "auto")

    def _steps_of(
        self, form: Form, terms: list[Sequence[int]], output: Sequence[int], patterns: Sequence[int]
    ) -> list[StepRow]:
        names = parse(self.equation, self.shapes).names
        letters = label_letters([*names, *[".."] * (len(form.sizes) - len(names))])
        for stored in form.stored:
            letters[stored.entry] = "".join(letters[label] for label in stored.labels)
        *inputs, result = ("".join(letters[label] for label in term) for term in (*terms, output))
        passed = [form.stored[n] for n in patterns]
        equation = f"{','.join(inputs)}->{result}"
        if not patterns:
            outlines = tuple(
                contiguous([form.sizes[label] for label in term], form.working) for term in terms
            )
            return (
                Problem(self.planner, equation, outlines, device=self.device, semiring=self.semiring)
                .describe()
                .steps
            )
        entries = self.outlines[passed[0].operand].entries
        dense = {label for term in terms for label in term}.difference(
            *((x.entry, *x.labels) for x in passed)
        )
        width = math.prod(form.sizes[label] for label in dense)
        flops = entries * width * len(terms) * (4 if dtypes.is_complex(form.working) else 1)
        cycles, threads = entries * _CYCLES_OF_ENTRY + flops * _CYCLES_OF_FLOP, self.planner.thread_count()
        kernel = "indexed" if self.device == "cpu" else "gather and scatter"
        return [
            StepRow(
                equation, flops, kernel, (entries, 1, width, 1), 1, 1, 0, 0, 0, cycles, threads, 1 / threads
            )
        ]


def has_sparse(outlines: Sequence[Outline]) -> bool:
    return any(x.sparse_axes for x in outlines)

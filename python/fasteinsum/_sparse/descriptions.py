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
from .passes import ENTRY
from .schedules import Instruction, Schedule, schedule_for

_CYCLES_OF_ENTRY, _CYCLES_OF_FLOP = 4, 0.1  # roughly


class SparseProblem(Problem):
    def describe(self) -> Description:
        names = [x.dtype for x in self.outlines]
        schedule = schedule_for(
            self.equation,
            self.outlines,
            self.out_dtype or self._dtype(names),
            self.semiring,
            False,
            self.memory_limit,
        )
        steps, pairs = list[StepRow](), list[tuple[int, int]]()
        # For each value: its number in the path, and the entries that it runs over.
        numbers, entries = list(range(len(names))), [x.entries for x in self.outlines]
        for instruction in schedule.instructions:
            number, *others = (numbers[n] for n in instruction.inputs)
            for other in others:
                pairs.append((number, other))
                number = len(names) + len(pairs) - 1
            numbers.append(number)
            entries.append(entries[instruction.inputs[0]])
            steps += self._steps_of(schedule, instruction, entries[-1])
        return Description(
            steps, pairs, schedule.dtype, contiguous_strides(schedule.shape), False, {}, schedule.peak_bytes
        )

    def _dtype(self, names: Sequence[str]) -> str:
        if self.semiring or not set(names) <= dtypes.ITEM_BYTES.keys():
            return dtypes.promoted(map(dtypes.in_engine, names))
        return result_dtype(self.equation, self.shapes, names, "auto")

    def _steps_of(self, schedule: Schedule, instruction: Instruction, entries: int) -> list[StepRow]:
        names = parse(self.equation, self.shapes).names
        letters = label_letters([*names, *[".."] * (len(schedule.sizes) + 1 - len(names))])
        indexed = instruction.step.indexed if instruction.step else ()

        def word(term: Sequence[int]) -> str:
            return "".join(
                letters[label] for part in term for label in (indexed or [part] if part == ENTRY else [part])
            )

        equation = ",".join(map(word, instruction.terms)) + "->" + word(instruction.output)
        sizes = [*schedule.sizes, entries]
        if not instruction.step:
            outlines = tuple(
                contiguous([sizes[label] for label in term], schedule.working) for term in instruction.terms
            )
            return (
                Problem(self.planner, equation, outlines, device=self.device, semiring=self.semiring)
                .describe()
                .steps
            )
        dense = {label for term in instruction.terms for label in term} - {ENTRY, *indexed}
        width = math.prod(sizes[label] for label in dense)
        flops = entries * width * len(instruction.terms) * (4 if dtypes.is_complex(schedule.working) else 1)
        cycles, threads = entries * _CYCLES_OF_ENTRY + flops * _CYCLES_OF_FLOP, self.planner.thread_count()
        kernel = "indexed" if self.device == "cpu" else "gather and index_put"
        return [
            StepRow(
                equation, flops, kernel, (entries, 1, width, 1), 1, 1, 0, 0, 0, cycles, threads, 1 / threads
            )
        ]


def has_sparse(outlines: Sequence[Outline]) -> bool:
    return any(x.sparse_axes for x in outlines)

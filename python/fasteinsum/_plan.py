"""A contraction planned ahead: callable, printable and picklable."""

from __future__ import annotations

from typing import Any

import numpy
import torch

from ._call import Call
from ._einsum import einsum_with_options
from ._equation import EinsumError, Shapes, error, parse, without_repeats
from ._memory_limit.slicing import Slicing, find_slicing
from ._order.formats import to_path
from ._order.paths import Optimize, normalize
from ._report.description import (
    Description,
    Layout,
    contiguous,
    describe,
    label_letters,
    layouts_of,
    torch_dtype,
)
from ._report.units import format_bytes, format_count, format_equation, format_shapes, parse_bytes
from ._semirings import steps as semirings
from ._torch.dtypes import is_exact, promoted, result_dtype

# Of the pickled state. Every later release must read every earlier number. Format 2 added the semiring.
_FORMAT = 2


def _as_dtype(dtype: Any) -> Any:
    is_numpys = isinstance(dtype, numpy.dtype) or (
        isinstance(dtype, type) and issubclass(dtype, numpy.generic)
    )
    return torch_dtype(dtype) if is_numpys else dtype


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Plan:
    """Made by fasteinsum.plan(). Call it with operands of the planned shapes, or print it.

    Attributes:
        equation, shapes: As planned.
        dtype: The result's.
        path: The order of contraction, in opt_einsum's format.
    """

    equation: str
    shapes: Shapes
    dtype: torch.dtype
    path: tuple[tuple[int, ...], ...]
    _layouts: tuple[Layout, ...]
    _device: str
    _out_dtype: torch.dtype | None
    _memory_limit: int | None
    _kept_dtype: torch.dtype | None
    _semiring: str | None

    def __call__(self, *operands: Any, out: Any = None, alpha: complex = 1, beta: complex = 0) -> Any:
        shapes = tuple([getattr(operand, "shape", ()) for operand in operands])
        if shapes != self.shapes:
            raise error(f"this plan is for shapes {format_shapes(self.shapes)}.", self.equation, shapes)
        return einsum_with_options(
            self.equation,
            *operands,
            optimize=self.path,
            out=out,
            out_dtype=self._out_dtype or (self._kept_dtype and self._keep_dtype(operands)),
            memory_limit=self._memory_limit,
            alpha=alpha,
            beta=beta,
            semiring=self._semiring,
        )

    def _note_dtype(self) -> None:
        """An integer dtype can depend on the path that torch takes, and on the release that made the plan."""
        dtypes = [layout.dtype for layout in self._layouts]
        usual = result_dtype(without_repeats(self.equation), self.shapes, dtypes, self.path)
        can_be_asked = is_exact(self.dtype) and promoted([self.dtype, *dtypes]) == self.dtype
        self._kept_dtype = self.dtype if can_be_asked and usual != self.dtype else None

    def _keep_dtype(self, operands: tuple[torch.Tensor, ...]) -> torch.dtype | None:
        planned = all(x.dtype == layout.dtype for x, layout in zip(operands, self._layouts, strict=True))
        return self._kept_dtype if planned else None

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "semiring": self._semiring,
            "equation": self.equation,
            "shapes": self.shapes,
            "dtype": _name(self.dtype),
            "operand_dtypes": tuple(_name(layout.dtype) for layout in self._layouts),
            "path": self.path,
            "device": self._device,
            "out_dtype": self._out_dtype and _name(self._out_dtype),
            "memory_limit": self._memory_limit,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise EinsumError(f"this plan is in format {state['format']}, which needs a newer fasteinsum")
        self.equation, self.shapes, self.path = state["equation"], state["shapes"], state["path"]
        self.dtype = getattr(torch, state["dtype"])
        dtypes = [getattr(torch, name) for name in state["operand_dtypes"]]
        self._layouts = tuple(map(contiguous, self.shapes, dtypes))
        self._device, self._memory_limit = state["device"], state["memory_limit"]
        self._out_dtype = state["out_dtype"] and getattr(torch, state["out_dtype"])
        self._semiring = state.get("semiring")
        self._note_dtype()

    def __repr__(self) -> str:
        return f"<Plan {format_equation(self.equation)} on {format_shapes(self.shapes)}>"

    def __str__(self) -> str:
        from tabulate import tabulate

        slicing = self._slicing()
        described = slicing.part if slicing else self._describe(self.path)
        repeats = slicing.slices if slicing else 1
        problem = f"{format_equation(self.equation)} on {format_shapes(self.shapes)}"
        lines = [
            f"{problem}, {_name(self.dtype)}, {self._device}"
            + (f", {self._semiring}" if self._semiring else "")
        ]
        if slicing and repeats > 1:
            letters = label_letters(parse(without_repeats(self.equation), self.shapes).names)
            cuts = ", ".join(f"{letters[label]} by {extent}" for label, extent in slicing.extents.items())
            lines.append(f"To keep the memory limit, these steps run {repeats} times, on slices of {cuts}.")
        if not described.steps:
            return "\n".join(
                [
                    *lines,
                    "Nothing to compute: the result is "
                    + ("a view." if described.is_view else "empty or zero."),
                ]
            )

        rows = [
            (
                format_equation(step.equation),
                step.kernel + (f", {step.slices} slices" if step.slices > 1 else ""),
                " x ".join(map(str, step.batch_m_n_k)),
                format_count(step.flops),
                format_bytes(step.copied_bytes),
                format_bytes(step.live_bytes + step.scratch_bytes),
            )
            for step in described.steps
        ]
        headers = ["step", "kernel", "batch x M x N x K", "FLOPs", "copied", "peak memory"]
        lines.append(tabulate(rows, headers, disable_numparse=True, colalign=["left"] * 3 + ["right"] * 3))
        flops = format_count(repeats * sum(step.flops for step in described.steps))
        copied = format_bytes(repeats * sum(step.copied_bytes for step in described.steps))
        peak = format_bytes(slicing.peak_bytes if slicing else described.peak_bytes)
        return "\n".join(
            [
                *lines,
                f"Total: {flops} FLOPs, {copied} copied, {peak} of peak memory beyond operands and result",
            ]
        )

    def _describe(self, optimize: Any) -> Description:
        return describe(
            without_repeats(self.equation), self._layouts, optimize, self._out_dtype, self._device
        )

    def _slicing(self) -> Slicing | None:
        if self._memory_limit is None:
            return None
        options = self._out_dtype, self._device, self._memory_limit
        return find_slicing(
            without_repeats(self.equation), self._layouts, self.path, *options, False, torch.get_num_threads()
        )


def plan(
    equation: str,
    *operands_or_shapes: Any,
    optimize: Optimize = "auto",
    out_dtype: Any = None,
    memory_limit: int | str | None = None,
    dtype: Any = None,
    device: torch.device | str | None = None,
    semiring: str | None = None,
) -> Plan:
    """Choose the path once, without running anything. The options are those of einsum.

    A shape stands for a contiguous tensor. `dtype` and `device` apply to shapes, and default to those of
    the first tensor given, or else to torch's default dtype on the CPU.
    """
    if not isinstance(equation, str) or not operands_or_shapes:
        raise TypeError("plan takes an equation string, and then a tensor or a shape for each operand")
    given = [x for x in operands_or_shapes if isinstance(x, numpy.ndarray | numpy.generic)]
    dtype, out_dtype = (None if x is None else _as_dtype(x) for x in (dtype, out_dtype))
    layouts = iter(layouts_of(given) if given else ())
    operands_or_shapes = tuple(
        next(layouts).stand_in() if isinstance(x, numpy.ndarray | numpy.generic) else x
        for x in operands_or_shapes
    )
    first = next((x for x in operands_or_shapes if isinstance(x, torch.Tensor)), torch.empty(0, device="cpu"))
    made = Plan()
    made._layouts = tuple(
        Layout.of(x) if isinstance(x, torch.Tensor) else contiguous(x, dtype or first.dtype)
        for x in operands_or_shapes
    )
    made.equation, made.shapes = str(equation), tuple(layout.shape for layout in made._layouts)
    made._device = torch.device(device or ("cpu" if first.is_meta else first.device)).type
    made._out_dtype, made._memory_limit = (
        out_dtype,
        None if memory_limit is None else parse_bytes(memory_limit),
    )
    if out_dtype is not None:
        Call(
            equation, tuple(layout.stand_in() for layout in made._layouts), out_dtype=out_dtype
        ).check_out_dtype()
    made._semiring = semiring
    if semiring is not None:
        stand_ins = tuple(layout.stand_in() for layout in made._layouts)
        semirings.check(
            Call(equation, stand_ins, out_dtype=out_dtype, memory_limit=memory_limit, semiring=semiring)
        )
    described = made._describe(normalize(optimize, without_repeats(equation), made.shapes))
    made.dtype, made.path = (out_dtype or first.dtype) if given else described.dtype, to_path(described.pairs)
    made._note_dtype()
    made._slicing()  # a limit that cannot be met is refused now
    return made

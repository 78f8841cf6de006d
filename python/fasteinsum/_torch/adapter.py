"""Tensors, as the dispatcher sees them."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

import torch

from .._core import dtypes
from .._core.call import Call
from .._core.description import Outline, with_starts
from .._core.entries import libraries
from .._core.equation import EinsumError, Shape, from_sublists, peek_arguments
from .._dispatch import dispatch, route_for
from .._extension import engine
from .._order.dtypes import result_dtype
from . import internals, pairwise
from .binding import binding
from .stopwatch import Stopwatch

_SPELLED_FOR_TORCH = re.compile(r"[A-Za-z,.>\- ]*")


def split_arguments(args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The equation and the operands, from any of torch.einsum's three forms."""
    if len(args) < 2:
        raise EinsumError("einsum needs an equation and an operand, or an operand and its list of labels")
    if isinstance(args[0], torch.Tensor):
        return from_sublists(args)
    return args[0], tuple(args[1]) if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:]


def dispatch_tensors(args: tuple[Any, ...], options: dict[str, Any]) -> torch.Tensor:
    call = Call(TENSORS, *split_arguments(args), **options)
    if (
        isinstance(call.equation, str)
        and call.operands
        and all(isinstance(x, torch.Tensor) for x in call.operands)
    ):
        result: torch.Tensor = dispatch(call)
        return result
    if call.has_options or call.out is not None or call.is_scaled:
        raise TypeError("with options, einsum takes an equation string and tensors, and nothing else")
    engine.note_fallback("an operand that is no tensor")
    return internals.original_einsum(*args)  # an fx proxy, another __torch_function__ object, or a mistake


def read_call(args: tuple[Any, ...]) -> Call | None:
    """For a profile, which shows calls on tensors that have a shape."""
    equation, operands = peek_arguments(args, may_hold_list=True) or ("", ())
    with internals.without_function_modes():
        are_tensors = all(isinstance(x, torch.Tensor) and not x.is_nested for x in operands)
    return Call(TENSORS, equation, operands) if operands and are_tensors else None


def _are_sharded(operands: tuple[torch.Tensor, ...]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or not all(type(operand) is module.DTensor for operand in operands):
        return False
    return not torch.compiler.is_compiling() and len({x.device_mesh for x in operands}) == 1  # type: ignore[attr-defined]


def _is_beyond_torch(equation: str, operands: tuple[torch.Tensor, ...]) -> bool:
    """Whether torch.einsum would refuse the call, or would fix its symbolic sizes to search for a path."""
    sizes = (size for operand in operands if not operand.is_nested for size in operand.shape)
    if len(operands) > 2 and any(isinstance(size, torch.SymInt) for size in sizes):
        return True
    if torch.overrides.has_torch_function(operands):
        return False
    names = {dtypes.name_of(operand.dtype) for operand in operands}
    needs_promotion = names <= dtypes.ITEM_BYTES.keys() and (len(names) > 1 or "bool" in names)
    return needs_promotion or not _SPELLED_FOR_TORCH.fullmatch(equation)


class Tensors:
    name = "torch"

    def checked(self, call: Call) -> Call:
        if call.out is not None and not isinstance(call.out, torch.Tensor):
            raise TypeError(f"out must be a tensor, not {type(call.out).__name__}")
        if (dtype := call.out_dtype) is None:
            return call
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"out_dtype must be a torch.dtype, not {dtype!r}")
        common = internals.promoted(call.operands)
        if dtypes.name_of(dtype) not in dtypes.ITEM_BYTES or torch.promote_types(common, dtype) != dtype:
            raise call.error(
                f"out_dtype={dtype} must be a standard dtype, at least as wide as the operands' {common}."
            )
        return call._replace(out_dtype=dtypes.name_of(dtype))

    def shape_of(self, array: torch.Tensor) -> Shape:
        return internals.likely_shape(array)

    def device_of(self, array: torch.Tensor) -> str:
        return array.device.type

    def outlines(self, operands: Sequence[torch.Tensor]) -> tuple[Outline, ...]:
        outlines = [
            Outline(tuple(x.shape), x.stride(), dtypes.name_of(x.dtype), x.is_conj()) for x in operands
        ]
        return with_starts(outlines, [id(x) if x.is_meta else internals.start_of(x) for x in operands])

    def result_dtype(self, call: Call) -> str:
        names = [dtypes.name_of(operand.dtype) for operand in call.operands]
        if not call.out_dtype and (call.semiring or not set(names) <= dtypes.ITEM_BYTES.keys()):
            return dtypes.name_of(internals.promoted(call.operands))
        return call.out_dtype or result_dtype(call.equation, call.shapes, names, call.optimize)

    def thread_count(self) -> int:
        return engine.host_threads()

    def describe(
        self, equation: str, outlines: Sequence[Outline], keywords: dict[str, Any], device: str
    ) -> dict[str, Any]:
        return binding.describe(equation, outlines, keywords, device)

    def obstacle(self, call: Call) -> str | None:
        return binding.obstacle(call.operands) if call.memory_limit is None else self.obstacle_to_limit(call)

    def obstacle_to_limit(self, call: Call) -> str | None:
        # A function mode, such as a default device, has no say in how a limit is kept. Nor have saved-tensor
        # hooks, since torch has no such call whose saving we must match.
        with internals.without_function_modes(), torch.no_grad():
            if not all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in call.operands):
                return "a tensor subclass"
            transform = "a torch.func transform or forward mode"
            return binding.obstacle(call.operands) or (
                transform if binding.is_transformed(call.operands) else None
            )

    def on_engine(self, call: Call) -> Any:
        with internals.without_function_modes():
            return binding.einsum(call.equation, call.operands, call.keywords)

    def by_original(self, call: Call, obstacle: str) -> Any:
        if call.semiring and _are_sharded(call.operands):
            raise call.error("a semiring cannot be used with DTensors.")
        if call.semiring:
            ring = call.semiring, self.result_dtype(call)
            return pairwise.run(call, lambda step, *pair: binding.semiring_step(step, pair, *ring))
        if _are_sharded(call.operands):
            from . import sharded  # which imports torch.distributed

            return sharded.run(call, lambda local: route_for(local)(local))
        engine.note_fallback(obstacle)
        if call.has_options or _is_beyond_torch(call.equation, call.operands):
            return pairwise.run(call)
        return internals.original_einsum(call.equation, *call.operands)

    def converted(self, array: torch.Tensor, dtype: str) -> Any:
        return array.to(getattr(torch, dtype))

    def times(self, array: torch.Tensor, factor: complex) -> torch.Tensor:
        return array * factor

    def spread(self, result: torch.Tensor, axes: Sequence[int], zero: float) -> torch.Tensor:
        for axis, source in enumerate(axes):
            if (first := axes.index(source)) < axis:
                moved = result.movedim(first, -1)
                result = torch.diag_embed(moved, dim1=first, dim2=axis)
                if zero:
                    on_diagonal = torch.diag_embed(
                        torch.ones_like(moved, dtype=torch.bool), dim1=first, dim2=axis
                    )
                    result = result.where(on_diagonal, zero)
        return result

    def prepare_out(self, call: Call, result: torch.Tensor) -> None:
        """An empty one is resized."""
        out: torch.Tensor = call.out
        if out.device != result.device or not torch.can_cast(result.dtype, out.dtype):
            raise call.error(
                f"out is {out.dtype} on {out.device}, but the result is {result.dtype} on {result.device}."
            )
        if out.shape != result.shape:
            if out.numel() or call.beta != 0:
                raise call.error(
                    f"out has shape {tuple(out.shape)}, but the result has {tuple(result.shape)}."
                )
            out.resize_(result.shape)

    def store(self, out: torch.Tensor, result: torch.Tensor) -> None:
        out.copy_(result.clone() if internals.may_be_view(result) else result)

    def stopwatch(self, call: Call) -> Stopwatch:
        return Stopwatch(call)


TENSORS = libraries[Tensors.name] = Tensors()

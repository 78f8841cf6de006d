"""Finds a route for each call that the engine's fast entry leaves to Python."""

from __future__ import annotations

import functools
import operator
import re
import sys
import weakref
from typing import Any

import torch

from . import _memory, _pairwise, _profile
from ._dtypes import DTYPES, promoted
from ._equation import EinsumError, Shapes, error, from_sublists, parse, repeated_axes, without_repeats
from ._extension import engine
from ._paths import Optimize, normalize
from ._torch_internals import checkpoint_place, hide_from_dynamo, is_wrapped, original_einsum, size_hint

_SPELLED_FOR_TORCH = re.compile(r"[A-Za-z,.>\- ]*")
# For each checkpointed region, the places at which its forward pass ran on the engine.
_engine_places: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def split_arguments(args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The equation and the operands, from any of torch.einsum's three forms."""
    if len(args) < 2:
        raise EinsumError("einsum needs an equation and an operand, or an operand and its list of labels")
    if isinstance(args[0], torch.Tensor):
        return from_sublists(args)
    return args[0], tuple(args[1]) if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:]


def dispatch(
    args: tuple[Any, ...],
    optimize: Optimize = "auto",
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    memory_limit: int | str | None = None,
) -> torch.Tensor:
    equation, operands = split_arguments(args)
    has_options = not (
        isinstance(optimize, str) and optimize == "auto" and out_dtype is None and memory_limit is None
    )
    if not (isinstance(equation, str) and operands and all(isinstance(x, torch.Tensor) for x in operands)):
        if has_options or out is not None:
            raise TypeError("with options, einsum takes an equation string and tensors, and nothing else")
        return original_einsum(*args)  # an fx proxy, another __torch_function__ object, or a mistake
    if out is not None and not isinstance(out, torch.Tensor):
        raise TypeError(f"out must be a tensor, not {type(out).__name__}")
    if (unique := without_repeats(equation)) != equation:
        spread = _spread(dispatch((unique, operands), optimize, None, out_dtype, memory_limit), equation)
        return spread if out is None else write_out(out, spread, equation, operands)
    if not equation.isascii():
        parse(equation, _shapes(operands))  # the engine cannot even read some characters
    if has_options:
        check_out_dtype(out_dtype, equation, operands)
        optimize = normalize(optimize, equation, _shapes(operands))

    obstacle = _agree_with_checkpoint(engine.obstacle(operands), operands)
    if memory_limit is not None:
        route = functools.partial(_memory.run, equation, operands, optimize, out_dtype, memory_limit, out)
    elif obstacle is None:
        route = functools.partial(engine.einsum, equation, operands, optimize, out_dtype, out)
    elif _are_sharded(operands):
        from . import _sharded

        obstacle, route = None, functools.partial(_sharded.run, equation, operands, optimize, out_dtype)
    elif has_options or _is_beyond_torch(equation, operands):
        route = functools.partial(_pairwise.run, equation, operands, optimize, out_dtype)
    else:
        route = functools.partial(original_einsum, equation, *operands)

    result: torch.Tensor = _profile.observe(route, equation, operands, optimize, out_dtype, obstacle)
    return result if out is None or result is out else write_out(out, result, equation, operands)


hide_from_dynamo(dispatch.__code__)


def dispatch_as_torch(args: tuple[Any, ...]) -> torch.Tensor:
    """Under the patch, what torch.einsum refuses as a mistake gets torch's own message."""
    try:
        if _has_torchs_form(args):
            return dispatch(args)
    except EinsumError as ours:
        try:
            return original_einsum(*args)
        except (RuntimeError, ValueError) as theirs:
            raise EinsumError(*theirs.args) from ours
    return original_einsum(*args)


hide_from_dynamo(dispatch_as_torch.__code__)


def _has_torchs_form(args: tuple[Any, ...]) -> bool:
    """No output label is repeated, and sublists hold no label but whole numbers."""
    if args and isinstance(args[0], str):
        return without_repeats(args[0]) == args[0]
    sublists = [*args[1::2], *args[len(args) - len(args) % 2 :]]
    try:
        numbers = [[operator.index(label) for label in labels if label is not ...] for labels in sublists]
    except TypeError:
        return False
    repeats = len(args) % 2 and len(set(numbers[-1])) < len(numbers[-1])
    return not repeats and all(number >= 0 for labels in numbers for number in labels)


def _spread(result: torch.Tensor, equation: str) -> torch.Tensor:
    """Puts the result on the diagonal that the output's repeated labels describe."""
    axes = repeated_axes(equation, result.dim())
    for axis, source in enumerate(axes):
        if (first := axes.index(source)) < axis:
            result = torch.diag_embed(result.movedim(first, -1), dim1=first, dim2=axis)
    return result


def _shapes(operands: tuple[torch.Tensor, ...]) -> Shapes:
    return tuple(tuple(map(size_hint, operand.shape)) for operand in operands)


def check_out_dtype(out_dtype: object, equation: str, operands: tuple[torch.Tensor, ...]) -> None:
    if out_dtype is None:
        return
    if not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype, not {out_dtype!r}")
    common = promoted(x.dtype for x in operands)
    if out_dtype not in DTYPES or torch.promote_types(common, out_dtype) != out_dtype:
        fault = f"out_dtype={out_dtype} must be a standard dtype, at least as wide as the operands' {common}."
        raise error(fault, equation, _shapes(operands))


def write_out(
    out: torch.Tensor, result: torch.Tensor, equation: str, operands: tuple[torch.Tensor, ...]
) -> torch.Tensor:
    if out.device != result.device or not torch.can_cast(result.dtype, out.dtype):
        fault = f"out is {out.dtype} on {out.device}, but the result is {result.dtype} on {result.device}."
        raise error(fault, equation, _shapes(operands))
    if out.shape != result.shape:
        if out.numel():
            fault = f"out has shape {tuple(out.shape)}, but the result has {tuple(result.shape)}."
            raise error(fault, equation, _shapes(operands))
        out.resize_(result.shape)
    # With one operand the result may be a view of it, and so of `out`.
    return out.copy_(result.clone() if len(operands) == 1 else result)


def _agree_with_checkpoint(obstacle: str | None, operands: tuple[torch.Tensor, ...]) -> str | None:
    """A recomputation must save the tensors that the forward pass saved, so it takes the same route.

    It would not by itself if only one of the two ran under a mode.
    """
    place = checkpoint_place() if len(operands) > 1 and torch.is_grad_enabled() else None
    if place is None or not any(operand.requires_grad for operand in operands):
        return obstacle
    places = _engine_places.setdefault(place.region, set())
    if place.recomputing:
        plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) and not is_wrapped(x) for x in operands)
        return (
            None
            if plain and place.position in places
            else obstacle or "torch ran the checkpointed forward pass"
        )
    if obstacle is None:
        places.add(place.position)
    return obstacle


def _are_sharded(operands: tuple[torch.Tensor, ...]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or not all(type(operand) is module.DTensor for operand in operands):
        return False
    return not torch.compiler.is_compiling() and len({x.device_mesh for x in operands}) == 1  # type: ignore[attr-defined]


def _is_beyond_torch(equation: str, operands: tuple[torch.Tensor, ...]) -> bool:
    """Whether torch.einsum would refuse the call, or would fix its symbolic sizes to search for a path."""
    if len(operands) > 2 and any(
        not operand.is_nested and isinstance(size, torch.SymInt)
        for operand in operands
        for size in operand.shape
    ):
        return True
    if torch.overrides.has_torch_function(operands):
        return False
    dtypes = {operand.dtype for operand in operands}
    return (
        dtypes <= DTYPES and (len(dtypes) > 1 or torch.bool in dtypes)
    ) or not _SPELLED_FOR_TORCH.fullmatch(equation)

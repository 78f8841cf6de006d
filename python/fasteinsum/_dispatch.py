"""Finds a route for each call that the engine's fast entry leaves to Python. No route leads back here."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from ._call import Call, kind_of, split_arguments, spread
from ._equation import parse, without_repeats
from ._extension import engine
from ._memory_limit.run import run_in_slices
from ._order.paths import normalize
from ._report.profile import observe
from ._semirings import steps as semirings
from ._torch import checkpoint, pairwise
from ._torch.dtypes import DTYPES, result_dtype
from ._torch.internals import hide_from_dynamo, original_einsum

Route = Callable[[Call], torch.Tensor]

_SPELLED_FOR_TORCH = re.compile(r"[A-Za-z,.>\- ]*")


def dispatch(args: tuple[Any, ...], *options: Any) -> torch.Tensor:
    """The options are Call's, in its order."""
    call = Call(*split_arguments(args), *options)
    equation, operands = call.equation, call.operands
    if not (isinstance(equation, str) and operands and all(isinstance(x, torch.Tensor) for x in operands)):
        if call.has_options or call.out is not None or call.scaling:
            raise TypeError("with options, einsum takes an equation string and tensors, and nothing else")
        return original_einsum(*args)  # an fx proxy, another __torch_function__ object, or a mistake
    if call.out is not None and not isinstance(call.out, torch.Tensor):
        raise TypeError(f"out must be a tensor, not {type(call.out).__name__}")

    if not (type(call.alpha) is type(call.beta) is int and call.scaling is None):
        call = call.with_plain_factors()
    unique = without_repeats(equation)
    inner = call if unique == equation else call._replace(equation=unique, out=None, beta=0)
    if not unique.isascii():
        parse(unique, call.shapes)  # the engine cannot even read some characters
    if call.has_options:
        call.check_out_dtype()
        inner = inner._replace(optimize=normalize(call.optimize, unique, call.shapes))
    route, fallback = _route_for(inner)
    if inner.scaling and not (
        route in (_on_engine, run_in_slices) and inner.factors_fit(_kind_of_result(inner))
    ):
        result = observe(inner._replace(out=None, alpha=1, beta=0), route, fallback)
        result = result if call.alpha == 1 else result * call.alpha
    else:
        result = observe(inner, route, fallback)
    return call.deliver(
        result if unique == equation else spread(result, equation, semirings.zero_of(call.semiring))
    )


hide_from_dynamo(dispatch.__code__)


def _kind_of_result(call: Call) -> str:
    dtypes = [operand.dtype for operand in call.operands]
    return kind_of(call.out_dtype or result_dtype(call.equation, call.shapes, dtypes, call.optimize))


def _route_for(call: Call) -> tuple[Route, str | None]:
    """The route, and if it ends in torch.einsum, the reason."""
    obstacle = checkpoint.agree(engine.obstacle(call.operands), call.operands)
    if call.semiring is not None:
        return semirings.run, None
    if call.memory_limit is not None:
        return run_in_slices, None
    if obstacle is None:
        return _on_engine, None
    if _are_sharded(call.operands):
        return _on_shards, None
    return pairwise.run if call.has_options or _is_beyond_torch(
        call.equation, call.operands
    ) else _on_torch, obstacle


def _on_engine(call: Call) -> torch.Tensor:
    return engine.einsum(call.equation, call.operands, call.optimize, call.out_dtype, call.out, call.scaling)


def _on_torch(call: Call) -> torch.Tensor:
    return original_einsum(call.equation, *call.operands)


def _on_shards(call: Call) -> torch.Tensor:
    from ._torch import sharded  # which imports torch.distributed

    return sharded.run(call, lambda local: _route_for(local)[0](local))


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

"""What torch.compile and torch.export see of an einsum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from .._core import dtypes, scaling
from .._core.call import Call
from .._core.equation import LETTERS, tensordot_equation, without_repeats
from .._order.paths import normalize
from .._sparse.one_hot import OneHot
from . import internals, pairwise
from .adapter import TENSORS, dispatch_tensors, split_arguments
from .binding import LOADED
from .compiled_sparse import can_trace_one_hots, one_hots_in_graph, sparse_in_graph, take_apart
from .internals import original_einsum, size_hint

_while_tracing = internals.while_tracing()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def outside_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def einsum_in_graph(*args: Any, **options: Any) -> torch.Tensor:
    """Dynamo records this as one call, and later stages trace it to standard ATen operators."""
    return dispatch_tensors(args, options)


def _suits_torch(args: tuple[Any, ...]) -> bool:
    if not (
        len(args) in (2, 3)
        and isinstance(args[0], str)
        and all(isinstance(x, torch.Tensor) for x in args[1:])
    ):
        return False
    return args[1].dtype == args[-1].dtype and all(c in LETTERS + ",.-> " for c in args[0])


def _has_array(args: Sequence[Any]) -> bool:
    return any(isinstance(x, numpy.ndarray) or (isinstance(x, list | tuple) and _has_array(x)) for x in args)


def _is_plain(optimize: Any) -> bool:
    return optimize is None or type(optimize) in (bool, str, list, tuple)


def trace(in_python: Callable[..., Any], args: tuple[Any, ...], /, **options: Any) -> Any:
    """Dynamo traces this in place of a call to fasteinsum.einsum. `in_python` runs one outside the graph."""
    out, beta = options.get("out"), options.get("beta", 0)
    traced = {
        name: value
        for name, value in options.items()
        if name in ("optimize", "out_dtype", "alpha", "semiring")
    }
    others = [
        value
        for name, value in options.items()
        if name not in traced and name not in ("out", "beta", "dense")
    ]
    needs_python = any(value is not None and value is not False for value in others) or not _is_plain(
        options.get("optimize")
    )
    parts: Any = None
    _while_tracing(take_apart)
    if parts is not None and not needs_python and out is None:
        return sparse_in_graph(*parts, **options)
    if any(one_hots := tuple([isinstance(x, OneHot) for x in args[1:]])) or isinstance(args[0], OneHot):
        parts = [(x.indices, x.size) if isinstance(x, OneHot) else x for x in args[1:]]
        if (
            needs_python
            or out is not None
            or not isinstance(args[0], str)
            or _has_array(parts)
            or not can_trace_one_hots(
                args[0], tuple([x.ndim for x in args[1:]]), one_hots, options.get("dense") is True
            )
        ):
            return outside_graph(in_python, args, options)
        return one_hots_in_graph(args[0], *parts, **options)
    if needs_python or _has_array(args) or (out is None and beta != 0):
        return outside_graph(in_python, args, options)
    is_usual = traced.get("out_dtype") is None and traced.get("semiring") is None
    if is_usual and traced.get("alpha", 1) == 1 and _suits_torch(args):
        result = torch.einsum(*args)
    else:
        result = einsum_in_graph(*args, **traced)
    if out is None:
        return result
    if out.shape == result.shape and out.dtype == result.dtype:
        return out.copy_(result.clone() if beta == 0 else result + beta * out)
    return outside_graph(_store, args, out, beta, result)


def _store(args: tuple[Any, ...], out: torch.Tensor, beta: Any, result: torch.Tensor) -> Any:
    return scaling.store(Call(TENSORS, *split_arguments(args), out=out, beta=beta), result)


def _result_like(equation: str, operands: Sequence[torch.Tensor], *options: Any) -> torch.Tensor:
    like = original_einsum(equation, *operands)  # for two operands, the engine gives torch's strides
    return like.new_empty_strided(like.shape, like.stride())


if LOADED:
    torch.library.register_fake("fasteinsum::einsum", _result_like)


def _is_pure_product(terms: Sequence[str], operands: Sequence[torch.Tensor]) -> bool:
    """A matrix product with no diagonal, lone sum or broadcast, so that its gradients are products too."""
    if len(operands) != 2 or not set(terms[0]) & set(terms[1]) - set(terms[2]):
        return False
    left, right = (
        dict(zip(term, map(size_hint, x.shape), strict=True))
        for term, x in zip(terms, operands, strict=False)
    )
    return (
        all(len(set(term)) == len(term) for term in terms)
        and left.keys() ^ right.keys() <= set(terms[2])
        and all(left[label] == right[label] for label in left.keys() & right.keys())
    )


def _contract_pair(equation: str, *operands: torch.Tensor) -> torch.Tensor:
    """Elementwise steps stay with Inductor, which fuses them with their neighbours."""
    if not _is_pure_product(equation.replace("->", ",").split(","), operands):
        return original_einsum(equation, *operands)
    if (
        torch.is_autocast_enabled("cpu")
        and operands[0].is_floating_point()
        and operands[0].dtype != torch.float64
    ):
        operands = tuple(operand.to(torch.get_autocast_dtype("cpu")) for operand in operands)
    result: torch.Tensor = torch.ops.fasteinsum.einsum(equation, operands)
    return result


def suit_kernels(operands: Sequence[torch.Tensor]) -> bool:
    # A subclass such as DTensor has no rule for our operator.
    plain = ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor")
    return all(
        type(x).__name__ in plain
        and x.device.type == "cpu"
        and dtypes.name_of(x.dtype) in dtypes.ITEM_BYTES
        and x.layout == torch.strided
        and not internals.is_wrapped(x)
        for x in operands
    )


def einsum_on_kernels(*args: Any, **options: Any) -> Any:
    equation, operands = split_arguments(args)
    if options.get("semiring") or not suit_kernels(operands) or without_repeats(equation) != equation:
        return dispatch_tensors(args, options)
    call = scaling.with_checked_factors(TENSORS.checked(Call(TENSORS, equation, operands, **options)))
    call = call._replace(optimize=normalize(call.optimize, equation, ()))
    return scaling.deliver(call, scaling.only_plain(lambda plain: pairwise.run(plain, _contract_pair)))


def tensordot_on_kernels(a: torch.Tensor, b: torch.Tensor, dims: Any = 2, out: Any = None) -> Any:
    if out is None and isinstance(dims, int | list | tuple) and a.dtype == b.dtype and suit_kernels([a, b]):
        equation = tensordot_equation(a.dim(), b.dim(), dims)
        if equation.isascii() and _is_pure_product(equation.replace("->", ",").split(","), (a, b)):
            return _contract_pair(equation, a, b).contiguous()
    return internals.TORCH_TENSORDOT(a, b, dims, out)


def backend(graph: torch.fx.GraphModule, example_inputs: list[Any], **options: Any) -> Any:
    """torch.compile(model, backend="fasteinsum"): Inductor, with einsum and attention on our kernels."""
    from .rewriting import use_kernels  # which needs this module

    use_kernels(graph)
    return internals.inductor(graph, example_inputs, **options)

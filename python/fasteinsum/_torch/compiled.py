"""What torch.compile and torch.export see, and the back end that keeps our kernels in compiled code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._call import Call, split_arguments
from .._dispatch import dispatch
from .._equation import LETTERS, tensordot_equation, without_repeats
from .._extension import LOADED
from .._order.paths import normalize
from . import internals, pairwise
from .dtypes import DTYPES
from .internals import original_einsum, size_hint

_dispatch_eagerly = torch.compiler.disable(dispatch)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def einsum_in_graph(*args: Any, optimize: Any = "auto", out_dtype: torch.dtype | None = None) -> torch.Tensor:
    """Dynamo records this as one call, and later stages trace it to standard ATen operators."""
    return dispatch(args, optimize, None, out_dtype)


def _suits_torch(args: tuple[Any, ...]) -> bool:
    if not (
        len(args) in (2, 3)
        and isinstance(args[0], str)
        and all(isinstance(x, torch.Tensor) for x in args[1:])
    ):
        return False
    return args[1].dtype == args[-1].dtype and all(c in LETTERS + ",.-> " for c in args[0])


def trace(
    args: tuple[Any, ...],
    optimize: Any,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    memory_limit: Any,
    alpha: Any,
    beta: Any,
    semiring: str | None,
) -> torch.Tensor:
    """Dynamo traces this in place of a call to fasteinsum.einsum."""
    result: torch.Tensor
    if memory_limit is not None or callable(optimize) or semiring is not None or (out is None and beta != 0):
        result = _dispatch_eagerly(args, optimize, out, out_dtype, memory_limit, alpha, beta, semiring)
        return result
    if out_dtype is None and _suits_torch(args):
        result = torch.einsum(*args)
    else:
        result = einsum_in_graph(*args, optimize=optimize, out_dtype=out_dtype)
    if alpha != 1:
        result = result * alpha
    if out is None:
        return result
    if out.shape == result.shape and out.dtype == result.dtype:
        return out.copy_(result.clone() if beta == 0 else result + beta * out)
    return Call(*split_arguments(args), out=out, beta=beta).deliver(result)


def _result_like(equation: str, operands: Sequence[torch.Tensor], mapped: int = 0) -> torch.Tensor:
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


def _suit_kernels(operands: Sequence[torch.Tensor]) -> bool:
    # A subclass such as DTensor has no rule for our operator.
    plain = ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor")
    return all(
        type(x).__name__ in plain
        and x.device.type == "cpu"
        and x.dtype in DTYPES
        and x.layout == torch.strided
        and not internals.is_wrapped(x)
        for x in operands
    )


def einsum_on_kernels(
    *args: Any, optimize: Any = "auto", out_dtype: torch.dtype | None = None
) -> torch.Tensor:
    equation, operands = split_arguments(args)
    if not _suit_kernels(operands) or without_repeats(equation) != equation:
        return dispatch(args, optimize, None, out_dtype)
    call = Call(equation, operands, normalize(optimize, equation, ()), out_dtype=out_dtype)
    call.check_out_dtype()
    return pairwise.run(call, _contract_pair)


def tensordot_on_kernels(a: torch.Tensor, b: torch.Tensor, dims: Any = 2, out: Any = None) -> Any:
    if out is None and isinstance(dims, int | list | tuple) and a.dtype == b.dtype and _suit_kernels([a, b]):
        equation = tensordot_equation(a.dim(), b.dim(), dims)[0]
        if equation.isascii() and _is_pure_product(equation.replace("->", ",").split(","), (a, b)):
            return _contract_pair(equation, a, b).contiguous()
    return internals.TORCH_TENSORDOT(a, b, dims, out)


_ON_KERNELS = {
    internals.TORCH_EINSUM: einsum_on_kernels,
    einsum_in_graph: einsum_on_kernels,
    internals.TORCH_TENSORDOT: tensordot_on_kernels,
}


def use_kernels(graph: torch.fx.GraphModule) -> None:
    for module in graph.modules() if LOADED else ():
        if isinstance(module, torch.fx.GraphModule):
            nodes = [n for n in module.graph.nodes if n.op == "call_function" and n.target in _ON_KERNELS]
            on_cpu = [
                n
                for n in nodes
                if n.meta.get("example_value", torch.empty(0, device="cpu")).device.type == "cpu"
            ]
            for node in on_cpu:
                node.target = _ON_KERNELS[node.target]
            if on_cpu:
                module.recompile()


def backend(graph: torch.fx.GraphModule, example_inputs: list[Any], **options: Any) -> Any:
    """torch.compile(model, backend="fasteinsum"): Inductor, with einsum's products on our CPU kernels."""
    use_kernels(graph)
    return internals.inductor(graph, example_inputs, **options)

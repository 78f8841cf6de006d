"""Walks a path pair by pair, for tensors that the engine cannot read: by torch.einsum, or in a semiring."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .._core.call import Call
from .._core.dtypes import is_exact
from .._core.equation import LETTERS, parse, spell
from .._order import paths
from .._order.network import Network
from .internals import original_einsum


def run(call: Call, contract: Callable[..., torch.Tensor] = original_einsum) -> torch.Tensor:
    """The path comes from the sizes' likely values, so symbolic sizes stay symbolic."""
    equation, operands, shapes, out_dtype = call.equation, call.operands, call.shapes, call.out_dtype
    parsed, optimize = parse(equation, shapes), paths.follow_torch_flags(call.optimize)
    (pairs,) = paths.propose(equation, shapes, optimize, native=False)
    name = call.library.result_dtype(call._replace(optimize=optimize))
    dtype = getattr(torch, name)
    # torch has no product of bool matrices, and a count of true terms is safe in a float.
    counted = torch.float32 if dtype == torch.bool and len(parsed.names) > parsed.rank else dtype
    # Some of torch's conversions drop a lazy negation. A semiring's steps convert by rules of their own.
    tensors = {
        n: x if x.dtype == counted or call.semiring else x.resolve_neg().to(counted)
        for n, x in enumerate(operands)
    }

    terms, output = list(parsed.terms), tuple(range(parsed.rank))
    network = Network(list(map(frozenset, terms)), frozenset(output), [])
    terms += [*(tuple(sorted(kept)) for *_, kept in network.steps(pairs[:-1])), output]
    for number, step in enumerate([*pairs] or [(0,)], len(operands)):
        if len({label for n in step for label in terms[n]}) > len(LETTERS):
            raise call.error("under a transform, a mode or a compiler, one step takes at most 52 labels.")
        part = contract(spell([terms[n] for n in step], terms[number]), *[tensors.pop(n) for n in step])
        tensors[number] = part.sign() if counted != dtype == torch.bool else part
    result: torch.Tensor = tensors[number]
    # Autocast may have lowered a float, which stays so unless a dtype was asked for.
    return (
        result.to(dtype)
        if result.dtype != dtype and (out_dtype or call.semiring or is_exact(name))
        else result
    )

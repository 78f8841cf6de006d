"""Contracts DTensors: each process runs its own shards through the engine.

On each dimension of the mesh, at most one label is sharded. Operands that have it are sharded along it,
and the others are replicated. No process then needs another's data: the result is sharded if it keeps
the label, and is a partial sum if not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._core.call import Call
from .._core.description import contiguous_strides
from .._core.dtypes import is_exact
from .._core.equation import Equation, bind


class _Scheme(NamedTuple):
    operands: list[Placement]
    result: Placement


def _schemes(parsed: Equation, operands: Sequence[DTensor], current: Sequence[Placement]) -> list[_Scheme]:
    """The ways to run on one mesh dimension that leave some operand as it is, and full replication."""
    schemes = []
    for index, placement in enumerate(current):
        if type(placement) is Shard:
            label = parsed.terms[index][placement.dim]
            axes = [
                [axis for axis, own in enumerate(term) if own == label and operand.shape[axis] != 1]
                for term, operand in zip(parsed.terms, operands, strict=True)
            ]
            # A diagonal cannot be sharded, since it would take two axes.
            if axes[index] and all(len(found) <= 1 for found in axes):
                wanted: list[Placement] = [Shard(found[0]) if found else Replicate() for found in axes]
                schemes.append(_Scheme(wanted, Shard(label) if label < parsed.rank else Partial()))
        elif placement == Partial():  # the result is linear in any one operand
            schemes.append(
                _Scheme([placement if n == index else Replicate() for n in range(len(current))], placement)
            )
    return [*schemes, _Scheme([Replicate()] * len(current), Replicate())]


def _bytes_sent(operand: DTensor, current: Placement, wanted: Placement, processes: int) -> float:
    """By each process, in the usual ring algorithms."""
    if current == wanted or current.is_replicate():
        return 0
    share = operand.numel() * operand.element_size() * (processes - 1) / processes
    if current.is_partial():
        return share * (2 if wanted.is_replicate() else 1)
    return share if wanted.is_replicate() else share / processes


def _cheapest(parsed: Equation, operands: Sequence[DTensor], mesh_dim: int) -> _Scheme:
    current = [operand.placements[mesh_dim] for operand in operands]
    processes = [operands[0].device_mesh.size(mesh_dim)] * len(operands)
    schemes = _schemes(parsed, operands, current)
    return min(
        schemes, key=lambda scheme: sum(map(_bytes_sent, operands, current, scheme.operands, processes))
    )


def _gradient_placement(own: Placement, result: Placement) -> Placement:
    if own.is_replicate():
        return own if result.is_replicate() else Partial()  # each process saw a part of its uses
    return Replicate() if own.is_partial() else own


def run(call: Call, contract: Callable[[Call], torch.Tensor]) -> torch.Tensor:
    operands: Sequence[Any] = call.operands
    parsed, sizes = bind(call.equation, call.shapes)
    mesh = operands[0].device_mesh
    schemes = [_cheapest(parsed, operands, mesh_dim) for mesh_dim in range(mesh.ndim)]
    shards = []
    for index, operand in enumerate(operands):
        wanted = tuple(scheme.operands[index] for scheme in schemes)
        placed = operand if operand.placements == wanted else operand.redistribute(mesh, wanted)
        gradient = [_gradient_placement(scheme.operands[index], scheme.result) for scheme in schemes]
        shard = placed.to_local(grad_placements=gradient)
        shards.append(shard.wait() if hasattr(shard, "wait") and not shard.requires_grad else shard)

    # A shard of length 1 looks like a broadcast, so the dtype is settled from the whole operands.
    dtype = call.library.result_dtype(call)
    out_dtype = call.out_dtype or (dtype if is_exact(dtype) else None)
    local = contract(call._replace(operands=tuple(shards), out_dtype=out_dtype))
    # Every process must state the same strides, whatever the lengths of its shards.
    shape = sizes[: parsed.rank]
    strides = contiguous_strides(shape)
    placements = [scheme.result for scheme in schemes]
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=torch.Size(shape), stride=strides)

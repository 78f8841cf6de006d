"""Keeps the two passes of torch.utils.checkpoint on one route."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from .internals import checkpoint_place

# For each checkpointed region, the places at which its forward pass ran on the engine.
_engine_places: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def agree(obstacle: str | None, operands: tuple[torch.Tensor, ...]) -> str | None:
    """A recomputation must save the tensors that the forward pass saved, so it takes the same route.

    It would not by itself if only one of the two ran under a mode.
    """
    place = checkpoint_place() if len(operands) > 1 and torch.is_grad_enabled() else None
    if place is None or not any(operand.requires_grad for operand in operands):
        return obstacle
    places = _engine_places.setdefault(place.region, set())
    if place.recomputing:
        plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in operands)
        return (
            None
            if plain and place.position in places
            else obstacle or "torch ran the checkpointed forward pass"
        )
    if obstacle is None:
        places.add(place.position)
    return obstacle

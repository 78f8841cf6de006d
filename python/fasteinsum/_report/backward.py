"""Times the backward pass of one call, whenever it comes."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from .._torch import internals


def clock(device: torch.device) -> float:
    """The time, once the device has done what it was given."""
    if device.type not in ("cpu", "meta") and not is_capturing(device):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def time_backward(result: Any, first_node: int, report: Callable[[float, bool], None]) -> None:
    """Reports each run of a node that was made for the result, and whether it is the one that runs first.

    `first_node` is what internals.next_node_number() gave before the call. torch.func runs its backward as
    calls of our operator, which are seen like any other.
    """
    if not isinstance(result, torch.Tensor) or result.grad_fn is None or internals.is_wrapped(result):
        return
    device, made = result.device, range(first_node, internals.next_node_number())

    def watch(node: Any, is_first: bool) -> None:
        starts = []
        node.register_prehook(lambda *_: starts.append(clock(device)))
        node.register_hook(lambda *_: report(clock(device) - starts.pop(), is_first))

    pending, seen = [result.grad_fn], set[Any]()
    for node in pending:  # grows as it goes
        if node not in seen and internals.node_number(node) in made:
            watch(node, is_first=not seen)
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions if earlier is not None]

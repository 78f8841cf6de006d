"""fasteinsum.attention in a compiled graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._core.attention import read_attention
from .attention import attend, check, under_autocast
from .compiled import outside_graph, suit_kernels


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def attention_in_graph(
    equation: str, scale: Any, causal: bool | str, *operands: torch.Tensor
) -> torch.Tensor:
    """Dynamo records this as one call, and later stages trace it to torch's own attention."""
    return attend(equation, operands, None if scale is None else float(scale), causal)


def trace_attention(
    in_python: Callable[..., Any], equation: str, operands: tuple[Any, ...], scale: Any, causal: bool | str
) -> Any:
    if isinstance(scale, torch.Tensor) or not all(isinstance(x, torch.Tensor) for x in operands):
        return outside_graph(in_python, equation, operands, scale, causal)
    return attention_in_graph(equation, scale, causal, *operands)


def attention_on_kernels(equation: str, scale: Any, causal: bool | str, *given: torch.Tensor) -> Any:
    if not suit_kernels(given):
        return attention_in_graph(equation, scale, causal, *given)
    attention, operands = read_attention(equation, [x.shape for x in given], causal), under_autocast(given)
    check(attention, operands)
    scale = None if scale is None else float(scale)
    return torch.ops.fasteinsum.attention(equation, operands, scale, attention.causal)[0]

"""Rewrites one of Dynamo's graphs, so that compiled code keeps our kernels."""

from __future__ import annotations

import torch

from . import internals
from .attention_patterns import fuse_attention
from .binding import LOADED
from .compiled import einsum_in_graph, einsum_on_kernels, tensordot_on_kernels
from .compiled_attention import attention_in_graph, attention_on_kernels

_ON_KERNELS = {
    internals.TORCH_EINSUM: einsum_on_kernels,
    einsum_in_graph: einsum_on_kernels,
    internals.TORCH_TENSORDOT: tensordot_on_kernels,
    attention_in_graph: attention_on_kernels,
}


def use_kernels(graph: torch.fx.GraphModule) -> None:
    for module in graph.modules() if LOADED else ():
        if isinstance(module, torch.fx.GraphModule):
            has_softmax = fuse_attention(module.graph)
            nodes = [n for n in module.graph.nodes if n.op == "call_function" and n.target in _ON_KERNELS]
            on_cpu = [
                n
                for n in nodes
                if n.meta.get("example_value", torch.empty(0, device="cpu")).device.type == "cpu"
            ]
            for node in on_cpu:
                node.target = _ON_KERNELS[node.target]
            if on_cpu or has_softmax:
                module.recompile()

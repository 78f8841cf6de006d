"""The implementations that `bench` compares, each bound to its operands as a user's loop would call it."""

from __future__ import annotations

import importlib.util
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import opt_einsum
import torch

from .._einsum import einsum

Call = Callable[[], Any]
ON_TENSORS = ["torch", "opt_einsum"]
_LEAST_BATCH_SECONDS = 2e-4
_MODULES = {"torch": "torch", "opt_einsum": "opt_einsum", "numpy": "numpy", "tblis": "pytblis", "jax": "jax"}


def installed(device: torch.device) -> list[str]:
    names = list(_MODULES) if device.type == "cpu" else ON_TENSORS
    return [name for name in names if importlib.util.find_spec(_MODULES[name])]


def bind(name: str, equation: str, operands: Sequence[torch.Tensor]) -> Call:
    if name == "fasteinsum":
        return lambda: einsum(equation, *operands)
    if name == "torch":
        return lambda: torch.einsum(equation, *operands)
    if name == "opt_einsum":
        expression = opt_einsum.contract_expression(equation, *[operand.shape for operand in operands])
        return lambda: expression(*operands)

    equation, arrays = "".join(equation.split()), [operand.resolve_conj().numpy() for operand in operands]
    path = ["einsum_path", *opt_einsum.contract_path(equation, *arrays)[0]]
    if name == "numpy":
        optimize: Any = path if math.prod(array.size for array in arrays) >= 1 << 16 else False
        return lambda: numpy.einsum(equation, *arrays, optimize=optimize)
    if name == "tblis":
        import pytblis

        if len(arrays) == 2 and "->" in equation and "." not in equation:
            return lambda: pytblis.contract(equation, *arrays)
        return lambda: pytblis.einsum(equation, *arrays, optimize=path)
    import jax

    jax.config.update("jax_enable_x64", True)
    jitted = jax.jit(lambda *values: jax.numpy.einsum(equation, *values))
    placed = [jax.device_put(array, jax.devices("cpu")[0]) for array in arrays]
    return lambda: jitted(*placed).block_until_ready()


def with_backward(call: Call, operands: Sequence[torch.Tensor]) -> Callable[[], tuple[torch.Tensor, ...]]:
    """Gives the gradients, for a cotangent that is the same whatever the call and its dtype."""
    result = call()
    cotangent = torch.randint(-2, 3, result.shape, generator=torch.Generator().manual_seed(0)).to(result)
    return lambda: torch.autograd.grad(call(), operands, cotangent)


def timings(call: Call, device: torch.device, budget: float) -> list[float]:
    """Seconds for one call, in each batch. Batches grow until the clock's own cost no longer counts."""
    found, batch, end = list[float](), 1, time.perf_counter() + budget
    while not found or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(batch):
            call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        elapsed = time.perf_counter() - start
        if elapsed < _LEAST_BATCH_SECONDS:
            batch *= 4
        else:
            found.append(elapsed / batch)
    return found


def best_seconds(call: Call, device: torch.device, budget: float = 0.1) -> float:
    return min(timings(call, device, budget))

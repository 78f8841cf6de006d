"""The implementations that `bench` compares, each bound to its operands as a user's loop would call it."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import numpy
import opt_einsum

from .._einsum import einsum
from .broadcast import by_broadcasting
from .workbench import Timed, Workbench

_ON_TENSORS = ["torch", "opt_einsum"]
_MODULES = {"torch": "torch", "opt_einsum": "opt_einsum", "numpy": "numpy", "tblis": "pytblis", "jax": "jax"}


def installed(bench: Workbench) -> list[str]:
    if bench.semiring:
        return ["broadcast"]
    names = list(_MODULES) if bench.device == "cpu" and not bench.backward else _ON_TENSORS
    return [name for name in names if importlib.util.find_spec(_MODULES[name])]


def bind(name: str, equation: str, operands: Sequence[Any], semiring: Any = None) -> Timed:
    if name == "broadcast":
        return lambda: by_broadcasting(equation, operands, semiring)
    if semiring:
        return lambda: einsum(equation, *operands, semiring=semiring)
    if name == "fasteinsum":
        return lambda: einsum(equation, *operands)
    if name == "torch":
        import torch

        return lambda: torch.einsum(equation, *operands)
    if name == "opt_einsum":
        expression = opt_einsum.contract_expression(equation, *[operand.shape for operand in operands])
        return lambda: expression(*operands)

    equation, arrays = "".join(equation.split()), [numpy.asarray(operand) for operand in operands]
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

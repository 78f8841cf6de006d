"""Checks one contraction and times it beside its peers, each called as a user's loop would call it."""

from __future__ import annotations

import importlib.util
import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy
import opt_einsum

from .._core.description import Outline
from .._core.units import format_equation
from .._einsum import einsum
from .._libraries import is_array
from .._report.comparison import profile
from .arguments import UsageError
from .workbench import Timed, Workbench, by_broadcasting, timings

# Each with the module that it needs. "compile" is a peer too, but only when it is asked for.
MODULES = {"torch": "torch", "opt_einsum": "opt_einsum", "numpy": "numpy", "tblis": "pytblis", "jax": "jax"}
ON_TENSORS = {"torch", "opt_einsum", "compile"}
ROUNDS, _ROUND_SECONDS = 3, 0.07


def installed(bench: Workbench) -> list[str]:
    if bench.semiring:
        return ["broadcast"]
    needs_tensors = bench.device != "cpu" or bench.backward
    return [
        name
        for name, module in MODULES.items()
        if importlib.util.find_spec(module) and (name in ON_TENSORS or not needs_tensors)
    ]


def bind(name: str, equation: str, operands: Sequence[Any], semiring: Any = None, path: Any = None) -> Timed:
    if name == "broadcast":
        return lambda: by_broadcasting(equation, operands, semiring)
    if name == "fasteinsum" and (semiring or path):
        return lambda: einsum(equation, *operands, semiring=semiring, optimize=path)
    if name == "fasteinsum":
        return lambda: einsum(equation, *operands)
    if name == "opt_einsum" or (name == "torch" and path):  # torch.einsum takes no path
        shapes = [operand.shape for operand in operands]
        expression = opt_einsum.contract_expression(equation, *shapes, optimize=path or "auto")
        return lambda: expression(*operands)
    if name not in ON_TENSORS:
        arrays = [x if is_array(x) else x.resolve_conj().numpy() for x in operands]
        return _bind_on_arrays(name, "".join(equation.split()), arrays, path)
    import torch

    if name == "torch":
        return lambda: torch.einsum(equation, *operands)
    torch.compiler.reset()
    compiled = torch.compile(lambda *tensors: torch.einsum(equation, *tensors), dynamic=False)
    return lambda: compiled(*operands)


def _bind_on_arrays(name: str, equation: str, arrays: Sequence[Any], given: Any) -> Timed:
    # NumPy's own search often settles for one huge loop.
    path = ["einsum_path", *(given or opt_einsum.contract_path(equation, *arrays)[0])]
    if name == "numpy":
        is_small = not given and math.prod(array.size for array in arrays) < 1 << 16
        optimize: Any = not is_small and path
        return lambda: numpy.einsum(equation, *arrays, optimize=optimize)
    if name == "tblis":
        import pytblis

        if len(arrays) == 2 and "->" in equation and "." not in equation:
            return lambda: pytblis.contract(equation, *arrays)
        return lambda: pytblis.einsum(equation, *arrays, optimize=path)
    if name != "jax":
        raise UsageError(f"there is no library {name!r} to compare with")
    import jax

    jax.config.update("jax_enable_x64", True)
    jitted = jax.jit(lambda *values: jax.numpy.einsum(equation, *values, optimize=given or "auto"))
    placed = [jax.device_put(array, jax.devices("cpu")[0]) for array in arrays]
    return lambda: jitted(*placed).block_until_ready()


def measure(
    bench: Workbench, equation: str, outlines: list[Outline], names: list[str], progress: Any
) -> dict[str, Any]:
    operands = bench.operands(outlines)
    with profile() as recorded:
        bind("fasteinsum", equation, operands, bench.semiring)()
    error, right = bench.check(equation, operands)
    calls, skipped = {}, {}
    for name in names:
        try:
            calls[name] = bench.timed(bind(name, equation, operands, bench.semiring), operands)
            calls[name]()
        except Exception as refusal:  # each peer has gaps of its own, and its own exceptions
            calls.pop(name, None)
            skipped[name] = f"{type(refusal).__name__}: {refusal}".partition("\n")[0]
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):  # they take turns, so that a disturbance meets them all
        for name, call in calls.items():
            progress.set_description(f"{format_equation(equation, 24)} {name}")
            time.sleep(0.1)  # until the last peer's threads have stopped spinning
            times[name] += timings(call, bench.synchronize, _ROUND_SECONDS)
        progress.update()
    return {
        "equation": equation,
        "shapes": tuple(outline.shape for outline in outlines),
        "strides": [outline.strides for outline in outlines],
        "kernel": recorded.records[0].kernel,
        "right": right,
        "relative_error": error if math.isfinite(error) else None,
        "seconds": {name: min(found) for name, found in times.items()},
        "spread": {name: statistics.median(found) / min(found) - 1 for name, found in times.items()},
        "skipped": skipped,
    }

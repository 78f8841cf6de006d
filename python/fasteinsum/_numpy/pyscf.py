"""The patch of pyscf's lib.einsum, whether pyscf is imported before it or after."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import sys
import types
from typing import Any

import numpy

from .._call import Call
from .._equation import EinsumError
from .._extension import engine
from .._report.profile import observe
from .._swap import Swap, copy_of
from . import arrays

_MODULE = "pyscf.lib.numpy_helper"
_swaps: list[Swap] = []


def _einsum(
    module: Any, original: Any, equation: Any, tensors: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    # With more than two operands, pyscf itself ignores `out` and the factors.
    known = {"optimize", "out", "alpha", "beta"} if len(tensors) == 2 else {"optimize"}
    if len(tensors) < 2 or not isinstance(equation, str) or options.keys() - known:
        return original(equation, *tensors, **options)
    tensors = tuple(map(numpy.asarray, tensors))  # as pyscf does, for its tagged arrays and HDF5 data sets
    out, threads = options.get("out"), module._np_helper.get_omp_threads()  # what lib.num_threads() sets
    if not options.keys() & {"alpha", "beta"}:
        result = engine.try_numpy((equation, *tensors), out, arrays.ROWS, threads)
        if result is not None:
            return result
    if equation.isascii() and engine.is_spelled_for_numpy(equation):
        beta = 0 if out is None else options.get("beta", 0)
        call = Call(equation, tensors, out=out, alpha=options.get("alpha", 1), beta=beta)
        call = call._replace(
            original=functools.partial(
                original, equation, **{name: options[name] for name in options.keys() & {"optimize"}}
            )
        )
        if reason := arrays.obstacle([*tensors, *([] if out is None else [out])]):
            return observe(call, lambda _: original(equation, *tensors, **options), reason)
        with contextlib.suppress(EinsumError):
            call, ours = (
                call.with_plain_factors(),
                functools.partial(arrays.run, layout=arrays.ROWS, threads=threads),
            )
            return arrays.deliver(call, arrays.scale_and_run(call, ours, None))
    return original(equation, *tensors, **options)


def einsum(scripts: Any, *tensors: Any, **kwargs: Any) -> Any:
    hooks: Any = "HOOKS"
    return hooks.run(scripts, tensors, kwargs)


def _patch(module: types.ModuleType) -> None:
    function = getattr(module, "einsum", None)
    if isinstance(function, types.FunctionType) and not function.__closure__ and not _swaps:
        _swaps.append(Swap(function, einsum, run=functools.partial(_einsum, module, copy_of(function))))
        _swaps[0].set(True)


class _Finder:
    """Patches the module once it has been imported."""

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec:

            def execute_and_patch(module: types.ModuleType) -> None:
                del spec.loader.exec_module
                spec.loader.exec_module(module)
                if cls in sys.meta_path:
                    _patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]


def set_patched(on: bool) -> None:
    if on:
        sys.meta_path.insert(0, _Finder)
        if _MODULE in sys.modules:
            _patch(sys.modules[_MODULE])
        return
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _Finder]
    while _swaps:
        _swaps.pop().set(False)

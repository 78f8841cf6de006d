"""The Python functions behind NumPy's C dispatchers."""

from __future__ import annotations

import importlib
import inspect

import numpy

from .._swap import copy_of

_CORE = "numpy.core" if numpy.__version__.startswith("1.") else "numpy._core"
EINSUM = inspect.unwrap(importlib.import_module(f"{_CORE}.einsumfunc").einsum)
TENSORDOT = inspect.unwrap(importlib.import_module(f"{_CORE}.numeric").tensordot)
# Their code in functions of their own, which patching does not touch.
original_einsum, original_tensordot = copy_of(EINSUM), copy_of(TENSORDOT)

"""The functions behind NumPy's C dispatchers."""

from __future__ import annotations

import importlib

from .._core.swap import copy_of

_einsums = importlib.import_module("numpy._core.einsumfunc")
EINSUM = _einsums.einsum.__wrapped__
TENSORDOT = importlib.import_module("numpy._core.numeric").tensordot.__wrapped__
original_einsum, original_tensordot = copy_of(EINSUM), copy_of(TENSORDOT)
plain_einsum = _einsums.c_einsum  # all that numpy.einsum calls without `optimize`

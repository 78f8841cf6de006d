"""A faster, drop-in einsum for torch and NumPy."""

from typing import TYPE_CHECKING

from . import _array_functions
from ._attention import attention
from ._core.caches import cache_clear, cache_info
from ._core.equation import EinsumError
from ._einsum import einsum
from ._patch import patch, unpatch
from ._plan import Plan, plan
from ._report.comparison import profile
from ._sparse.one_hot import one_hot
from ._tensordot import tensordot, transpose
from ._tune import tune

__version__ = "1.0.0"
__all__ = [
    "EinsumError",
    "Plan",
    "attention",
    "cache_clear",
    "cache_info",
    "einsum",
    "one_hot",
    "patch",
    "plan",
    "profile",
    "tensordot",
    "transpose",
    "tune",
    "unpatch",
]
if not TYPE_CHECKING:  # or a checker would accept any name
    __getattr__ = _array_functions.find

# Pickles and generated code then hold these names, and the private modules stay free to move.
for _public in (einsum, attention, one_hot, EinsumError, Plan):
    _public.__module__ = __name__

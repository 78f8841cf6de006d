"""Semirings on arrays, by way of tensors."""

from __future__ import annotations

from typing import Any

import numpy
import torch

from ..._core.call import Call
from ..adapter import TENSORS


def run(call: Call, dtype: str) -> Any:
    # A tensor has no negative strides, and is always writeable.
    usable = (x if min(x.strides, default=0) >= 0 else x.copy() for x in call.operands)
    tensors = tuple(torch.from_numpy(numpy.require(x, dtype, ["A", "W"])) for x in usable)
    result = TENSORS.in_semiring(call._replace(library=TENSORS, operands=tensors, out_dtype=None)).numpy()
    return result.copy(order="K") if result.ndim else result[()]

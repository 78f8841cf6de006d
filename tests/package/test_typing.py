"""What a user's type checker sees."""

import pytest

from common import ROOT, python, slow

PROGRAM = """
from typing import Any
import numpy, torch
from numpy.typing import NDArray
from typing_extensions import assert_type
import fasteinsum

x, a = torch.ones(2, 2), numpy.ones((2, 2))
assert_type(fasteinsum.einsum("ij,jk", x, x, semiring="log"), torch.Tensor)
assert_type(fasteinsum.einsum("ij,jk", [x, x]), torch.Tensor)
assert_type(fasteinsum.einsum(x, [0, 1], x, [1, 2], out_dtype=torch.float64), torch.Tensor)
assert_type(fasteinsum.einsum("ij,j", a, [1, 2], alpha=2), NDArray[Any])
assert_type(fasteinsum.tensordot(x, x, dims=1), torch.Tensor)
assert_type(fasteinsum.tensordot(a, a, 1), NDArray[Any])
assert_type(fasteinsum.plan("ij", x)(x), torch.Tensor)
assert_type(fasteinsum.plan("ij", a).flops, int)
fasteinsum.einsum("ij", x, semiring="logs")  # type: ignore[call-overload]
fasteinsum.einsum("ij", x, optimise=False)  # type: ignore[call-overload]
fasteinsum.einsun("ij", x)  # type: ignore[attr-defined]
"""


@slow
def test_strict_checking():
    """An `ignore` that is not needed is an error too."""
    pytest.importorskip("mypy")
    python(
        "-m",
        "mypy",
        "--strict",
        "-c",
        PROGRAM,
        "--config-file",
        "",
        env={"MYPYPATH": str(ROOT / "python")},
        cwd=ROOT,
    )

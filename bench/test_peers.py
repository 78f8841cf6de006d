"""`make bench`: every case beside torch.einsum, opt_einsum and numpy. Pick cases with -k."""

import pytest
import torch

from fasteinsum._cli import peers
from suites import SUITES, load

CASES = {f"{suite}:{case.name}": case for suite in SUITES for case in load(suite)}


@pytest.mark.parametrize("peer", ["fasteinsum", "torch", "opt_einsum", "numpy"])
@pytest.mark.parametrize("name", CASES)
def test_einsum(name, peer, device, benchmark):
    case = CASES[name]
    if peer == "numpy" and (device != "cpu" or case.dtype == "bfloat16"):
        pytest.skip("numpy has no such arrays")
    if device != "cpu" and (
        "int" in case.dtype or (device == "mps" and case.dtype in ("float64", "complex128"))
    ):
        pytest.skip("the device has no bmm for this dtype")
    call = peers.bind(peer, case.equation, case.operands(device))
    benchmark.group = name
    benchmark(call if device == "cpu" else lambda: (call(), torch.accelerator.synchronize()))

"""fasteinsum beside its peers under pytest-benchmark: a table for each case, and a row for each peer."""

import time

import numpy
import pytest
import torch

from fasteinsum._cli.peers import ON_TENSORS, bind
from fasteinsum._cli.workbench import TensorBench
from scoreboard import is_right


def test_einsum(benchmark, case, backward, name, device):
    bench = TensorBench(device, backward)
    operands = [operand.requires_grad_(backward) for operand in case.operands(device)]
    try:
        call = bind(name, case.equation, operands, path=case.path)
        right = is_right(call if name != "jax" else lambda: numpy.array(call()), case, operands, bench)
    except Exception as refusal:  # each peer has gaps of its own, and its own exceptions
        if name == "fasteinsum":
            raise
        pytest.skip(f"{name} cannot run this: {type(refusal).__name__}")
    if not right and name != "fasteinsum":
        pytest.skip(f"{name} gives another result")
    assert right, "the result differs from torch's in a wider type"

    timed = bench.timed(call, operands)

    def call_and_wait():
        timed()
        torch.accelerator.synchronize()

    if name not in ON_TENSORS:
        time.sleep(0.1)  # until the threads of the row before have stopped spinning
    benchmark.group = f"{case.name}, {'forward and backward' if backward else 'forward'}, {device}"
    benchmark(timed if device == "cpu" else call_and_wait)

"""fasteinsum beside its peers under pytest-benchmark: a table for each case, and a row for each peer."""

import time

import pytest
import torch

from scoreboard import OWN_THREAD_POOL, bind, is_right, make_operands, with_backward


def test_einsum(benchmark, case, backward, name, device):
    operands = [operand.requires_grad_(backward) for operand in make_operands(case, device)]
    try:
        right = is_right(name, case, operands, backward)
    except Exception as refusal:  # each peer has gaps of its own, and its own exceptions
        if name == "fasteinsum":
            raise
        pytest.skip(f"{name} cannot run this: {type(refusal).__name__}")
    if not right and name != "fasteinsum":
        pytest.skip(f"{name} gives another result")
    assert right, "the result differs from torch's in a wider type"

    call = bind(name, case, operands)
    call = with_backward(call, operands) if backward else call

    def call_and_wait():
        call()
        torch.accelerator.synchronize()

    if name in OWN_THREAD_POOL or name == "fasteinsum":
        time.sleep(0.1)  # until the threads of the row before have stopped spinning
    benchmark.group = f"{case['name']}, {'forward and backward' if backward else 'forward'}, {device}"
    benchmark(call if device == "cpu" else call_and_wait)

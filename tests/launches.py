"""The kernels that a call launches and the bytes that it copies, from torch's profiler."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

KERNELS = {"bmm", "mm", "baddbmm_", "addmm_", "mul", "mul_", "sum", "dot", "copy_"}
BYTES = {
    "double": 8,
    "long int": 8,
    "c10::complex<float>": 8,
    "c10::complex<double>": 16,
    "c10::Half": 2,
    "c10::BFloat16": 2,
}


class Work(NamedTuple):
    copied_bytes: int
    kernels: list[str]


def count_work(call: Callable[[], Any]) -> Work:
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as trace:
        call()
    copied, kernels, busy_until = 0, [], 0
    for event in sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        name = event.name().removeprefix("aten::")
        if name == "copy_":
            copied += math.prod(event.shapes()[0]) * BYTES.get(event.dtypes()[0], 4)
        if name in KERNELS and event.start_ns() >= busy_until:  # not a part of another kernel
            kernels.append(name)
            busy_until = event.end_ns()
    return Work(copied, kernels)

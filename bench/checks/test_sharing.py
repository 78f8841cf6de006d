"""How plans share their work on the processors that bench/threads.py models."""

import torch

from common import each
from helpers import MM, f16, meta, steps_of
from suites import SUITES, Case, load
from threads import PROCESSORS, THREADS, model, steps_on


@each("processor", PROCESSORS)
@each("count", THREADS)
def test_large_cases_are_shared_evenly(count, processor):
    found = {case.name: model(case, processor, count) for suite in SUITES for case in load(suite)}
    large = {name: sharing for name, sharing in found.items() if sharing.is_large}
    assert len(large) >= 20
    assert {name: s for name, s in large.items() if s.busiest > 1.25 or s.repacking > 0.3} == {}


@each("count", THREADS)
def test_small_cases_take_few_threads(count):
    assert model(Case("", MM, [[16, 16], [16, 16]], "float32"), "Zen 3", count).threads == 1
    few = model(Case("", MM, [[96, 96], [96, 96]], "float32"), "Zen 3", count)
    assert 1 < few.threads < 16 and few.busiest >= count / few.threads


def test_a_short_product_wakes_only_the_threads_that_pay():
    assert 8 < model(Case("", MM, [[256, 256], [256, 256]], "float32"), "Zen 4", 128).threads <= 32


@each("dtype", ["float32", "bfloat16", "complex128"])
@each("processor", PROCESSORS)
def test_scratch_does_not_grow_with_the_threads(processor, dtype):
    (step,) = steps_on(processor, 128, Case("", MM, [[3072, 3072], [3072, 3072]], dtype))
    assert step.scratch_bytes <= 56 * 2**20 and step.threads >= 64


@each("processor", PROCESSORS)
def test_native_scratch_does_not_grow_with_the_operands(processor, switch):
    """Axes are cut into even blocks, and at these sizes the blocks fill their room."""
    switch(aten_on_cpu=False, processor=PROCESSORS[processor])
    for eq in ["bji,bkj->bik", "ijb,kjb->bik"]:
        small, large = (steps_of(eq, *[meta(n, n, n, dtype=f16)] * 2)[0].scratch_bytes for n in (8192, 16384))
        assert large <= min(1.2 * small, 12 * 2**20 * torch.get_num_threads())

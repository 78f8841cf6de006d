"""Our attention beside torch's under pytest-benchmark: `make bench BENCH="-k attention"`."""

import itertools

import pytest

from attention import group_attention, group_attention_equations
from fasteinsum._cli.workbench import relative_error
from patching import context_of

CASES = {name: calls for name, *calls in itertools.chain(group_attention(), group_attention_equations())}


@pytest.mark.parametrize("way", ["fasteinsum", "torch"])
@pytest.mark.parametrize("title", CASES)
def test_attention(benchmark, title, way):
    call = CASES[title][way == "torch"]
    want = CASES[title][1]()
    benchmark.group = f"attention, {title}"
    with context_of(call):
        assert relative_error(call(), want) <= (2e-2 if want.itemsize == 2 else 1e-3)
        benchmark(call)

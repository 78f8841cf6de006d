"""Real libraries give the same outputs and gradients under the patch, and their calls reach us."""

import pytest

import fasteinsum
from common import calls_so_far, each
from helpers import both_routes, close
from workloads import PROGRAMS

WORKLOADS = {
    name.removeprefix("training_"): x for name, x in PROGRAMS.items() if name.startswith("training_")
}
QUICK = ("einops", "tensorly_cp", "tensorly_tucker")


@each(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.integration) for name in WORKLOADS],
)
@both_routes
def test_same_results_under_the_patch(name):
    step = WORKLOADS[name](small=True)
    want, before = step(), calls_so_far()
    with fasteinsum.patch():
        got = step()
    assert calls_so_far() > before and len(want) > 1
    for ours, theirs in zip(got, want, strict=True):
        close(ours, theirs, rtol=1e-3, atol=1e-4 * theirs.abs().max().item() + 1e-6)

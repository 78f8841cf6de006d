import pytest
import torch

from fasteinsum import _C, _dispatch
from fasteinsum._extension import ROUTE
from fasteinsum._numpy import arrays
from fasteinsum._torch import pairwise, patch
from helpers import SEED


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(SEED)


@pytest.fixture(autouse=True)
def _forbid_fallback(request, monkeypatch):
    """torch.einsum gives right answers too, so without this a test could pass on a dead engine."""

    def refuse(*args, **kwargs):
        raise AssertionError("the call fell back to torch.einsum")

    if not request.node.get_closest_marker("falls_back"):
        monkeypatch.setattr(_dispatch, "original_einsum", refuse)
        monkeypatch.setattr(patch, "original_einsum", refuse)
        monkeypatch.setattr(arrays, "_by_numpy", refuse)
        monkeypatch.setattr(arrays, "original_tensordot", refuse)
        monkeypatch.setattr(pairwise, "run", refuse)


@pytest.fixture
def switch():
    """Sets the engine's route, kernel or lowering for one test."""
    yield _C.set_switches
    _C.set_switches(aten_on_cpu=ROUTE == "aten")


@pytest.fixture(params=["native", "aten"])
def route(request, switch):
    switch(aten_on_cpu=request.param == "aten")
    return request.param


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

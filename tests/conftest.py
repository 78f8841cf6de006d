"""Fixtures for every test. Those of arrays also run where torch is not installed."""

import importlib.util
import os

import pytest

import fasteinsum
from fasteinsum._extension import ROUTE, engine

HAS_TORCH = importlib.util.find_spec("torch") is not None
if HAS_TORCH:
    import torch


def pytest_configure(config):
    if config.getoption("--simulate"):
        from devices.simulated import simulate

        simulate(config.getoption("--device"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("on_device")
        if item.get_closest_marker("learns_on_device") and item.config.getoption("--device") != "cpu":
            item.add_marker("falls_back")


@pytest.fixture(autouse=True)
def _seed():
    if HAS_TORCH:
        torch.manual_seed(int(os.environ.get("EINSUM_SEED", "0")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The original gives right answers too, so without this a test could pass on a dead engine."""
    before = engine.count_fallbacks()
    outcome = yield
    fallbacks = engine.count_fallbacks() - before
    assert not fallbacks or item.get_closest_marker("falls_back"), f"the original ran {fallbacks} call(s)"
    return outcome


@pytest.fixture
def switch():
    """Sets the engine's route, kernel or lowering for one test."""

    def set_switches(**switches):
        engine.set_switches(**switches)
        fasteinsum.cache_clear()

    yield set_switches
    set_switches(aten_on_cpu=ROUTE == "aten")


@pytest.fixture(params=["native", "aten"])
def route(request, switch):
    switch(aten_on_cpu=request.param == "aten")
    return request.param


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

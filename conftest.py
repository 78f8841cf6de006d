"""The options and fixtures of the tests and the benchmarks. Those of arrays also run without torch."""

import importlib.util
import os

import pytest

import fasteinsum
from fasteinsum._extension import ROUTE, engine

HAS_TORCH = importlib.util.find_spec("torch") is not None
if HAS_TORCH:
    import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu, cuda, mps or xpu")
    parser.addoption("--simulate", action="store_true", help="that device, in a torch that is built for none")
    parser.addoption("--suite", action="append", help="for bench: a name in bench/cases, or a .json file")
    parser.addoption(
        "--case", action="append", help='for bench: a case of your own, like "bij,bjk->bik 8x64x32 8x32x64"'
    )
    parser.addoption(
        "--peers", default="", help="for bench: such as torch,numpy; the default is all that are installed"
    )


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
    may_fall_back = item.get_closest_marker("falls_back") or "benchmark" in item.fixturenames
    assert not fallbacks or may_fall_back, f"the original ran {fallbacks} call(s)"
    return outcome


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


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

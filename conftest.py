"""The device that the tests run on. pytest reads options only from the root's conftest."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu, cuda, mps or xpu")


@pytest.fixture
def device(request):
    return request.config.getoption("--device")

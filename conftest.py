"""The option that tests/ and bench/ share."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu, cuda, mps or xpu")


@pytest.fixture
def device(request):
    return request.config.getoption("--device")

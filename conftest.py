"""The options of the tests and the benchmarks. pytest reads options only from the root's conftest."""

import pytest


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


@pytest.fixture
def device(request):
    return request.config.getoption("--device")

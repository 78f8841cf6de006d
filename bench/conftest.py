"""Makes a benchmark of each case, direction and implementation. The root's conftest.py has the options."""

import importlib.util
import shlex

from fasteinsum._cli.arguments import parse_shapes
from fasteinsum._cli.peers import MODULES, ON_TENSORS
from suites import Case, load


def own_case(text):
    """An equation, its shapes, and optionally a dtype."""
    equation, *words = shlex.split(text)
    dtype = words.pop() if words and words[-1][0].isalpha() else "float32"
    return Case(text, equation, parse_shapes(words), dtype)


def pytest_ignore_collect(collection_path, config):
    """Whoever names einsums to time wants those alone."""
    names_einsums = config.getoption("--case") or config.getoption("--suite")
    return True if names_einsums and collection_path.name == "test_attention_peers.py" else None


def pytest_generate_tests(metafunc):
    if "case" not in metafunc.fixturenames:
        return
    option = metafunc.config.getoption
    cases = [own_case(text) for text in option("--case") or []]
    suites = option("--suite") or ([] if cases else ["seeds"])
    cases += [case for suite in suites for case in load(suite)]
    installed = [name for name, module in MODULES.items() if importlib.util.find_spec(module)]
    peers = option("--peers").replace(",", " ").split() or installed
    rows = []
    for case in cases:
        for backward in (False, True) if case.has_gradients else (False,):
            needs_tensors = backward or option("--device") != "cpu" or case.dtype == "bfloat16"
            names = [name for name in peers if name in ON_TENSORS or not needs_tensors]
            rows += [(case, backward, name) for name in dict.fromkeys(["fasteinsum", *names])]
    ids = [f"{case.name}-{'backward' if backward else 'forward'}-{name}" for case, backward, name in rows]
    metafunc.parametrize("case, backward, name", rows, ids=ids)

"""A program that has no torch, or never imports it, gets everything that arrays can."""

import importlib.util

import pytest

from common import ROOT, each, python, slow

NO_TORCH = "import sys; sys.modules['torch'] = None\n"  # importing it then fails, and find_spec gives None

STORED = (ROOT / "tests/stored/plan_format_1.pickle").read_bytes()
PROGRAM = f"""
import pickle, sys
import numpy as np, fasteinsum
a = np.arange(9.0).reshape(3, 3)
with fasteinsum.patch(numpy=True), fasteinsum.profile() as recorded:
    planned = fasteinsum.plan("ij,jk,kl", a, a, a, memory_limit="1MiB")
    results = [
        np.einsum("ij,jk,kl", a, a, a),
        np.tensordot(a @ a, a, 1),
        fasteinsum.tensordot(a @ a, a, 1),
        fasteinsum.einsum("éj,jk,kl->él", a, a, a, optimize="dp", alpha=np.float32(1)),
        pickle.loads(pickle.dumps(planned))(a, a, a),
    ]
assert all((result == a @ a @ a).all() for result in results)
assert sum(record.count for record in recorded.records if not record.fallback) == 5, recorded
assert "Total" in str(recorded) and "Total" in str(planned)
assert planned.flops == 108 and planned.peak_bytes >= 72
stored = pickle.loads({STORED!r})
assert stored(*[np.ones(shape, "f2") for shape in stored.shapes]).size and "Total" in str(stored)
assert sys.modules.get("torch") is None
"""


def test_arrays_never_load_torch():
    python("-W", "error", "-c", PROGRAM)
    python("-m", "fasteinsum", "run", "--compare", "-c", PROGRAM.replace("== 5", ">= 5"))


def test_a_plans_dtype_is_numpys_without_torch():
    script = "import fasteinsum; print(repr(fasteinsum.plan('i->', (2,)).dtype))"
    assert python("-c", NO_TORCH + script).stdout.strip() == "dtype('float32')"


@each(
    "words, expected",
    [
        (["explain", "ij,jk,kl", "8x8", "8x8", "8x8"], "Our path"),
        (["bench", "ij,jk", "8x8", "8x8"], " ok "),
        (["info", "--check"], "arrays float32"),
    ],
    ids=["explain", "bench", "info"],
)
def test_the_command_line(words, expected):
    hidden = NO_TORCH + "sys.modules['jax'] = sys.modules['pytblis'] = None\n"
    assert expected in python("-c", hidden + "from fasteinsum._cli import main; main()", *words).stdout


@slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_torch_may_come_after_the_patch():
    script = """
import sys, numpy as np, fasteinsum
fasteinsum.patch(numpy=True)
finders = len(sys.meta_path)
import torch
torch.set_num_threads(1)
x = torch.ones(2, 2)
with fasteinsum.profile() as recorded:
    torch.einsum("ij,jk", x, x), torch.tensordot(x, x), fasteinsum.einsum("ij->", x)
assert [record.fallback for record in recorded.records] == [None] * 3
assert fasteinsum._extension.engine.thread_count() == 1 and "fasteinsum" not in repr(torch.__spec__)
assert torch.compile(lambda x: fasteinsum.einsum("ij->", x), backend="eager", fullgraph=True)(x) == 4
"""
    python("-c", script)

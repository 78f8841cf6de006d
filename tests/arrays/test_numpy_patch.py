"""fasteinsum.patch(numpy=True)."""

import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy import einsum as imported_early

import fasteinsum
from common import FUZZ, SEED, calls_so_far, each, falls_back, on_engine, python, slow
from helpers import MM, numpy_oracle
from random_problems import ARRAY_DTYPES, random_array, random_problem

A = np.arange(9.0).reshape(3, 3)


def outcome(call):
    try:
        result = call()
    except Exception as error:
        return type(error), str(error)
    return type(result), getattr(result, "dtype", None), np.shape(result), np.asarray(result).tolist()


def test_only_numpy_true_takes_numpy_and_only_while_it_lasts():
    before = list(sys.meta_path), np.einsum.__wrapped__.__code__, dict(np.einsum.__wrapped__.__globals__)
    calls = [
        lambda: imported_early(MM, A, A),
        lambda: np.tensordot(A, A, 1),
        lambda: np.linalg.tensordot(A, A, axes=1),
    ]

    def reached():
        start = calls_so_far()
        assert all(np.array_equal(call(), A @ A) for call in calls)
        return calls_so_far() - start

    with fasteinsum.patch():
        assert reached() == 0
        with fasteinsum.patch(numpy=True):
            assert reached() == 3
        assert reached() == 0
    assert before == (sys.meta_path, np.einsum.__wrapped__.__code__, np.einsum.__wrapped__.__globals__)
    with fasteinsum.patch(numpy=True), pytest.raises(TypeError):
        torch.einsum(MM, A, A)


@falls_back
def test_random_calls_give_numpys_outcome():
    taken = 0
    for seed in range(int(1500 * FUZZ)):
        rng = random.Random(SEED * 1_000_000 + seed)
        eq, shapes, _, _ = random_problem(rng, 100)
        dtypes = rng.sample(ARRAY_DTYPES, rng.choice([1, 1, 2]))
        ops = [random_array(rng, shape, rng.choice(dtypes)) for shape in shapes]
        choices = dict(dtype=["f4", "c16", "i8"], order="CFAK", casting=["no", "safe", "same_kind", "unsafe"])
        options = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.2}
        call = lambda: np.einsum(eq, *ops, **options)
        want, start = outcome(call), calls_so_far()
        with fasteinsum.patch(numpy=True):
            assert outcome(call) == want, (eq, shapes, dtypes, options)
        taken += calls_so_far() > start
    assert taken > 900 * FUZZ


@falls_back
@each(
    "call",
    [
        lambda: np.einsum("ij->ii", A),
        lambda: np.einsum("...j->j", A),
        lambda: np.einsum("éj", A),
        lambda: np.einsum("ij,\njk", A, A),
        lambda: np.einsum(MM, A, A[:2]),
        lambda: np.einsum(MM, A, A, out=np.empty((2, 3))),
        lambda: np.einsum(MM, A, A, out=np.empty((3, 3), "f4")),
        lambda: np.einsum(MM, A, A, out=np.broadcast_to(A, (3, 3))),
        lambda: np.einsum(MM, A, A, out=[]),
        lambda: np.einsum(MM, A, A, order="X"),
        lambda: np.einsum(MM, A, A, casting="X"),
        lambda: np.einsum(MM, A, A, optimize="X"),
        lambda: np.einsum(MM, A, A, what=1),
        lambda: np.einsum(A, [0, 52]),
        lambda: np.einsum(A, "ij"),
        lambda: np.einsum(b"ij->", A),
        lambda: np.einsum("i"),
        lambda: np.einsum(),
        lambda: np.tensordot(A, A[:1], 1),
        lambda: np.tensordot(A, A, 3),
        lambda: np.tensordot(A, A, -1),
        lambda: np.tensordot(A, A, ([0, 0], [0, 1])),
        lambda: np.tensordot(A, A, 1.5),
        lambda: np.tensordot(2, [1, 2], 0),
    ],
)
def test_odd_calls_give_numpys_outcome(call):
    want = outcome(call)
    with fasteinsum.patch(numpy=True):
        assert outcome(call) == want


@each("optimize", [False, True, "greedy", "optimal", ["einsum_path", (1, 2), (0, 1)]], ids=str)
def test_every_form_runs_on_the_engine(optimize):
    want, out = A @ A @ A, np.empty((3, 3))[::-1]
    with fasteinsum.patch(numpy=True), on_engine(least=3):
        assert np.array_equal(np.einsum("ij,jk,kl", A, A.tolist(), A, optimize=optimize), want)
        assert np.einsum(A, [0, 1], A, [1, 2], A, [2, 3], optimize=optimize, out=out) is out
        assert np.einsum("ij,jk,kl", A, A, A, optimize=optimize, order="F").flags.f_contiguous
    assert np.array_equal(out, want)


@falls_back
@each(
    "operand, options, reason",
    [
        (A.astype(object), {}, "object"),
        (A.view(np.ma.MaskedArray), dict(optimize=True), "subclass"),
        (A.astype(">f8"), {}, "byte order"),
        (A, dict(dtype="i4", casting="unsafe"), "casting"),
    ],
)
def test_the_profile_says_why_numpy_ran_a_call(operand, options, reason):
    want = outcome(lambda: numpy_oracle(MM, operand, operand, **options))
    with fasteinsum.patch(numpy=True), fasteinsum.profile() as recorded:
        assert outcome(lambda: np.einsum(MM, operand, operand, **options)) == want
        np.tensordot(A, A, 1)
    assert sorted(reason in (record.fallback or "") for record in recorded.records) == [False, True]
    assert all("test_numpy_patch.py" in record.source for record in recorded.records)


@slow
def test_numpys_own_tests_pass(tmp_path):
    tests = Path(np.__file__).parent / "_core/tests"
    script = f"""
import sys, pytest, fasteinsum
fasteinsum.patch(numpy=True)
status = pytest.main(["-q", "--noconftest", "-c", "/dev/null", "--rootdir", ".", "-W", "ignore",
                      r"{tests}/test_einsum.py", r"{tests}/test_numeric.py::TestTensordot"])
assert sum(fasteinsum.cache_info()[:2]) > 5000
sys.exit(status)
"""
    python("-c", script, cwd=tmp_path)


@slow
@each("order", ["import pyscf.lib; patch()", "patch(); import pyscf.lib"])
def test_pyscf(order):
    script = f"""
import numpy, fasteinsum
patch = lambda: fasteinsum.patch(numpy=True)
{order}
from pyscf import cc, gto, lib, scf
a = lib.tag_array(numpy.arange(900.0).reshape(30, 30), note=1)
with fasteinsum.profile() as recorded:
    assert numpy.array_equal(lib.einsum("ij,jk,kl->li", a, a, a), (a @ a @ a).T)
assert [(record.equation, record.fallback) for record in recorded.records] == [("ij,jk,kl->li", None)]
assert recorded.records[0].source.startswith("<string>")
energy = lambda: cc.GCCSD(scf.RHF(gto.M(atom="H 0 0 0; Li 0 0 1.6", verbose=0)).run().to_ghf()).run().e_corr
ours, calls = energy(), fasteinsum.cache_info()
fasteinsum.unpatch()
assert abs(energy() - ours) < 1e-9 and fasteinsum.cache_info() == calls and calls.hits > 300
"""
    python("-c", script)

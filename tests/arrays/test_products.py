"""NumPy's `@`, dot and their kin under patch(numpy=True, matmul=True). These tests need no torch."""

import ctypes
import functools
import operator
import random
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy import dot as early_dot

import fasteinsum
from common import FUZZ, SEED, calls_so_far, each, linux, on_engine, python, slow
from fasteinsum._extension import engine

patch = functools.partial(fasteinsum.patch, numpy=True, matmul=True)
STACKED = {"matmul": (2, 2), "matvec": (2, 1), "vecmat": (1, 2), "vecdot": (1, 1)}
NAMES = [name for name in [*STACKED, "dot", "inner", "kron"] if hasattr(np, name)]
DTYPES = ["?", "i1", "u1", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "f8", "c8", "c16"]


class Marked(np.ndarray):
    pass


@pytest.fixture
def every_product(switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)


def whole(*shape, dtype="f8"):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def draw_operand(rng, shape, dtype, can_wrap):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else range(len(shape))
    values = np.random.default_rng(rng.getrandbits(32)).integers(
        0, 120 if can_wrap else 3, (2, *np.take(shape, order).astype(int))
    )
    values = (values[0] + 1j * values[1] if dtype[0] == "c" else values[0]).astype(dtype)
    values = np.asarray(values).transpose(np.argsort(order))
    unusual = [
        lambda x: np.flip(x),
        lambda x: np.stack([x, x], -1)[..., 0],
        lambda x: np.broadcast_to(x[:1], x.shape) if x.ndim else x,
        lambda x: x.view(Marked),
        lambda x: np.ma.masked_equal(x, 1),
        lambda x: x.astype(x.dtype.newbyteorder()),
        np.ndarray.tolist,
    ]
    return rng.choice(unusual)(values) if rng.random() < 0.25 else values


def draw_shapes(rng, name):
    size = lambda: rng.choice([0, *[1, 2, 3, 5] * 15])
    m, k, n = size(), size(), size()
    other_k = k if rng.random() < 0.95 else size()
    batch = [size() for _ in range(3)]
    stack = lambda: [rng.choice([x, x, x, 1]) for x in batch[rng.randint(0, 3) :]]
    left_axes, right_axes = STACKED.get(name, (2, 1) if name == "inner" else (2, 2))
    shapes = [*stack(), *[m, k][-left_axes:]], [*stack(), *[other_k, n][:right_axes]]
    return [shape if rng.random() < 0.85 else rng.choice([[k], [k], []]) for shape in shapes]


def outcome(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call()
        except (TypeError, ValueError, FloatingPointError) as error:
            return type(error), str(error)
    values = np.asarray(result)
    strides = [step for step, size in zip(values.strides, values.shape) if size > 1 and values.size]
    return (
        type(result),
        values.dtype,
        values.shape,
        strides,
        repr((values + values.dtype.type(0)).tolist()),  # a sum of zeros may have either sign
        [str(w.message) for w in caught],
    )


def assert_same(call, least=1, note=None):
    want = outcome(call)
    with patch(), on_engine(least):
        assert outcome(call) == want, note


def is_usual(name, a, b):
    """Whether the engine has to run the call."""
    if not all(type(x) is np.ndarray and x.size > 1 and x.dtype.isnative for x in (a, b)):
        return False
    if name == "vecmat" and (np.iscomplexobj(a) or np.iscomplexobj(b)):
        return False
    if name == "kron" and not (a.flags.c_contiguous and b.flags.c_contiguous):
        return False
    return outcome(lambda: getattr(np, name)(a, b))[0] not in (TypeError, ValueError)


@each("name", NAMES)
def test_random_calls(name, every_product):
    count, usual = int(600 * FUZZ), 0
    for seed in range(SEED * count, (SEED + 1) * count):
        rng = random.Random(seed)
        dtypes = rng.choices(DTYPES, k=2) if seed % 3 == 0 else [rng.choice(DTYPES)] * 2
        can_wrap = np.result_type(*dtypes).kind in "iu"
        a, b = (draw_operand(rng, *pair, can_wrap) for pair in zip(draw_shapes(rng, name), dtypes))
        is_ours = is_usual(name, a, b)
        assert_same(lambda: getattr(np, name)(a, b), is_ours, seed)
        usual += is_ours
    assert usual > count // 5


@each(
    "spelling",
    [operator.matmul, early_dot, np.ndarray.dot, np.inner, lambda a, _: np.linalg.matrix_power(a, 3)],
)
def test_products_that_gain_are_taken(spelling):
    assert_same(lambda: spelling(whole(60, 60, dtype="i8"), whole(60, 60, dtype="i4")))


@each("shapes", [[(3, 3)] * 2, [(300, 300)] * 2, [(300, 300), (300,)], [(5000,)] * 2], ids=str)
def test_plain_products_of_floats_keep_numpys_bits(shapes):
    a, b = (np.random.default_rng(0).random(shape) for shape in shapes)
    want, before = (a @ b, a.dot(b)), calls_so_far()
    with patch():
        np.testing.assert_equal((a @ b, a.dot(b)), want)
    assert calls_so_far() == before


@each("options", [{"numpy": True}, {"matmul": True}])
def test_it_takes_both_options(options, every_product):
    before = calls_so_far()
    with fasteinsum.patch(**options):
        whole(9, 9) @ whole(9, 9), np.kron(whole(9), whole(9))
    assert calls_so_far() == before


@each("function", [np.matmul, np.dot, np.ndarray.dot])
@each("by_name", [False, True])
def test_out(function, by_name, every_product):
    outs = {
        "plain": lambda a: np.full((5, 5), np.nan),
        "columns": lambda a: np.zeros((5, 5), order="F"),
        "narrower": lambda a: np.zeros((5, 5), "f4"),
        "larger": lambda a: np.zeros((2, 5, 5)),
        "operand": lambda a: a,
        "read-only": lambda a: np.broadcast_to(np.zeros((5, 5)), (5, 5)),
        "subclass": lambda a: np.zeros((5, 5)).view(Marked),
        "tuple": lambda a: (np.zeros((5, 5)),),
        "none": lambda a: None,
    }

    def call(make):
        a, b = whole(2, 5, 5)
        out = make(a)
        result = function(a, b, out=out) if by_name else function(a, b, out)
        assert not isinstance(out, np.ndarray) or result is out
        return result

    for name, make in outs.items():
        assert_same(lambda: call(make), name in ("plain", "none"), name)


@each(
    "call",
    [
        lambda a, b: operator.imatmul(a, b),
        lambda a, b: np.matmul(a, b, axes=[(0, 1), (0, 1), (0, 1)]),
        lambda a, b: np.matmul(a, b, dtype="f4"),
        lambda a, b: np.matmul(a, b, order="F"),
        lambda a, b: np.vecdot(a, b, axis=0),
        lambda a, b: np.vecdot(a, b, keepdims=True),
        lambda a, b: np.dot(a, b=b),
        lambda a, b: np.dot(a, out=b),
        lambda a, b: np.inner(a, b, None),
        lambda a, b: np.matmul(a),
        lambda a, b: a.dot(),
        lambda a, b: np.matmul(a, out=b),
    ],
)
def test_other_arguments_are_numpys(call, every_product):
    assert_same(lambda: call(*whole(2, 4, 4, 4)), 0)


@each("state", ["warn", "raise", "ignore"])
@each("dtype", ["f4", "f8"])
@each("name", ["matmul", "kron"])
def test_errstate(name, dtype, state, every_product):
    for value in np.finfo(dtype).max, np.finfo(dtype).tiny:
        a, b = np.full((2, 4, 3, 3), value, dtype)
        with np.errstate(all=state):
            assert_same(lambda: getattr(np, name)(a, b), state == "ignore")


@each("side", [3, 6, 12])
def test_an_infinity_alone_is_no_fault(side, every_product):
    a, b = np.ones((2, 50, side, side), "f4")
    a[3, 0, 0] = np.inf
    with np.errstate(all="raise"), patch(), on_engine():
        assert np.isinf((a @ b)[3, 0]).all()


def test_kron_keeps_the_sign_of_zero(every_product):
    a, b = np.array([[0.0, -0.0, 1, -1]] * 9), np.array([[-2.0, 0.0], [-0.0, 3]])
    for pair in (a, b), (b, a), (a, a):
        want = np.kron(*pair)
        with patch(), on_engine():
            assert (np.signbit(np.kron(*pair)) == np.signbit(want)).all()


@each("dtype", ["f2", "f4", "f8", "c16"])
@each("shape", [(7, 300), (300, 7), (150, 150), (50, 3, 3), (40, 13, 29)], ids=str)
def test_a_matrix_times_its_transpose_is_exactly_symmetric(shape, dtype, every_product):
    x = np.random.default_rng(0).normal(size=(*shape, 2)).view("c16")[..., 0]
    x = (x if dtype == "c16" else x.real).astype(dtype)
    with patch(), on_engine(0 if dtype == "c16" else 2):
        for product in x @ x.mT, x.mT @ x:
            assert (product == product.mT).all()


def test_functions_keep_their_identity_and_unpatch_restores_them(every_product):
    functions = lambda: [getattr(np, name) for name in NAMES] + [np.ndarray.dot]
    before = functions()
    with patch():
        assert all(map(operator.is_, functions(), before))
    calls = calls_so_far()
    for function in before:
        function(whole(9, 9), whole(9, 9))
    assert calls_so_far() == calls


def test_a_function_that_is_built_otherwise_is_left_alone(monkeypatch, every_product):
    monkeypatch.setattr(np, "vecdot", lambda a, b: "its own")
    with pytest.warns(UserWarning, match="numpy.vecdot"), patch(), on_engine():
        assert np.vecdot(1, 2) == "its own"
        whole(9, 9) @ whole(9, 9)


def test_patching_does_not_disturb_another_thread():
    a, stop, wrong = whole(200, 3, 3), threading.Event(), []
    want = a @ a

    def multiply():
        while not stop.is_set():
            wrong.extend([1] * (not (a @ a == want).all()))

    thread = threading.Thread(target=multiply)
    thread.start()
    for _ in range(300):
        with patch():
            a @ a
    stop.set()
    thread.join()
    assert not wrong


def test_a_comparison_shows_the_users_line():
    a = whole(2000, 3, 3)
    with patch(), fasteinsum.profile(compare=True) as profile:
        before = calls_so_far()
        a @ a
        np.kron(a[0], a[1])
        assert calls_so_far() == before + 2  # the original's trials are not ours
    assert len(profile.records) == 2 and not any(record.fallback for record in profile.records)
    assert str(profile).count("test_products.py") == str(profile).count("0.0e+00") == 2


@each("dtype", ["f4", "f8", "c8", "c16"])
def test_numpys_blas_can_run_a_step(dtype, switch):
    switch(aten_on_cpu=False, aten_leads=True)
    a, b = whole(3, 2, 20, 30, dtype=dtype), whole(3, 40, 30, dtype=dtype)
    for equation in "abij,akj->abik", "abij,akj->kbai", "abij,akj->bik":
        with fasteinsum.profile() as profile:
            got = fasteinsum.einsum(equation, a, b)
        np.testing.assert_array_equal(got, np.einsum(equation, a, b))
        assert equation != "abij,akj->abik" or profile.records[0].kernel == "numpy.matmul"


def test_beside_the_spinning_threads_of_openblas_it_runs_the_plain_products(switch):
    if (
        engine.thread_count() < 2
        or "openblas" not in np.show_config("dicts")["Build Dependencies"]["blas"]["name"]
    ):
        pytest.skip("needs two of OpenBLAS's threads")
    switch(aten_on_cpu=False, borrows_blas_threads=False)
    square, gate, state = whole(400, 400), whole(2, 2), whole(200, 2, 200)
    with fasteinsum.patch(numpy=True), fasteinsum.profile() as profile:
        plain, thin = np.tensordot(square, square.copy(), 1), np.tensordot(state, gate, (1, 1))
    np.testing.assert_array_equal(plain, square @ square)
    np.testing.assert_array_equal(thin, state.mT @ gate.T)
    assert sorted(record.kernel == "numpy.matmul" for record in profile.records) == [False, True]


@linux
def test_tensordot_runs_on_the_threads_of_openblas_where_it_lends_them():
    blas = ctypes.CDLL(np._core._multiarray_umath.__file__)
    if engine.thread_count() < 2 or not hasattr(blas, "gotoblas_pthread"):
        pytest.skip("needs two of OpenBLAS's threads")
    script = """
import os, numpy, fasteinsum
a, count = numpy.ones((400, 400)), lambda: len(os.listdir("/proc/self/task"))
fasteinsum.patch(numpy=True)
before = count()
assert (numpy.tensordot(a, a, 1) == 400).all() and fasteinsum.cache_info().misses == 1
assert count() == before
numpy.einsum("ij,jk", a, a)
assert count() > before
if os.fork() == 0:  # before which OpenBLAS ends its threads
    os._exit(not (numpy.tensordot(a, a, 1) == 400).all())
assert os.wait()[1] == 0
"""
    python("-c", script)


@slow
@linux
def test_a_fork_returns_while_another_thread_computes():
    script = """
import faulthandler, os, threading, numpy, fasteinsum
faulthandler.dump_traceback_later(60, exit=True)
fasteinsum.patch(numpy=True, matmul=True)
x, forks = numpy.ones((5000, 8, 8)), []
def work():
    while len(forks) < 150:
        numpy.einsum("bij,bjk->bik", x, x, optimize=True), numpy.tensordot(x, x[0], (1, 0))
        fasteinsum.tensordot(x, x[0], (1, 0))
(thread := threading.Thread(target=work)).start()
while len(forks) < 150:
    forks.append(os.waitpid(os.fork() or os._exit(0), 0))
thread.join()
assert fasteinsum.cache_info().hits > 10
"""
    python("-c", script)


@each("method", [np.dot, np.ndarray.dot])
@each("action", ["always", "error"])
def test_dot_of_a_stack_warns_as_numpy_does(method, action):
    def outcome():
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter(action)
            try:
                method(whole(30, 20), whole(9, 20, 8))
            except DeprecationWarning as raised:
                return str(raised)
        return [(x.category, str(x.message), x.filename) for x in seen]

    want = outcome()
    with fasteinsum.patch(numpy=True, matmul=True), on_engine():
        assert outcome() == want


@slow
def test_numpys_own_tests_of_products_pass(tmp_path):
    root = Path(np.__file__).parent
    script = f"""
import sys, pytest, fasteinsum
from fasteinsum._extension import engine
engine.set_switches(False, takes_every_matmul=True)
fasteinsum.patch(numpy=True, matmul=True)
chosen = "(dot or matmul or inner or kron or matvec or vecmat or linalg) and not huge and not big"
status = pytest.main(["-q", "--noconftest", "-c", "/dev/null", "--rootdir", ".", "-W", "ignore",
                      "-m", "not slow", "-k", chosen,
                      r"{root}/_core/tests/test_multiarray.py", r"{root}/_core/tests/test_ufunc.py",
                      r"{root}/lib/tests/test_shape_base.py", r"{root}/linalg/tests/test_linalg.py"])
assert sum(fasteinsum.cache_info()[:2]) > 2000
sys.exit(status)
"""
    python("-c", script, cwd=tmp_path)

"""NumPy arrays in and out of fasteinsum's own functions."""

import gc
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import cotengra
import numpy as np
import opt_einsum
import pytest
import torch

import fasteinsum
from common import FUZZ, SEED, each, falls_back, linux, on_engine, python
from fasteinsum import EinsumError, einsum
from helpers import MM, in_child, numpy_oracle
from random_problems import ARRAY_DTYPES, random_array, random_problem

equal = np.testing.assert_array_equal


def ints(*shape, dtype="f8"):
    return np.random.default_rng(SEED).integers(-3, 4, shape).astype(dtype)


def same_as_numpy(got, want):
    assert type(got) is type(want)
    equal(got, want, strict=True)


@each("batch", range(4))
def test_random_arrays(batch):
    for seed in range(int(400 * FUZZ)):
        rng = random.Random((SEED * 4 + batch) * 1_000_000 + seed)
        dtypes = rng.sample(ARRAY_DTYPES, rng.choice([1, 1, 1, 2]))
        _, shapes, eq, _ = random_problem(rng, 100 if "f2" in dtypes else rng.choice([3000, 100_000]))
        ops = [random_array(rng, shape, rng.choice(dtypes)) for shape in shapes]
        notes = eq, [(x.shape, x.strides, x.dtype) for x in ops]
        want = numpy_oracle(eq, *ops)
        with on_engine():
            got = einsum(eq, *ops)
        assert type(got) is type(want) and (got.shape, got.dtype) == (want.shape, want.dtype), notes
        assert np.array_equal(got, want), notes
        if want.ndim and want.size:
            assert (got.flags.owndata, got.flags.writeable) == (want.flags.owndata, want.flags.writeable), (
                notes
            )
            layouts = [[stride for stride, size in zip(x.strides, x.shape) if size > 1] for x in (got, want)]
            assert len(ops) > 2 or len(dtypes) > 1 or layouts[0] == layouts[1], notes

        out = random_array(rng, want.shape, want.dtype, writeable=True)
        assert einsum(eq, *ops, out=out) is out and np.array_equal(out, want), notes


def test_numbers_lists_and_sublists():
    a = ints(3, 4, dtype="f4")
    for args in [
        (",ij->ji", 2, a),
        ("ij,j", a, [1, 2, 3, 4]),
        (",", np.float32(2), np.int8(3)),
        (a, [0, 1], a, [2, 1]),
    ]:
        same_as_numpy(einsum(*args), numpy_oracle(*args))
    same_as_numpy(einsum(MM, [a, a.T]), a @ a.T)
    same_as_numpy(einsum(a, "xy", a, "zy", "xz"), a @ a.T)
    same_as_numpy(einsum("ij->jij", a), np.einsum("ij,jk->jik", a, np.eye(4, dtype="f4")))
    with pytest.raises(TypeError):
        einsum("ij,ij", a, torch.ones(3, 4), out_dtype=torch.float64)


def test_fields_and_unaligned_arrays():
    records = np.zeros(50, [("flag", "u1"), ("x", "f8")])
    pairs = np.zeros(50, [("z", "c16"), ("x", "f8")])
    records["x"], pairs["z"] = ints(50), 1j * ints(50)
    with on_engine():
        same_as_numpy(einsum("i,i", records["x"], pairs["z"]), records["x"] @ pairs["z"])


@each("dtype", [object, ">f8", np.longdouble])
@falls_back
def test_what_has_no_kernels_goes_to_numpy(dtype):
    a = ints(3, 3, dtype=dtype)
    with fasteinsum.profile() as recorded:
        same_as_numpy(einsum("éj,jk,kl", a, a, a), (a @ a @ a).T)
    assert recorded.records[0].fallback


def test_nothing_is_copied():
    import tracemalloc

    row = np.broadcast_to(ints(1000)[::-1], (100_000, 1000))
    matrix = ints(1000, 1000)[::-1, ::-1].T
    tracemalloc.start()
    einsum("ij,jk->", row, matrix), fasteinsum.tensordot(matrix, matrix)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


def test_a_large_result_owns_its_data():
    got = einsum("i,j->ij", ints(1000), ints(1000))
    want = np.outer(ints(1000), ints(1000))
    assert got.flags.owndata and got.base is None
    got.flags.writeable = False
    got.flags.writeable = True
    equal(pickle.loads(pickle.dumps(got)), want)
    got.resize((3000, 1000), refcheck=False)
    equal(got, np.concatenate([want, np.zeros((2000, 1000))]))
    got.resize(5, refcheck=False)
    equal(got, want[0, :5])
    del got
    gc.collect(), fasteinsum.cache_clear()
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_options():
    a = ints(40, 40, dtype="f2")
    want = a.astype("f4") @ a @ a
    for dtype in (np.float32, "float32", torch.float32):
        same_as_numpy(einsum("ij,jk,kl", a, a, a, out_dtype=dtype, optimize=[(1, 2), (0, 1)]), want)
    b = a.astype("f8")
    assert einsum("ij,jk,kl", b, b, b, out=b) is b
    equal(b, want)
    for options in [dict(out_dtype="i1"), dict(out=np.empty(3)), dict(out=np.empty((40, 40), "i8"))]:
        with pytest.raises(EinsumError):
            einsum(MM, a, a, **options)
    with pytest.raises(ValueError, match="read-only"):
        einsum(MM, a, a, out=np.broadcast_to(a, a.shape))


@each("eq", ["bid,bjd,bje->bie", "bid,bjd,bje->"])
def test_memory_limit(eq):
    x = ints(2, 300, 8)[:, ::-1]
    options = {"optimize": False, "memory_limit": 60_000 if eq[-1] == "e" else 300}
    assert fasteinsum.plan(eq, x, x, x, **options)._problem().describe().extents
    with on_engine():
        same_as_numpy(einsum(eq, x, x, x, **options), numpy_oracle(eq, x, x, x, optimize=True)[()])


def test_plans():
    a, b = ints(3, 4, dtype="i4"), ints(4, 5, dtype="f4")
    for planned in (fasteinsum.plan(MM, a, b), fasteinsum.plan(MM, a.shape, b.shape, dtype=np.float64)):
        assert planned.dtype == torch.float64
        same_as_numpy(pickle.loads(pickle.dumps(planned))(a, b), a @ b)
    same_as_numpy(fasteinsum.plan("ij->", a)(a), a.sum(dtype="i4"))


@each("axes", [0, 1, 3, np.int64(2), (1, 0), ([0, -1], [2, 1]), np.array([[0], [1]])], ids=str)
def test_tensordot_and_transpose(axes):
    a = np.asfortranarray(ints(3, 3, 3))
    with on_engine():
        got = fasteinsum.tensordot(a, a[::-1], axes)
    same_as_numpy(got, np.tensordot(a, a[::-1], axes))
    assert got.flags.c_contiguous
    same_as_numpy(fasteinsum.transpose(a, (1, 2, 0)), a.transpose(1, 2, 0))
    with pytest.raises(ValueError, match="differ in size"):
        fasteinsum.tensordot(a, a[:1], 1)


@each("contract", [opt_einsum.contract, cotengra.einsum], ids=["opt_einsum", "cotengra"])
def test_as_a_back_end(contract):
    ops = ints(2, 3, 4), ints(2, 4, 5), ints(5, 6)
    with on_engine(least=2):
        same_as_numpy(
            contract("bij,bjk,kl->li", *ops, backend="fasteinsum"), numpy_oracle("bij,bjk,kl->li", *ops)
        )


@linux
def test_threads_and_forks():
    a = ints(200, 200)
    want, start = a @ a, threading.Barrier(4)

    def work(_):
        start.wait(10)
        return all(np.array_equal(einsum(MM, a, a), want) for _ in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    in_child(lambda: (torch.set_num_threads(2), equal(einsum(MM, a, a), want)))


@linux
@each(
    "setting, started", [({}, 1), ({"OPENBLAS_NUM_THREADS": "1"}, 0), ({"OMP_NUM_THREADS": "1"}, 0)], ids=str
)
def test_the_users_thread_settings_apply(setting, started):
    script = """
import os, numpy, fasteinsum
a, before = numpy.ones((500, 500)), len(os.listdir("/proc/self/task"))
fasteinsum.einsum("ij,jk", a, a)
print(len(os.listdir("/proc/self/task")) - before)
"""
    if torch.get_num_threads() < 2:
        pytest.skip("needs two cores")
    assert min(int(python("-c", script, env=setting).stdout), 1) == started

"""SciPy's and pydata's sparse operands. These tests need no torch."""

import itertools
import math
import pickle
import random
import tracemalloc

import numpy as np
import pytest

import fasteinsum
from common import FUZZ, SEED, each, falls_back, on_engine, slow
from fasteinsum import EinsumError, einsum

sp = pytest.importorskip("scipy.sparse")
MM = "ij,jk->ik"
FORMATS = ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"]


def whole(*shape, dtype="f8", share=1.0):
    numbers = np.random.default_rng([*shape, int(share * 100)])
    values = numbers.integers(1, 4, shape) * (numbers.random(shape) < share)
    return (values + 1j * np.flip(values) * (values != 0) if dtype[0] == "c" else values).astype(dtype)


def dense(x):
    return np.asarray(x.todense()) if hasattr(x, "todense") else x


def assert_as_dense(equation, *operands, **options):
    with on_engine():
        got = einsum(equation, *operands, **options)
    want = einsum(equation, *map(dense, operands), **options)
    np.testing.assert_array_equal(dense(got), want, equation, strict=True)
    return got


@each("kind", ["array", "matrix"])
@each("format", FORMATS)
def test_every_format_of_scipy(format, kind):
    a = getattr(sp, f"{format}_{kind}")(whole(30, 20, share=0.2))
    assert type(assert_as_dense(MM, a, whole(20, 7))) is np.ndarray
    assert type(assert_as_dense("ij,id,jd->ij", a, whole(30, 5), whole(20, 5))) is type(a)
    assert type(einsum("ij,j->ij", a, whole(20), dense=True)) is np.ndarray
    assert type(assert_as_dense("ij->", a)) is np.float64


@slow
@each("format", ["coo", "gcxs", "dok"])
@each("shape", [(9, 8), (9, 8, 7)], ids=str)
def test_pydata(format, shape):
    sparse = pytest.importorskip("sparse")
    a = sparse.COO.from_numpy(whole(*shape, share=0.3)).asformat(format)
    assert_as_dense("ij...,jk->ik", a, whole(8, 5))
    assert type(assert_as_dense("ij...,j->ji...", a, whole(8))) is type(a)
    with pytest.raises(EinsumError, match="fill value"):
        einsum("ij...->i", sparse.COO.from_numpy(whole(*shape), fill_value=1))


@each("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8", "c8", "c16"])
def test_every_dtype_and_width(dtype):
    a = sp.csr_array(whole(70, 900, dtype=dtype, share=0.2))
    assert_as_dense("ij,j->i", a, whole(900, dtype=dtype))
    for width in 1, 3, 8, 16, 37, 150, 300:
        assert_as_dense(MM, a, whole(900, width, dtype=dtype))
        assert_as_dense("ij,ik->jk", a, whole(70, width, dtype=dtype))
        assert_as_dense("ij,ik,jk->ij", a, whole(70, width, dtype=dtype), whole(900, width, dtype=dtype))


def draw_sparse(rng, shape, dtype):
    """With repeated and unsorted entries, explicit zeros, and indices of both widths with strides."""
    count = rng.choice([0, 1, 5, 40, 1500]) if all(shape) else 0
    numbers = np.random.default_rng(rng.getrandbits(32))
    index_dtype = rng.choice(["i4", "i8"])
    coordinates = np.stack([numbers.integers(0, max(n, 1), count) for n in shape], 1).astype(index_dtype).T
    listed = sp.coo_array((numbers.integers(0, 3, count).astype(dtype), tuple(coordinates)), shape)
    listed.coords = tuple(coordinates)
    if len(shape) != 2 or rng.random() < 0.4:
        return listed
    axis = rng.randrange(2)
    order = np.argsort(coordinates[axis], kind="stable")
    pointers = np.searchsorted(coordinates[axis][order], np.arange(shape[axis] + 1))
    return (sp.csc_array if axis else sp.csr_array)(
        (listed.data[order], coordinates[1 - axis][order], pointers), shape
    )


def test_random_equations():
    count = int(1500 * FUZZ)
    for seed in range(SEED * count, (SEED + 1) * count):
        rng = random.Random(seed)
        size = {letter: rng.choice([0, *[1, 2, 3, 5, 19] * 6]) for letter in "abcde"}
        terms = ["".join(rng.choices("abcde", k=rng.randint(n == 0, 3))) for n in range(rng.randint(1, 4))]
        present = sorted(set("".join(terms)))
        equation = ",".join(terms) + "->" + "".join(rng.sample(present, rng.randint(0, min(len(present), 4))))
        broadcast = [rng.choice("abcde" + "." * 20) for _ in terms]
        shapes = [[1 if x == flat else size[x] for x in term] for term, flat in zip(terms, broadcast)]
        dtype = rng.choice(["f8", "c16", "i4", "i8"])
        others = [
            np.asarray(whole(*shape[::-1], dtype=dtype)).T if seed % 2 else whole(*shape, dtype=dtype)
            for shape in shapes[1:]
        ]
        assert_as_dense(equation, draw_sparse(rng, tuple(shapes[0]), dtype), *others)


def test_several_sparse_operands():
    a, b = sp.csr_array(whole(9, 30, share=0.2)), sp.coo_array(whole(8, 40, share=0.2))
    assert_as_dense("ai,bj,tij->tab", a, b, whole(3, 30, 40))
    assert sp.issparse(assert_as_dense("ai,bj,ij,b->ai", a, b, whole(30, 40), whole(8)))


def test_sparse_times_sparse_is_scipys_or_is_refused():
    a = sp.csr_array(whole(9, 9, share=0.3))
    for equation in MM, "ij,kj->ki", "ij,ij->ij":
        got = einsum(equation, a, a.tocsc())
        assert sp.issparse(got) and (dense(got) == np.einsum(equation, dense(a), dense(a))).all()
    with pytest.raises(EinsumError, match="sparse times sparse"):
        einsum("ij,kl->ijkl", a, a)


@each("inner", [1, 2, 2**40])
def test_sparse_times_sparse_takes_no_memory_for_empty_rows(inner):
    size = 2**40
    a = sp.coo_array(([2.0, 3.0], ([0, size - 1], [0, 0])), (size, inner))
    for equation, right, want in [
        (MM, a.T, {(0, 0): 4, (0, size - 1): 6, (size - 1, 0): 6, (size - 1, size - 1): 9}),
        ("ij,ij->ij", a.copy(), {(0, 0): 4, (size - 1, 0): 9}),
    ]:
        got = einsum(equation, a, right)
        assert dict(zip(zip(*got.coords), got.data)) == want


def test_other_products_with_many_empty_lines_stay_scipys():
    size = 2_000_000
    vector = sp.coo_array(([2.0, 3.0], ([0, size - 1],)), (size,))
    assert einsum("i,i->i", vector, vector.copy()).data.tolist() == [4, 9]
    wide = sp.coo_array(([2.0, 3.0], ([0, 2], [0, size - 1])), (3, size))
    assert einsum(MM, sp.eye_array(3), wide).format == "csr"
    assert einsum(MM, wide.astype("g"), wide.T.astype("g")).diagonal().tolist() == [4, 0, 9]


@each("format", FORMATS)
@each("equation", [MM, "ij,ij->ij"])
@each(("dtype", "alpha"), [("f8", 0.5), ("f4", 2j), ("i1", 100), ("i4", 0.5), ("?", 2)])
def test_sparse_times_sparse_with_alpha(equation, format, dtype, alpha):
    a = sp.csr_array(whole(9, 9, share=0.3, dtype=dtype)).asformat(format)
    got = einsum(equation, a, a.T, alpha=alpha)
    want = einsum(equation, dense(a), dense(a).T, alpha=alpha)
    np.testing.assert_array_equal(got.toarray(), want, strict=True)


@each("width", [1, 3, 40])
@each("share", [0.05, 0.9])
def test_an_absent_entry_adds_nothing_beside_an_infinity(share, width):
    a, x = whole(50, 60, share=share), whole(60, width)
    a[:, 7], x[7] = 0, np.inf
    a[3, 7] = 1
    got = einsum(MM, sp.csr_array(a), x)
    assert np.isposinf(got[3]).all() and np.isfinite(np.delete(got, 3, 0)).all()


def test_a_full_operand_goes_to_the_dense_kernels():
    for share, is_dense in (0.05, False), (0.9, True):
        a, x = sp.csr_array(whole(200, 200, share=share)), whole(200, 200)
        assert_as_dense(MM, a, x)
        with fasteinsum.profile() as profile:
            einsum(MM, a, x)
        (record,) = profile.records
        assert "indexed" in record.kernel and ("gemm" in record.kernel) == is_dense


@each("equation", [MM, "ij,ik->jk", "ij,jk->k", "ij,jk,ik->ij", "ij,j->i"])
@each("fault", ["negative", "large", "pointer", "order", "length"])
def test_a_bad_index_is_refused(fault, equation):
    a = sp.csr_array(whole(600, 600, share=0.2))
    if fault == "length":
        a.data = a.data[:-5]
    else:
        array = a.indices if fault in ("negative", "large") else a.indptr
        array[500] = {"negative": -1, "large": 600, "pointer": 2**31 - 1, "order": 3}[fault]
    with pytest.raises(EinsumError, match=r"out of range|do not fit"):
        einsum(equation, a, *[whole(600, 16) if "k" in equation else whole(600)] * equation.count(","))


def mostly_empty(dtype, index_dtype):
    """Its last block of rows is short, and one block in the middle is full."""
    values = whole(1003, 40, dtype=dtype, share=0.002)
    values[[0, 127, 128, 1002], :5], values[400:420] = 2, 1
    a = sp.csr_array(values)
    a.indptr, a.indices = a.indptr.astype(index_dtype), a.indices.astype(index_dtype)
    return a


@each("index_dtype", ["i4", "i8"])
@each("dtype", ["i4", "i8", "f4", "f8", "c8", "c16"])
def test_mostly_empty_rows_times_a_vector(dtype, index_dtype):
    a, x = mostly_empty(dtype, index_dtype), whole(40, dtype=dtype)
    assert_as_dense("ij,j->i", a, x)
    if dtype[0] == "f":
        want = np.where(dense(a), dense(a) + x, np.inf).min(1)
        for equation, given in ("ij,j->i", a), ("ji,j->i", a.T.tocsr()):
            np.testing.assert_array_equal(einsum(equation, given, x, semiring="min_plus"), want)


@each("row", [1, 200, 255, 1001])
@each("pointer", [-1, 2**31 - 1])
def test_a_bad_pointer_among_empty_rows_is_refused(row, pointer):
    a = mostly_empty("f4", "i4")
    a.indptr[row] = pointer
    with pytest.raises(EinsumError, match="out of range"):
        einsum("ij,j->i", a, whole(40, dtype="f4"))


def test_the_operand_is_left_alone_and_a_change_is_seen():
    a = sp.csr_array(([1.0, 2, 3], [2, 0, 2], [0, 3, 3]), (2, 3))
    for options in {}, {"semiring": "min_plus"}:
        einsum("ij,j->ij", a, whole(3), **options).sum_duplicates()
    assert (a.indices.tolist(), a.data.tolist()) == ([2, 0, 2], [1, 2, 3])
    a.indices[0], a.data[1] = 1, 7
    assert einsum("ij->j", a).tolist() == [7, 1, 3]


@each("equation", [MM, "ij,ik->jk"])
def test_results_repeat_with_rows_of_very_unequal_length(equation):
    numbers = np.random.default_rng(0)
    rows = (3000 * numbers.random(200_000) ** 6).astype(int)
    a = sp.csr_array(
        (numbers.random(200_000, "f4"), (rows, numbers.integers(0, 3000, 200_000))), (3000, 3000)
    )
    x = numbers.random((3000, 24), "f4")
    for operand in a, a.tocoo():
        first = einsum(equation, operand, x)
        np.testing.assert_allclose(first, (a if equation == MM else a.T).astype("f8") @ x, rtol=2e-5)
        assert all((einsum(equation, operand, x) == first).all() for _ in range(5))


@each("dtype", ["f4", "f8", "c16", "i8"])
@each("share", [0.0005, 0.004, 0.02, 0.2])
def test_a_vector_on_either_side_of_rows_of_any_length(share, dtype):
    numbers = np.random.default_rng(0)
    dense = whole(700, 150, dtype=dtype) * (numbers.random((700, 150)) < share)
    dense[300] = 1  # longer than a vector, among short ones
    for matrix in sp.csr_array(dense), sp.coo_array(dense):
        assert_as_dense("ij,i->j", matrix, whole(700, dtype=dtype))
        assert_as_dense("ij,j->i", matrix, whole(150, dtype=dtype))


def test_a_pass_multiplies_the_rows_of_many_tables():
    at = np.random.default_rng(0).integers(0, 9, (5, 40))
    tensor, tables = sp.coo_array((whole(40), tuple(at)), (9,) * 5), [whole(9, 20) for _ in range(4)]
    assert fasteinsum.plan("ijklm,jr,kr,lr,mr->ir", tensor, *tables).peak_bytes == 0
    assert_as_dense("ijklm,jr,kr,lr,mr->ir", tensor, *tables)


def test_memory_does_not_grow_with_the_product_of_the_sizes():
    numbers, size = np.random.default_rng(0), 20_000
    at, values = numbers.integers(0, size, (3, 200_000)), numbers.integers(1, 3, 200_000).astype("f4")
    tensor, factor = sp.coo_array((values, tuple(at)), (size,) * 3), whole(size, 16, dtype="f4")
    want = np.zeros((size, 16), "f4")
    np.add.at(want, at[0], values[:, None] * factor[at[1]] * factor[at[2]])
    tracemalloc.start()
    got = einsum("ijk,jr,kr->ir", tensor, factor, factor)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (got == want).all() and peak < 1.2 * want.nbytes
    assert fasteinsum.plan("ijk,jr,kr->ir", tensor, factor, factor).peak_bytes == 0


def test_scores_on_the_edges_are_summed_before_they_weigh_values():
    a, x = sp.csr_array(whole(300, 300, share=0.1)), whole(300, 64)
    planned = fasteinsum.plan("ij,id,jd,jh->ih", a, x, x, x)
    assert str(planned).count("indexed") == 2 and planned.flops < a.nnz * 64 * 8
    assert_as_dense("ij,id,jd,jh->ih", a, x, x, x)
    limited = fasteinsum.plan("ij,id,jd,jh->ih", a, x, x, x, memory_limit=1000)
    assert limited.peak_bytes == 0
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(limited))(a, x, x, x), planned(a, x, x, x))
    with pytest.raises(EinsumError, match="memory_limit is too low"):
        einsum(MM, a.astype("f4"), x, memory_limit=1000)


def test_out_alpha_and_beta():
    a, x, out = sp.csr_array(whole(9, 8, share=0.3)), whole(8, 5), whole(9, 5)
    want = 2 * (a @ x) - out
    assert einsum(MM, a, x, out=out, alpha=2, beta=-1) is out and (out == want).all()
    assert sp.issparse(assert_as_dense("ij,j->ij", a, x[:, 0], alpha=0.5))
    assert_as_dense(MM, a.astype("i1"), x.astype("i1") * 40, out_dtype="i4")


@each("dtype", ["f4", "f8", "i1", "u1", "i4", "i8"])
@each("semiring", ["min_plus", "max_plus", "log"])
@each("equation", [MM, "ij,ik->jk", "ij,jk->i", "ij,j->i"])
def test_under_a_semiring_an_absent_entry_is_the_empty_sum(equation, semiring, dtype):
    if dtype[0] != "f" and (semiring == "log" or (semiring, dtype) == ("max_plus", "u1")):
        return  # no such semiring, or no infinity in it
    limits = np.iinfo(dtype) if dtype[0] != "f" else None
    none = (
        (limits.max if limits else math.inf)
        if semiring == "min_plus"
        else limits.min
        if limits
        else -math.inf
    )
    a, x = whole(40, 40, dtype=dtype, share=0.05), whole(40, 21, dtype=dtype)
    x[3], x[5] = none, 126
    x = x if "k" in equation else x[:, 0]
    got = einsum(equation, sp.csr_array(a), x, semiring=semiring)
    want = einsum(equation, np.where(a != 0, a, np.array(none, dtype)), x, semiring=semiring)
    np.testing.assert_allclose(got, want, rtol=1e-6 * (semiring == "log"), strict=True)


def test_under_a_semiring_repeated_entries_add_up_first():
    a = sp.coo_array(([1.0, 2, 0], ([0, 0, 1], [1, 1, 0])), (3, 2))
    assert einsum("ij,j->i", a, np.array([10.0, 20]), semiring="min_plus").tolist() == [23, 10, math.inf]


@each(
    "options, fault",
    [({"progress": True}, "progress"), ({"optimize": "greedy"}, "optimize"), ({"out_dtype": "g"}, "dtype")],
)
def test_what_does_not_work_is_refused_by_name(options, fault):
    with pytest.raises(EinsumError, match=fault):
        einsum("ij,j,j->i", sp.eye_array(3), whole(3), whole(3), **options)


@falls_back
def test_under_the_patch_numpy_gets_them():
    with fasteinsum.patch(numpy=True), pytest.raises(ValueError, match="too many subscripts"):
        np.einsum(MM, sp.eye_array(3), whole(3, 3))


@each("dtype", ["float32", "float64", "complex64", "int32", "int64"])
@each("index", ["int32", "int64"])
def test_rows_of_every_length_times_a_vector(dtype, index):
    """Short ragged rows, rows of one length and long rows each fill some blocks."""
    rng = np.random.default_rng(0)
    lengths = np.concatenate(
        [rng.geometric(0.2, 700) - 1, np.full(300, 5), rng.integers(0, 40, 290), [600, 0, 1]]
    )
    pointers = np.concatenate([[0], lengths.cumsum()])
    columns, values, vector = (
        rng.integers(*bounds) for bounds in ((0, 90, pointers[-1]), (-3, 4, pointers[-1]), (-3, 4, 90))
    )
    matrix = sp.csr_array((values.astype(dtype), columns, pointers), shape=(len(lengths), 90))
    matrix.indices, matrix.indptr = columns.astype(index), pointers.astype(index)
    assert np.array_equal(einsum("ij,j->i", matrix, vector.astype(dtype)), matrix @ vector)
    for entry, column in itertools.product([0, 1000, pointers[800], pointers[-1] - 1], [-1, 90]):
        matrix.indices = columns.astype(index)
        matrix.indices[entry] = column
        with pytest.raises(EinsumError, match="out of range"):
            einsum("ij,j->i", matrix, vector.astype(dtype))


def ragged(rows=500):
    rng = np.random.default_rng(1)
    return sp.csr_array(rng.integers(1, 9, (rows, 60)) * (rng.random((rows, 60)) < 0.04), dtype="float32")


@each("semiring, best, empty", [("max_plus", np.max, -np.inf), ("min_plus", np.min, np.inf)])
def test_ragged_rows_in_a_semiring(semiring, best, empty):
    matrix, vector = ragged(), np.arange(-30, 30, dtype="float32")
    terms = np.where(matrix.toarray() != 0, matrix.toarray() + vector, empty)
    assert np.array_equal(einsum("ij,j->i", matrix, vector, semiring=semiring), best(terms, 1))


@each("row", [1, 70, 128, 499])
@each("pointer", [-5, 0, 1 << 20])
def test_ragged_rows_with_a_pointer_out_of_order(row, pointer):
    matrix = ragged()
    matrix.indptr[row] = pointer if row > 1 else pointer - 1
    with pytest.raises(EinsumError, match="out of order"):
        einsum("ij,j->i", matrix, np.ones(60, "float32"))

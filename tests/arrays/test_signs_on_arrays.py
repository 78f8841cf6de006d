"""Under the patch, zeros have NumPy's sign, and infinities and NaN lie where NumPy's do."""

import random

import numpy as np
import pytest

import fasteinsum
from common import FUZZ, SEED, each, falls_back, on_engine
from random_signs import draw_dtype, draw_equation, draw_size, draw_values, kinds_of

pytestmark = falls_back


def draw_call(rng):
    b, m, k, n = draw_size(rng), draw_size(rng) + 1, draw_size(rng), draw_size(rng)
    equation, shapes = draw_equation(rng)
    return rng.choice(
        [(lambda *xs: np.einsum(equation, *xs), shapes)] * 2
        + [(lambda *xs: np.einsum(equation, *xs, optimize=True), shapes)] * 4
        + [
            (np.matmul, [[b, m, k], [b, k, n]]),
            (np.matmul, [[m, k], [k, n]]),
            (np.vecdot, [[b, m, k], [m, k]]),
            (np.dot, [[b, m, k], [k, n]]),
            (np.dot, [[m, k], [k, n]]),
            (np.inner, [[b, m, k], [n, k]]),
            (np.kron, [[m, k], [b, n]]),
            (lambda x, y: np.tensordot(x, y, 1), [[b, m, k], [k, n]]),
            (lambda x, y: np.tensordot(x, y, 0), [[m], [n]]),
        ]
    )


def blas_negates_real_zeros():
    """OpenBLAS's kernels for AVX-512 do, and its others do not."""
    values = np.array([0, 1, -1, 1j, -1j])
    return np.signbit((np.repeat(values[:, None], 3, 1) @ np.zeros((3, 5), complex)).real).any()


def settled(result):
    if np.iscomplexobj(result) and blas_negates_real_zeros():
        result = np.array(result)
        result.real += 0.0
    return kinds_of(result)


def differs(seed, special):
    rng = random.Random(seed)
    (call, shapes), dtype = draw_call(rng), draw_dtype(rng, special)
    dtypes = [np.finfo(dtype).dtype if rng.random() < 0.3 else dtype for _ in shapes]
    operands = [draw_values(rng, *its, special) for its in zip(shapes, dtypes)]
    with fasteinsum.patch(numpy=True, matmul=True):
        got = call(*operands)
    return not np.array_equal(settled(got), settled(call(*operands)))


@each("special", [False, True], ids=["zeros", "infinities"])
def test_random_calls(special, switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)
    count = int(2000 * FUZZ)
    with on_engine(0.65 * count), np.errstate(all="ignore"):
        assert not [seed for seed in range(SEED * count, (SEED + 1) * count) if differs(seed, special)]


@pytest.mark.skipif(not hasattr(np, "vecmat"), reason="from NumPy 2.2 on")
def test_a_complex_vecmat_keeps_numpys_side_of_the_cut():
    vectors, matrices = np.full((200, 3), 1 + 0j), np.full((200, 3, 8), -1 + 0j)
    want = np.angle(np.vecmat(vectors, matrices))
    with fasteinsum.patch(numpy=True, matmul=True):
        np.testing.assert_array_equal(np.angle(np.vecmat(vectors, matrices)), want)

"""Under the patch, zeros have torch's sign, and infinities and NaN lie where torch's do."""

import math
import random

import numpy as np
import pytest
import torch

import fasteinsum
from common import FUZZ, SEED, each, falls_back, on_engine
from fasteinsum._extension import engine
from random_signs import draw_dtype, draw_equation, draw_size, draw_values, kinds_of

pytestmark = [falls_back, pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")]


def after_adding_zero(function, **factors):
    """What becomes of an addend of -0 is up to BLAS."""
    return lambda addend, a, b: function(addend + torch.zeros((), dtype=addend.dtype), a, b, **factors)


def draw_call(rng):
    b, m, k, n = (draw_size(rng) for _ in range(4))
    equation, shapes = draw_equation(rng)
    factors = dict(alpha=rng.choice([1, 1, 2, -1]), beta=rng.choice([1, 1, 0, -1]))
    return rng.choice(
        [(lambda *xs: torch.einsum(equation, *xs), shapes)] * 6
        + [
            (torch.mm, [[m, k], [k, n]]),
            (torch.mv, [[m, k], [k]]),
            (torch.matmul, [[b, m, k], [b, k, n]]),
            (torch.matmul, [[m, k], [b, k, n]]),
            (lambda x, y: torch.tensordot(x, y, 1), [[b, m, k], [k, n]]),
            (lambda x, y: torch.tensordot(x, y, 0), [[m], [n]]),
            (after_adding_zero(torch.addmm, **factors), [[m, n], [m, k], [k, n]]),
            (after_adding_zero(torch.addmv, **factors), [[m], [m, k], [k]]),
            (after_adding_zero(torch.baddbmm, **factors), [[n], [b, m, k], [b, k, n]]),
        ]
    )


def differs(seed, special):
    rng = random.Random(seed)
    (call, shapes), dtype = draw_call(rng), draw_dtype(rng, special)
    operands = [torch.from_numpy(draw_values(rng, shape, dtype, special)) for shape in shapes]
    operands = [(x.conj() if rng.random() < 0.3 else x).requires_grad_(rng.random() < 0.2) for x in operands]
    kinds = lambda: kinds_of(call(*operands).numpy(force=True))
    want = kinds()
    with fasteinsum.patch(matmul=True):
        return not np.array_equal(kinds(), want)


@each("special", [False, True], ids=["zeros", "infinities"])
def test_random_calls(special, switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)
    count = int(2000 * FUZZ)
    with on_engine(0.8 * count):
        assert not [seed for seed in range(SEED * count, (SEED + 1) * count) if differs(seed, special)]


def test_a_hermitian_result_has_no_negative_zero():
    x = torch.ones(300, 300, dtype=torch.complex64)
    with fasteinsum.profile() as recorded:
        gram = fasteinsum.einsum("ij,kj->ik", x, x.conj())
    assert "symmetric" in recorded.records[0].kernel and not gram.imag.signbit().any()


def test_an_expanded_infinity_gives_nan():
    a, b = torch.full((300, 1), math.inf).expand(300, 300), torch.randn(300, 300)
    with fasteinsum.patch(matmul=True), on_engine():
        assert (a @ b).isnan().all()


@each("size, alpha", [(3e18, 1 / 300), (1e-24, 6e4)], ids=["overflow", "underflow"])
@each("rows, terms", [(300, 300), (2000, 20), (4, 3000)])
@each("in_place", [False, True])
def test_a_factor_leaves_the_range_only_where_torchs_does(size, alpha, rows, terms, in_place, switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)
    call = lambda a: (torch.Tensor.addmm_ if in_place else torch.addmm)(
        torch.zeros(rows, rows), a, a.T.clone(), alpha=alpha
    )
    extreme = torch.full((rows, terms), size * math.sqrt(300 / terms))
    want = call(extreme)
    with fasteinsum.patch(matmul=True):
        torch.testing.assert_close(call(extreme), want, rtol=1e-4, atol=0)
        with on_engine():
            call(torch.ones(rows, terms))


@each("dtype", [torch.float32, torch.float64, torch.complex64])
@each("rows, terms", [(8, 256), (300, 4), (200, 200)])
@each("add", [torch.addmm, torch.Tensor.addmm_])
def test_an_addend_may_cancel_a_sum_that_is_out_of_range(add, rows, terms, dtype, switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)
    most = torch.finfo(dtype).max
    a = torch.full((rows, terms), math.sqrt(most / terms * 1.5), dtype=dtype)
    call = lambda: add(torch.full((rows, rows), -0.9 * most, dtype=dtype), a, a.T.clone())
    want = call()
    with fasteinsum.patch(matmul=True):
        got = call()
    # MKL overflows in some of its tiles and not in others. Where it does, the true value is right too.
    want = torch.where(got.isfinite() & ~want.isfinite(), torch.full_like(want, 0.6 * most), want)
    torch.testing.assert_close(got, want, equal_nan=True)


def test_the_sums_before_a_last_product_may_take_another_order(switch):
    switch(aten_on_cpu=False)
    a, v = torch.zeros(600, 600), -torch.ones(600)
    want = torch.ops.aten.einsum("ij,jk,k,i->i", [a, a, v, v])
    done = engine.Progress()
    engine.count_progress_in(done)
    try:
        with fasteinsum.patch(), on_engine():
            got = torch.ops.aten.einsum("ij,jk,k,i->i", [a, a, v, v])
            reordered = done.cycles
            torch.einsum("ij,jk", a, a)
    finally:
        engine.count_progress_in(None)
    assert torch.equal(got.signbit(), want.signbit())
    assert reordered < done.cycles / 4  # by the model of costs, so there was no product of matrices


@each("dtype", [torch.float32, torch.float64, torch.complex128])
@each("size, is_bias", [(8, False), (64, True), (300, False), (300, True)])
def test_an_addend_of_negative_zero_fares_as_in_torch(size, is_bias, dtype, switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)
    a, b = torch.zeros(size, size, dtype=dtype), -torch.ones(size, size, dtype=dtype)
    addend = -torch.zeros((size,) if is_bias else (size, size), dtype=dtype)
    signs = lambda: [torch.addmm(addend, a, x).real.signbit().tolist() for x in (b, b.T)]
    want = signs()
    with fasteinsum.patch(matmul=True):
        assert signs() == want
        with on_engine():
            torch.addmm(addend, b, b)
            torch.addmm(addend + 1, a, b)


@each("dtype", [torch.float32, torch.float64])
@each("groups", [1, 8])
def test_a_bias_of_negative_zero_fares_as_in_torch(groups, dtype, switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)
    image, weights = torch.zeros(2, 8, 20, 20, dtype=dtype), -torch.ones(8, 8 // groups, 3, 3, dtype=dtype)
    signs = lambda: torch.conv2d(image, weights, -torch.zeros(8, dtype=dtype), groups=groups).signbit()
    want = signs()
    with fasteinsum.patch(matmul=True):
        assert signs().equal(want)


@each("learns", [False, True])
def test_a_layer_that_ends_in_bare_products_keeps_their_signs(learns, switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)
    image, query, value = -torch.zeros(1, 4, 5, 5).double(), torch.ones(4, 2, 40), -torch.zeros(4, 1, 40)
    query.requires_grad_(learns)
    signs = lambda: [
        torch.conv2d(image, torch.ones(64, 1, 1, 1).double(), padding=2, groups=4).signbit().tolist(),
        torch.nn.functional.scaled_dot_product_attention(query, query[:, :1], value).signbit().tolist(),
    ]
    want = signs()
    with fasteinsum.patch(matmul=True):
        assert signs() == want


def test_an_infinity_past_the_last_causal_query_fares_as_in_torch(switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)
    query, key, value = torch.randn(3, 2, 3, 130, 40)
    value[..., -1, 0] = math.inf
    call = lambda: torch.nn.functional.scaled_dot_product_attention(
        query[:, :, :64], key, value, is_causal=True
    )
    want = call()
    with fasteinsum.patch(matmul=True):
        torch.testing.assert_close(call(), want, equal_nan=True)
        value.nan_to_num_(posinf=0)
        with on_engine():
            call()


@each("number", [math.inf, -math.inf, math.nan])
@each("queries, width", [(256, 8), (2, 16), (256, 16)])
@each("learns", [False, True])
def test_a_key_that_a_causal_mask_hides_fares_as_in_torch(learns, queries, width, number, switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)
    query, key, value = (
        torch.ones(2, 4, queries, 16),
        torch.randn(2, 4, 256, 16),
        torch.randn(2, 4, 256, width),
    )
    query[..., -1, 0], key[..., -1, 0] = -math.copysign(1, number), number
    query.requires_grad_(learns)

    def finite_places():
        result = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        gradients = torch.autograd.grad(result.sum(), query) if learns else []
        return [x.isfinite().tolist() for x in (result, *gradients)]

    want = finite_places()
    with fasteinsum.patch(matmul=True):
        assert finite_places() == want


def test_an_infinite_query_under_a_causal_mask_fares_as_in_torch(switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)
    query, key, value = torch.ones(2, 2, 16), torch.ones(2, 2, 16), torch.ones(2, 2, 3)
    query[:, 0, 0], key[:, 0, 0] = math.inf, -1
    call = lambda: torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    want = call()
    with fasteinsum.patch(matmul=True):
        torch.testing.assert_close(call(), want, equal_nan=True)


def test_a_negative_alpha_leaves_a_cancelled_sum_torchs_zero(switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)
    a, b = torch.ones(256, 256), torch.ones(256, 256) * torch.tensor([1, -1]).repeat(128)[:, None]
    call = lambda: torch.addmm(-torch.zeros(256, 256), a, b, alpha=-1).signbit()
    want = call()
    with fasteinsum.patch(matmul=True):
        assert call().equal(want)

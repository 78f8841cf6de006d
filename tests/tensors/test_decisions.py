"""Which products the patch takes, and the operators beside mm that lead to it."""

import functools
import itertools

import pytest
import torch

import fasteinsum
from common import calls_so_far, each, falls_back, on_engine
from fasteinsum._extension import engine
from helpers import bf16, c64, f16, f32, f64, same, whole


@pytest.fixture
def every_product(switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)


def same_when_patched(call):
    want = call()
    with fasteinsum.patch(matmul=True), on_engine():
        got = call()
    same(got, want)
    assert got.stride() == want.stride()


def is_taken(call):
    before = calls_so_far()
    with fasteinsum.patch(matmul=True):
        call()
    return calls_so_far() > before


@falls_back
def test_a_call_that_is_passed_on_leaves_no_plan(switch):
    switch(aten_on_cpu=False)
    fasteinsum.cache_clear()
    with fasteinsum.patch(matmul=True):
        for rows in range(8, 30):
            torch.addmm(torch.ones(4), torch.ones(rows, 16), torch.ones(16, 4))
    assert fasteinsum.cache_info().currsize == 0


@falls_back
def test_the_decision_is_the_same_the_first_time_and_later(switch):
    switch(aten_on_cpu=False)
    fasteinsum.cache_clear()
    stacks = [torch.ones(count, side, side) for count in (3, 30, 3000) for side in (3, 7, 20)]
    first, second, third = ([is_taken(lambda x=x: x.bmm(x)) for x in stacks] for _ in range(3))
    assert first == second == third and any(first) and not all(first)


def test_shapes_that_come_once_do_not_push_out_one_that_repeats(every_product):
    fasteinsum.cache_clear()
    steady, right = torch.ones(5, 7), torch.ones(7, 3)
    with fasteinsum.patch(matmul=True):
        steady.mm(right), steady.mm(right)
        for rows in range(6, 6 + 2 * fasteinsum.cache_info().maxsize):
            torch.ones(rows, 7).mm(right)
        misses = fasteinsum.cache_info().misses
        steady.mm(right)
    assert fasteinsum.cache_info().misses == misses


@each("dtype", [f16, bf16, f32, f64, c64, torch.int64], ids=str)
def test_dot(dtype, every_product):
    u, v = whole(200, top=1).to(dtype), whole(400, top=1).to(dtype)[::2]
    same_when_patched(lambda: u @ v)


@each("dtype", [bf16, f32, c64], ids=str)
@each(
    "left, right, axis",
    [((9, 20), (9, 20), -1), ((20, 9), (20, 9), 0), ((4, 1, 20), (5, 20), 2), ((20,), (3, 20), -1)],
)
def test_vecdot_conjugates_and_broadcasts(left, right, axis, dtype, every_product):
    a, b = (whole(*shape, top=1).to(dtype) * (1 + 1j if dtype == c64 else 1) for shape in (left, right))
    same_when_patched(lambda: torch.linalg.vecdot(a, b, dim=axis))


@falls_back
def test_vecdot_leaves_torch_its_mistakes_and_its_gradients(every_product):
    a = whole(9, 20).requires_grad_()
    assert not is_taken(lambda: torch.linalg.vecdot(a, a))
    with fasteinsum.patch(matmul=True), pytest.raises(RuntimeError, match="must match"):
        torch.linalg.vecdot(whole(9, 20), whole(8, 20))


@each("use_gelu", [False, True])
def test_addmm_with_an_activation(use_gelu, every_product):
    bias, x, weights = whole(12), whole(30, 7), whole(12, 7)
    same_when_patched(lambda: torch._addmm_activation(bias, x, weights.T, use_gelu=use_gelu))


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="an operator of builds with MKL")
@each("bias", [None, whole(12)], ids=["no bias", "bias"])
@each("packed_rows", [30, 7])
def test_the_linear_layer_of_frozen_code(bias, packed_rows, every_product):
    x, weights = whole(2, 15, 7), whole(12, 7)
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weights, packed_rows)
    same_when_patched(lambda: torch.ops.mkl._mkl_linear(x, packed, weights, bias, packed_rows))


@each("dtype", [f32, f64, c64], ids=str)
def test_small_matrices_add_any_addend(dtype, switch):
    switch(aten_on_cpu=False, takes_every_matmul=True, kernel="small matrices")
    for columns in 3, 16, 37, 100:
        a, b = whole(3, 11, 5).to(dtype), whole(3, 5, columns).to(dtype)
        for shape in itertools.product((1, 3), (1, 11), (1, columns)):
            addend = whole(*shape).to(dtype)
            same_when_patched(lambda operands=(addend, a, b): torch.baddbmm(*operands))


@each("dtype", [bf16, f32, c64], ids=str)
def test_few_rows_at_every_alignment(dtype, switch):
    switch(aten_on_cpu=False, kernel="few rows")
    left, matrix = whole(3, 20, top=1).to(dtype), whole(20, 1024, top=1).to(dtype)
    for start in range(17):
        right = matrix[:, start : start + 900 + start]
        out = torch.ones(3, right.shape[1], dtype=dtype)
        same(fasteinsum.einsum("ij,jk->ik", left, right, out=out, beta=2), left @ right + 2)


def test_few_rows_give_the_same_bits_at_every_alignment(switch):
    switch(aten_on_cpu=False, kernel="few rows")
    left, right, old, results = torch.randn(3, 20), torch.randn(20, 900), torch.randn(3, 900), []
    for start in range(16):
        moved = torch.empty(20, 1024)[:, start : start + 900].copy_(right)
        results.append(fasteinsum.einsum("ij,jk->ik", left, moved, out=old.clone(), alpha=0.3, beta=0.7))
    assert all(torch.equal(results[0], other) for other in results)


@falls_back
def test_a_refusal_of_one_form_leaves_the_others_ours(switch):
    switch(aten_on_cpu=False)
    for count in range(20, 400, 7):
        stack = torch.ones(count, 12, 12)
        plain = functools.partial(torch.baddbmm, stack[0, 0], stack, stack)
        before = is_taken(plain)
        is_taken(functools.partial(plain, alpha=0.5))
        assert is_taken(plain) == before


def test_a_sparse_backward_keeps_the_memory_limit(switch):
    switch(aten_on_cpu=False)
    graph, dense = (
        (torch.rand(2000, 2000) < 0.5).float().to_sparse_csr(),
        torch.ones(2000, 64, requires_grad=True),
    )
    result = fasteinsum.einsum("ij,jd->id", graph, dense, memory_limit="4MiB")
    with fasteinsum.profile():
        engine.open_notes()
        result.sum().backward()
        kernels = engine.close_notes()["kernels"]
    assert kernels and all(
        kernel.startswith("indexed") or kernel in ("lanes", "scalar") for kernel in kernels
    )

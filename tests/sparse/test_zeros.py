"""Dense operands that are mostly zeros."""

import pytest
import torch

import fasteinsum
from common import each
from fasteinsum import einsum
from fasteinsum._extension import engine
from helpers import NAN, bf16, by_numpy, c64, c128, f16, f32, f64, same, shapes_of, whole

SIZES = dict(b=2, o=403, p=3, k=390, n=1013)


@pytest.fixture(autouse=True)
def _native(switch):
    switch(aten_on_cpu=False)


def operands(equation, dtype=f32, share=0.004):
    table, other = (whole(*shape, dtype=dtype, top=2) for shape in shapes_of(equation, SIZES))
    return table * (torch.rand(table.shape) < share), other


def skips(call):
    with fasteinsum.profile() as profile:
        result = call()
    return result, "skipping zeros" in profile.records[0].kernel


@each("dtype", [torch.int32, torch.int64, f16, bf16, f32, f64, c64, c128], ids=str)
@each(
    "equation",
    ["ok,kn->on", "ok,nk->no", "ko,kn->on", "bok,bkn->bno", "okp,pkn->on", "kop,kn->pno", "ok,pkn->pon"],
)
def test_zeros_are_skipped(equation, dtype, switch):
    # Described by its vectors and caches alone, it has no bfloat16 instructions that could outrun skipping.
    switch(aten_on_cpu=False, processor=engine.machine())
    table, other = operands(equation, dtype)
    got, has_skipped = skips(lambda: einsum(equation, table, other))
    same(got, by_numpy(equation, table, other).to(got.dtype))
    assert has_skipped


def test_under_the_patch_on_either_side():
    table, other = operands("ok,nk->no")
    with fasteinsum.patch():
        for equation, pair in ("ok,nk->no", (table, other)), ("nk,ok->no", (other, table)):
            got, has_skipped = skips(lambda: torch.einsum(equation, *pair))
            assert has_skipped and torch.equal(got, other @ table.T)


@each("value", [NAN, float("inf")])
@each("where", ["table", "other"])
def test_zero_times_an_infinity_is_still_nan(where, value):
    table, other = operands("ok,kn->on")
    (table if where == "table" else other)[5, 7] = value
    got, has_skipped = skips(lambda: einsum("ok,kn->on", table, other))
    same(got, table @ other)
    assert got.isnan().any() and has_skipped == (where == "table")


def test_a_change_in_place_is_seen():
    table, other = operands("ok,kn->on")
    assert skips(lambda: einsum("ok,kn->on", table, other))[1]
    for rows in slice(1), slice(None):
        table[rows] = 1
        got, has_skipped = skips(lambda: einsum("ok,kn->on", table, other))
        assert torch.equal(got, table @ other) and has_skipped == (rows == slice(1))


@each("equation", ["ok,kn->on", "ok,nk->no", "bok,bkn->bon"])
def test_a_matrix_of_nothing_but_zeros(equation):
    table, other = operands(equation)
    table.view(-1, 403, 390)[-1] = -0.0
    want = by_numpy(equation, table, other).float()
    got, has_skipped = skips(lambda: einsum(equation, table, other, out=torch.full(want.shape, NAN)))
    same(got, want)
    assert has_skipped and not got[got == 0].signbit().any()


def test_the_gradient_is_dense():
    table, other = (x.requires_grad_() for x in operands("ok,kn->on"))
    cotangent = whole(403, 1013)
    gradients = lambda result: torch.autograd.grad(result, (table, other), cotangent)
    same(gradients(einsum("ok,kn->on", table, other)), gradients(table @ other))


def test_a_memory_limit_turns_it_off():
    table, other = operands("ok,kn->on")
    assert not skips(lambda: einsum("ok,kn->on", table, other, memory_limit="8MiB"))[1]

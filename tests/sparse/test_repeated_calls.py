"""A repeated sparse call takes a shortcut, which has to notice whatever has changed."""

import gc
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.overrides import TorchFunctionMode

from common import each, falls_back
from fasteinsum import EinsumError, cache_clear, einsum, one_hot
from helpers import MM, same, whole

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
MATRIX, TABLE = whole(6, 5), whole(5, 3)
OPERANDS = {
    "csr": lambda: (MATRIX.to_sparse_csr(), TABLE),
    "coo": lambda: (MATRIX.to_sparse(), TABLE),
    "scipy": lambda: (sp.csr_array(MATRIX.numpy()), TABLE.numpy()),
    "one-hot": lambda: (one_hot(torch.arange(6) % 5, 5), TABLE),
}


@each("make", OPERANDS.values(), ids=OPERANDS)
def test_the_second_call_skips_the_checks(make, monkeypatch):
    options = [{}, {"semiring": "max_plus"}, {"semiring": "min_plus"}]
    firsts = []
    for given in options:
        cache_clear()
        firsts.append(einsum(MM, *make(), **given))
    for given in options:
        einsum(MM, *make(), **given)
    monkeypatch.setattr("fasteinsum._einsum.contract", None)
    for given, first in zip(options, firsts):
        assert (einsum(MM, *make(), **given) == first).all()


@each("semiring", [None, "max_plus"])
@each("make", OPERANDS.values(), ids=OPERANDS)
def test_a_second_call_gives_the_same_kind_of_scalar(make, semiring, monkeypatch):
    options = {"semiring": semiring} if semiring else {}
    cache_clear()
    first = einsum("ij,jk->", *make(), **options)
    monkeypatch.setattr("fasteinsum._einsum.contract", None)
    second = einsum("ij,jk->", *make(), **options)
    assert type(second) is type(first) and second.shape == () and second == first


def test_other_options_beside_a_semiring_are_heeded_and_not_kept():
    matrix, table = OPERANDS["csr"]()
    want = einsum(MM, matrix, table, semiring="max_plus")
    out = torch.empty_like(want)
    assert einsum(MM, matrix, table, semiring="max_plus", out=out) is out
    assert einsum(MM, matrix, table, semiring="max_plus", out_dtype=torch.float64).dtype == torch.float64
    same(einsum(MM, matrix, table, semiring="max_plus"), want)


def test_repeated_entries_add_up_in_a_second_call_under_a_semiring():
    for columns, want in ([0, 1], 3), ([0, 0], 5), ([1, 0], 3):
        matrix = sp.csr_array(([2.0, 3.0], columns, [0, 2]), (1, 2))
        assert einsum("ij,j->i", matrix, np.zeros(2), semiring="max_plus").tolist() == [want]


@each("options", [{}, {"semiring": "max_plus"}])
def test_a_remembered_call_keeps_no_operand_alive(options):
    cache_clear()
    table = TABLE.clone()
    alive = weakref.ref(table)
    einsum(MM, MATRIX.to_sparse_csr(), table, **options)
    del table
    gc.collect()
    assert alive() is None


def _shortcut_alone(monkeypatch, *operands):
    einsum(MM, *operands)
    monkeypatch.setattr("fasteinsum._einsum.contract", None)


@each("entries", [0, 1, 9])
def test_coordinates_with_any_strides_and_offset(entries, monkeypatch):
    pairs = torch.stack([torch.arange(12) % 6, torch.arange(12) % 5], 1)[2 : 2 + entries]
    _shortcut_alone(monkeypatch, *OPERANDS["coo"]())
    for at in pairs.T, pairs.T.contiguous():
        matrix = torch.sparse_coo_tensor(at, whole(entries, 2)[:, 1], (6, 5))
        same(einsum(MM, matrix, TABLE), matrix.to_dense() @ TABLE)


@each("layout", ["csr", "coo"])
def test_backward_notices_a_change_after_a_repeated_call(layout, monkeypatch):
    matrix, table = OPERANDS[layout]()[0], TABLE.clone().requires_grad_()
    _shortcut_alone(monkeypatch, matrix, table)
    same(torch.autograd.grad(einsum(MM, matrix, table).sum(), table)[0], MATRIX.sum(0)[:, None].expand(5, 3))
    result = einsum(MM, matrix, table)
    matrix.values().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_detached_matrix_passes_no_gradient_to_its_values(monkeypatch):
    rows = MATRIX.to_sparse_csr()
    values = rows.values().clone().requires_grad_()
    matrix = torch.sparse_csr_tensor(rows.crow_indices(), rows.col_indices(), values, (6, 5)).detach()
    _shortcut_alone(monkeypatch, matrix, TABLE)
    assert not einsum(MM, matrix, TABLE).requires_grad


@each("layout", ["csr", "coo"])
def test_a_matrix_from_inference_mode(layout, monkeypatch):
    with torch.inference_mode():
        matrix, table = OPERANDS[layout]()
        _shortcut_alone(monkeypatch, matrix, table)
        same(einsum(MM, matrix, table), MATRIX @ TABLE)
    same(einsum(MM, matrix, table), MATRIX @ TABLE)


@falls_back
def test_a_wrapper_is_not_taken_for_the_sparse_tensor_inside():
    matrix, table = OPERANDS["coo"]()
    einsum(MM, matrix, table)
    with pytest.raises(NotImplementedError):  # torch's own, as on a first call
        einsum(MM, torch._to_functional_tensor(matrix), table)


def _with_spare_room(matrix):
    matrix.data, matrix.indices = (
        np.append(matrix.data, matrix.data[:1]),
        np.append(matrix.indices, np.int32(0)),
    )


def _with_short_indices(matrix):
    matrix.indices = matrix.indices.astype("i2")


def _byte_swapped(matrix):
    matrix.data = matrix.data.astype(matrix.dtype.newbyteorder())


@each("change", [_with_spare_room, _with_short_indices, _byte_swapped])
def test_arrays_that_need_mending(change):
    matrix, table = OPERANDS["scipy"]()
    want = einsum(MM, matrix, table)
    change(matrix)
    np.testing.assert_array_equal(einsum(MM, matrix, table), want)


def test_a_fault_is_named_as_on_the_first_call():
    matrix, table = OPERANDS["scipy"]()
    einsum(MM, matrix, table)
    matrix.indices[0] = 5
    with pytest.raises(EinsumError, match="out of range") as repeated:
        einsum(MM, matrix, table)
    cache_clear()
    with pytest.raises(EinsumError) as first:
        einsum(MM, matrix, table)
    assert str(repeated.value) == str(first.value)


def test_indices_of_the_other_library():
    einsum(MM, *OPERANDS["one-hot"]())
    with pytest.raises(TypeError, match="among"):
        einsum(MM, one_hot(np.arange(6) % 5, 5), TABLE)


def test_tensors_of_one_shape_with_other_sparse_axes():
    stack, equation = whole(4, 6, 5), "bij,jk->bik"
    for given in 2 * [stack.to_sparse(axes) for axes in (3, 2, 1)]:
        same(einsum(equation, given, TABLE, dense=True), stack @ TABLE)
        same(einsum(equation, given, TABLE).to_dense(), stack @ TABLE)


@each("semiring", ["max_plus", "log"])
def test_other_sparse_axes_with_gradients_in_a_semiring(semiring):
    matrix, vector = torch.rand(3, 3) + 1, torch.rand(3, requires_grad=True)
    want = einsum("ij,j->i", matrix, vector, semiring=semiring)
    for axes in 2, 1, 2:
        got = einsum("ij,j->i", matrix.to_sparse(axes), vector, semiring=semiring)
        torch.testing.assert_close(got.to_dense(), want)


@falls_back
def test_a_mode_is_asked_nothing_about_dense_operands():
    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen = []
    einsum(MM, *OPERANDS["csr"]())
    with Spy():
        einsum(MM, MATRIX, TABLE)
    assert seen == [torch.einsum]

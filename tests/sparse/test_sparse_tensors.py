"""torch's sparse tensors as operands."""

import math
import random

import pytest
import torch

import fasteinsum
from common import FUZZ, SEED, each, falls_back, on_engine, python, slow, slow_cases
from fasteinsum import EinsumError, einsum
from fasteinsum._sparse.forms import form_of, prepared
from fasteinsum._torch import sparse
from helpers import MM, bf16, c128, close, f16, f32, f64, rand, same, whole

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "csc": torch.sparse_csc}
each_layout = each("layout", LAYOUTS.values(), ids=LAYOUTS)


@pytest.fixture(params=["kernels", "gathers"])
def lowering(request, switch):
    """The second is how other devices than the CPU run a pass."""
    switch(aten_on_cpu=request.param == "gathers")


def thinned(values, layout, batch=0, trailing=0):
    """Every matrix of a batch has equally many entries, as compressed layouts need."""
    shape = values.shape[: values.ndim - trailing]
    mask = torch.rand(shape[batch:]) < 0.4
    mask = torch.stack([mask.roll(n, -1) for n in range(math.prod(shape[:batch]))]).view(shape)
    nonzero = values.where(values != 0, 1) * mask.view(*shape, *[1] * trailing)
    return nonzero.to_sparse(layout=layout, dense_dim=trailing)


def assert_as_dense(equation, *operands, **options):
    with on_engine():
        got = einsum(equation, *operands, **options)
    same(got.to_dense(), einsum(equation, *(x.to_dense() for x in operands), **options))
    return got


@each_layout
@each("dtype", [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, f16, bf16, f32, c128], ids=str)
def test_every_layout_and_dtype(layout, dtype, lowering):
    a = thinned(whole(30, 20, top=1), layout).to(dtype)
    x, y = whole(20, 7, top=1).to(dtype), whole(30, 7, top=1).to(dtype)
    assert assert_as_dense(MM, a, x).layout == torch.strided
    assert assert_as_dense("ij,id,jd->ij", a, y, x).layout == layout
    assert_as_dense("ij->j", a)


@each_layout
def test_random_equations_with_batch_and_dense_axes(layout, lowering):
    count = int(150 * FUZZ)
    for seed in range(SEED * count, (SEED + 1) * count):
        rng = random.Random(seed)
        size = {letter: rng.choice([1, 2, 3, 4]) for letter in "abcde"}
        batch, trailing = rng.choice([0, 0, 1, 2]), rng.choice([0, 0, 1, 2])
        terms = [
            "".join(rng.choices("abcde", k=k))
            for k in [batch + 2 + trailing, *rng.choices(range(4), k=seed % 3)]
        ]
        present = sorted(set("".join(terms)))
        equation = ",".join(terms) + "->" + "".join(rng.sample(present, rng.randint(0, len(present))))
        dtype = rng.choice([f64, c128])
        first, *others = (whole(*[size[x] for x in term], dtype=dtype) for term in terms)
        operands = [thinned(first, layout, batch, trailing), *(x.conj() for x in others)]
        leaves = [x.detach().requires_grad_() for x in operands]
        dense = [x.detach().to_dense().requires_grad_() for x in operands]
        got, want = einsum(equation, *leaves), einsum(equation, *dense)
        same(got.detach().to_dense(), want.detach())
        cotangent = whole(*want.shape, dtype=dtype)
        mask = operands[0].to_dense() != 0
        ours, theirs = (
            torch.autograd.grad(
                got,
                leaves,
                cotangent if got.layout == torch.strided else cotangent.to_sparse(got.ndim - got.dense_dim()),
            ),
            torch.autograd.grad(want, dense, cotangent),
        )
        assert ours[0].layout == layout
        same([x.to_dense() for x in ours], [theirs[0] * mask, *theirs[1:]])


@each("equation", [MM, "ij,ik->jk", "ij,ik,jk->ij", "ij,ik,jk,jh->ih", "ii,ik->k"])
@each("dtype", [f64, *slow_cases(c128)], ids=str)
def test_gradients_to_second_order(equation, dtype, lowering):
    pattern = thinned(rand(5, 5), torch.sparse_csr).to(dtype)
    stored, values = sparse.SPARSE_TENSORS.read(pattern, False)

    def call(values, *others):
        result = einsum(equation, sparse.SPARSE_TENSORS.build(pattern, stored, values, (5, 5)), *others)
        return result if result.layout == torch.strided else sparse.SPARSE_TENSORS.read(result, False)[1]

    inputs = [
        values.clone().requires_grad_(),
        *(rand(5, 3, dtype=dtype, grad=True) for _ in range(equation.count(","))),
    ]
    assert torch.autograd.gradcheck(call, inputs) and torch.autograd.gradgradcheck(call, inputs)


def test_second_derivatives_through_torchs_own_constructor():
    at = torch.tensor([[0, 2, 2, 0, 1], [1, 0, 2, 1, 1]])
    call = lambda values, x: einsum(MM, torch.sparse_coo_tensor(at, values, (3, 3)), x)
    inputs = rand(5, grad=True), rand(3, 2, grad=True)
    assert torch.autograd.gradcheck(call, inputs) and torch.autograd.gradgradcheck(call, inputs)


@each("use", ["values", "dense", "again"])
def test_a_sparse_result_passes_gradients_on(use):
    at = torch.tensor([[0, 2, 2, 0, 1], [1, 0, 2, 1, 1]])
    a, x = torch.sparse_coo_tensor(at, rand(5), (3, 3)), rand(3, 2, grad=True)
    uses = {
        "values": lambda s: s.coalesce().values(),
        "dense": torch.Tensor.to_dense,
        "again": lambda s: einsum(MM, s, x),
    }
    assert torch.autograd.gradcheck(lambda x: uses[use](einsum("ij,id,jd->ij", a, x, x)), x)


def test_gradients_make_no_dense_matrix():
    size = 1_000_000
    at, values = torch.randint(size, (2, 5000)), rand(5000, grad=True)
    x, cotangent = rand(2, size, 2)
    einsum(MM, torch.sparse_coo_tensor(at, values, (size, size)), x).backward(cotangent)
    close(values.grad, (cotangent[at[0]] * x[at[1]]).sum(1))


def test_a_change_before_backward_is_noticed():
    a, x = thinned(rand(4, 4), torch.sparse_csr), rand(4, 3, grad=True)
    result = einsum(MM, a, x)
    a.values().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


@each("semiring", ["log", "max_plus", "min_plus"])
def test_gradients_under_a_semiring(semiring):
    a, x = thinned(rand(6, 7), torch.sparse_coo).requires_grad_(), rand(7, 3, grad=True)
    none = math.inf if semiring == "min_plus" else -math.inf
    dense = a.detach().to_dense().where(a.detach().to_dense() != 0, none).requires_grad_()
    got, want = einsum(MM, a, x, semiring=semiring), einsum(MM, dense, x, semiring=semiring)
    close(got, want)
    ours, theirs = (
        torch.autograd.grad(y, (leaf, x), torch.ones_like(y)) for y, leaf in [(got, a), (want, dense)]
    )
    close([ours[0].to_dense(), ours[1]], list(theirs))


def test_indices_with_strides_and_of_32_bits(lowering):
    at = torch.tensor([[0, 1], [1, 0], [2, 2]]).T
    assert_as_dense(MM, torch.sparse_coo_tensor(at, whole(3), (3, 3), is_coalesced=True), whole(3, 4))
    pointers, columns = (
        torch.tensor([0, 2, 2, 3], dtype=torch.int32),
        torch.tensor([0, 2, 1], dtype=torch.int32),
    )
    assert_as_dense(MM, torch.sparse_csr_tensor(pointers, columns, whole(3), (3, 3)), whole(3, 4))


@each("learns", [False, True])
@each("index", [-1, 3, 2**40])
def test_an_index_out_of_range_is_refused(index, learns, lowering):
    a = torch.sparse_coo_tensor([[0, 1], [1, index]], whole(2), (3, 3), check_invariants=False)
    with pytest.raises(EinsumError, match="out of range"):
        einsum(MM, a.requires_grad_(learns), whole(3, 4))


def test_what_does_not_work_is_refused_by_name():
    a = torch.eye(4).to_sparse()
    with pytest.raises(EinsumError, match="sparse_bsr"):
        einsum("ij->i", torch.eye(4).to_sparse_bsr((2, 2)))
    with pytest.raises(EinsumError, match="sparse times sparse"):
        einsum("ij,kl->ijkl", a, a)
    same(einsum(MM, a, a).to_dense(), torch.eye(4))


@falls_back
def test_under_the_patch_torch_gets_them():
    with fasteinsum.patch():
        assert torch.einsum("ij->i", torch.eye(3).to_sparse()).is_sparse


def test_a_profile_shows_the_call_and_its_backward():
    a, x = thinned(rand(9, 9), torch.sparse_csr), rand(9, 4, grad=True)
    with fasteinsum.profile(compare=True) as profile:
        einsum(MM, a, x).sum().backward()
    (record,) = profile.records
    assert (record.kernel, record.shapes, record.backward_count) == ("indexed", ((9, 9), (9, 4)), 1)


@slow
def test_in_a_compiled_function():
    a, x = thinned(rand(9, 9), torch.sparse_csr), rand(9, 4)
    close(torch.compile(lambda x: einsum(MM, a, x * 2) + 1, backend="eager")(x), a @ (x * 2) + 1)


@slow
def test_explain():
    words = "-m", "fasteinsum", "explain", "ijk,jr,kr->ir", "90000x90000x90000", "90000x16", "90000x16"
    report = python(*words, "--sparse", "0=50000").stdout
    assert "indexed" in report and "2.40 M FLOPs" in report


@each("equation", [MM, "ij,ik->jk", "ij,ik,jk->ij", "ij,jk,hk->ih"])
def test_a_pass_and_its_gradients_on_a_device(equation, device):
    """From the entries alone, since a simulated device has no sparse tensors."""
    a, others = thinned(whole(9, 9), torch.sparse_csr), [whole(9, 4) for _ in range(equation.count(","))]
    outlines = tuple(map(sparse.SPARSE_TENSORS.outline, [a, *others]))
    expression = prepared(form_of(equation, outlines, "float32", None, False), (True,))
    pattern, values = sparse.SPARSE_TENSORS.read(a, False)

    def outcome(where):
        leaves = [x.to(where).clone().requires_grad_() for x in (values, *others)]
        indices = [x.to(where) for x in pattern.indices]
        result = sparse.SPARSE_TENSORS.on_engine(expression, (*leaves, *indices), {})
        return [x.cpu() for x in (result, *torch.autograd.grad(result, leaves, torch.ones_like(result)))]

    same(outcome(device), outcome("cpu"))


@each("dtype", [f32, c128], ids=str)
@each("width", [3, 16, 37, 200])
@each("layout", [torch.sparse_csr, torch.sparse_coo])
def test_rows_of_every_width_and_length(layout, width, dtype):
    dense = whole(300, 90).to(dtype) * (torch.rand(300, 90) < torch.linspace(-0.1, 0.6, 300)[:, None])
    matrix, x, y = dense.to_sparse(layout=layout), whole(300, width).to(dtype), whole(2, 90, width).to(dtype)
    for equation, *others in (
        ("ij,jd->id", y[0]),
        ("ij,bjd->bid", y),
        ("ij,id,jd->ij", x, y[0]),
        ("ij,jd,id->ij", y[1], x),
    ):
        with on_engine():
            assert einsum(equation, matrix, *others).to_dense().equal(torch.einsum(equation, dense, *others))

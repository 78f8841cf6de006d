"""Random sparse calls give the dense answer, to second order, and leave their operands as they were."""

import random

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from common import FUZZ, SEED, each, falls_back, on_engine
from fasteinsum import EinsumError, einsum
from fasteinsum._torch.joins import join
from helpers import bf16, c128, f32, f64, jit, oracle, same, whole

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
PAIRS = ["ab,bc->ac", "ab,cb->ac", "ba,bc->ca", "ab,ab->ab", "a,a->a", "abc,abc->abc", "ab,ac,bc->ab"]


def draw_equation(rng):
    size = {letter: rng.choice([1, 2, 3, 4]) for letter in "abcd"}
    terms = ["".join(rng.choices("abcd", k=rng.randint(1, 3))) for _ in range(rng.randint(1, 3))]
    present = sorted(set("".join(terms)))
    equation = ",".join(terms) + "->" + "".join(rng.sample(present, rng.randint(0, len(present))))
    equation = rng.choice(PAIRS) if rng.random() < 0.3 else equation
    return equation, [[size[letter] for letter in term] for term in equation.split("->")[0].split(",")]


def draw_places(rng, shape):
    """Unsorted, and often repeated."""
    return [[rng.randrange(size) for _ in range(count)] for count in [rng.randint(0, 9)] for size in shape]


class Operand:
    """Stored values that learn, and the two ways to make a tensor of them."""

    def __init__(self, rng, shape, dtype, is_sparse, device):
        self.shape, self.is_sparse = shape, is_sparse
        self.at = torch.tensor(draw_places(rng, shape), dtype=torch.int64, device=device)
        self.is_coalesced = rng.random() < 0.3
        self.values = whole(*(self.at.shape[1:] if is_sparse else shape), dtype=dtype, top=2).to(device)
        self.values.requires_grad_(dtype in (f64, c128) and rng.random() < 0.6)
        # torch's conversions have no complex gradients.
        may_compress = len(shape) == 2 and not (self.values.requires_grad and dtype.is_complex)
        self.layout = rng.choice([torch.sparse_coo] + [torch.sparse_csr, torch.sparse_csc] * may_compress)

    def sparse(self):
        if not self.is_sparse:
            return self.values
        listed = torch.sparse_coo_tensor(self.at, self.values, self.shape, check_invariants=True)
        if self.layout != torch.sparse_coo:
            return listed.coalesce().to_sparse(layout=self.layout)
        return listed.coalesce() if self.is_coalesced else listed

    def dense(self):
        if not self.is_sparse:
            return self.values
        return self.values.new_zeros(self.shape).index_put(tuple(self.at), self.values, accumulate=True)


def stored(x):
    if x.layout == torch.strided:
        return [x.detach().clone()]
    if x.is_sparse:
        return [x._indices().clone(), x._values().detach().clone()]
    by_rows = x.detach() if x.layout == torch.sparse_csr else x.detach().t()
    return [part.clone() for part in (by_rows.crow_indices(), by_rows.col_indices(), by_rows.values())]


def total(x):
    """Through our own sum, so that the cotangent is sparse."""
    return x.sum() if x.layout == torch.strided else einsum("...->", x)


LOSSES = {
    "once": lambda y, w: einsum("...,...->", y, w) ** 2,
    "twice": lambda y, w: einsum("...,...->", y, w) * total(y),
    "squared": lambda y, w: total(einsum("...,...->...", y, y)),
    "squared by torch": lambda y, w: (y * y).sum(),
}


def derivatives(loss, leaves, order):
    found = []
    for _ in range(order):
        zeros = [torch.zeros_like(leaf) for leaf in leaves]
        options = dict(create_graph=True, materialize_grads=True)
        found.append(torch.autograd.grad(loss.real, leaves, **options) if loss.requires_grad else zeros)
        loss = sum(
            (g * torch.arange(1, g.numel() + 1, device=g.device).view(g.shape)).sum() for g in found[-1]
        )
    return [[g.detach() for g in gradients] for gradients in found]


def check_tensors(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    equation, shapes = draw_equation(rng)
    dtype = rng.choice([f64, f64, f64, c128, c128, f32, torch.int64 if device == "cpu" else f32])
    operands = [
        Operand(rng, shape, dtype, n == 0 or rng.random() < 0.5, device) for n, shape in enumerate(shapes)
    ]
    tensors = [x.sparse() for x in operands]
    before = list(map(stored, tensors))
    try:
        got = einsum(equation, *tensors)
    except EinsumError as refusal:
        assert "sparse times sparse" in str(refusal)
        return False
    want = oracle(equation, *(x.dense() for x in operands))
    same(got.detach().to_dense(), want.detach())
    if leaves := [x.values for x in operands if x.values.requires_grad]:
        name, weights = rng.choice(list(LOSSES)), whole(*want.shape, dtype=dtype).to(device)
        name = (
            "squared"
            if name == "squared by torch" and got.layout in (torch.sparse_csc, torch.sparse_csr)
            else name
        )
        order = 1 if name == "squared by torch" else 2
        same(*(derivatives(LOSSES[name](y, weights), leaves, order) for y in (got, want)))
    same(list(map(stored, tensors)), before)
    return True


@falls_back  # on a GPU, for gradients
def test_tensors(device, pytestconfig):
    if pytestconfig.getoption("--simulate"):
        pytest.skip("a simulated device has no sparse tensors")
    count, answered = int(600 * FUZZ), 0
    with on_engine(4 * count):
        for seed in range(SEED * count, (SEED + 1) * count):
            try:
                answered += check_tensors(seed, device)
            except Exception as failure:
                raise AssertionError(f"seed {seed}") from failure
    assert answered > 0.7 * count


def parts_of(x):
    return [
        np.array(getattr(x, name)) for name in ("data", "coords", "indices", "indptr") if hasattr(x, name)
    ]


def draw_array(rng, shape, dtype):
    at = np.array(draw_places(rng, shape), int)
    values = np.array([rng.randint(1, 3) for _ in at[0]], dtype)
    if len(shape) > 2 or rng.random() < 0.4:
        return sp.coo_array((values, tuple(at)), shape)
    # With its repeats, which a conversion would add up.
    rows = at[0] if len(shape) == 2 else np.zeros_like(at[0])
    order, pointers = np.argsort(rows, kind="stable"), np.cumsum([0, *np.bincount(rows, minlength=shape[0])])
    matrix = sp.csr_array(
        (values[order], at[-1][order], pointers if len(shape) == 2 else pointers[:2]), shape
    )
    return matrix.copy().asformat(rng.choice(["csr", "csr", "csc", "bsr"])) if len(shape) == 2 else matrix


def test_scipys_arrays():
    count, answered = int(1000 * FUZZ), 0
    for seed in range(SEED * count, (SEED + 1) * count):
        rng = random.Random(seed)
        equation, shapes = draw_equation(rng)
        operands = [draw_array(rng, shape, rng.choice(["f8", "f8", "f4", "c16", "i8"])) for shape in shapes]
        dense = [x.copy().toarray() for x in operands]
        operands[1:] = [rng.choice(pair) for pair in zip(operands[1:], dense[1:])]
        before = [parts_of(x) for x in operands if sp.issparse(x)]
        try:
            got = einsum(equation, *operands)
        except EinsumError as refusal:
            assert "sparse times sparse" in str(refusal), seed
            continue
        answered += 1
        got = got.toarray() if sp.issparse(got) else got
        np.testing.assert_array_equal(got, np.einsum(equation, *dense), f"seed {seed}", strict=True)
        np.testing.assert_equal([parts_of(x) for x in operands if sp.issparse(x)], before, f"seed {seed}")
    assert answered > 0.7 * count


@each(
    "dtype, small, large", [(f32, 1e-30, 1e20), (f32, 1e30, 1e-25), (bf16, 1e-30, 1e20), (f64, 1e-300, 1e200)]
)
@each("as_arrays", [False, True])
def test_our_order_stays_in_range(dtype, small, large, as_arrays):
    graph = (torch.rand(300, 300, dtype=f64).lt(0.3).double() * small).to(dtype)
    x, w = torch.full((300, 64), large, dtype=dtype), torch.full((64, 2), large, dtype=dtype)
    want = (graph.double() @ x.double() @ w.double()).to(dtype)
    if as_arrays and dtype != bf16:
        got = torch.from_numpy(einsum("ij,jd,de->ie", sp.csr_array(graph.numpy()), x.numpy(), w.numpy()))
    else:
        got = einsum("ij,jd,de->ie", graph.to_sparse_csr(), x, w)
    assert want.isfinite().all() and want.all()
    torch.testing.assert_close(got, want, rtol=1e-2 if dtype == bf16 else 1e-5, atol=0)


@each("small, large", [(1e-30, 1e20), (1e30, 1e-25)])
@each("place", range(3))
def test_a_single_pass_stays_in_range(small, large, place):
    sizes = [small if n == place else large for n in range(3)]
    graph, x, y = (
        torch.eye(3000).to_sparse_csr() * sizes[0],
        *(torch.full((3000, 64), size) for size in sizes[1:]),
    )
    for _ in range(2):  # the second call finds a shortcut
        got = einsum("ij,id,jd->ij", graph, x, y).values()
        torch.testing.assert_close(got, torch.full((3000,), 64 * small * large * large), rtol=1e-5, atol=0)


@each("equation", ["ij,i,j->", "ij,jk,kl->il", "ij,jk,ki->"])
@each("scale", [1, 1e100])
def test_operands_may_span_the_whole_range(equation, scale):
    x = np.linspace(0, 25, 40)
    kernel = np.exp(-((x[:, None] - x) ** 2))
    others = [
        scale * (kernel if len(term) == 2 else kernel[0]) for term in equation.split("-")[0].split(",")[1:]
    ]
    got = einsum(equation, sp.csr_array(kernel), *others)
    np.testing.assert_allclose(got, np.einsum(equation, kernel, *others), rtol=1e-12, atol=1e-280)


def test_a_second_run_keeps_the_memory_limit():
    graph, w = sp.eye_array(3, 100_000, dtype="f4", format="csr"), np.full((8, 8), 1e25, "f4")
    table = np.ones((100_000, 8), "f4")
    table[5, 5] = 1e-44  # which no entry reads
    call = lambda: einsum("ij,jd,de->ie", graph * np.float32(1e-20), table, w, memory_limit="1MiB")
    np.testing.assert_allclose(call(), np.full((3, 8), 8e5), rtol=1e-5)
    table[:] = 1e-30
    with pytest.raises(EinsumError, match="memory_limit"):
        call()


@falls_back
def test_modes_keep_the_range_and_the_checks():
    x, w = torch.full((300, 64), 1e20), torch.full((64, 1), 1e20)
    graph = (torch.ones(300, 300) * 1e-30).to_sparse()
    call = lambda x: einsum("ij,jd,de->ie", graph, x, w)
    want = torch.full((300, 1), 300 * 64 * 1e10)
    torch.testing.assert_close(make_fx(call)(x)(x), want, rtol=1e-4, atol=0)
    wrong = torch.sparse_coo_tensor([[0, -1]], [1.0, 2.0], [2], check_invariants=False)
    with FlopCounterMode(display=False):
        torch.testing.assert_close(call(x), want, rtol=1e-4, atol=0)
        with pytest.raises(EinsumError, match="out of range"):
            einsum("i,i->", wrong, torch.ones(2))


@each("layout", [torch.sparse_csr, torch.sparse_csc])
@each("size, density", [(30, 0), (30, 0.2), (300, 0.03)])
def test_a_compressed_product_is_in_order(layout, size, density):
    links = (torch.rand(size, size) < density).float()
    graph = links.to_sparse(layout=layout)
    paths = einsum("ij,jk->ik", graph, graph)
    torch.sparse_csr_tensor(
        paths.crow_indices(), paths.col_indices(), paths.values(), links.shape, check_invariants=True
    )
    same(paths.to_dense(), links @ links)
    torchs_own = links.to_sparse_csr() @ links.to_sparse_csr()  # which may be out of order
    same(einsum("ij,ij->ij", torchs_own, graph).to_dense(), links @ links * links)


def test_places_past_the_range_of_one_index():
    at = torch.tensor([[0, 2**40, 2**40], [2**40, 0, 5]])
    places, values = join(
        (at, torch.tensor([1, 2, 3])), (at[:, 1:], torch.tensor([5, 7])), (2**41, 2**41), True
    )
    assert (places.tolist(), values.tolist()) == (at[:, 1:].tolist(), [10, 21])


@each("equation", ["ij,jk->ik", "ji,jk->ik", "ij,ij->ij"])
def test_repeats_add_up_in_their_own_dtype(equation):
    twice = sp.csr_array((np.array([True, True]), [0, 0], [0, 2]), (1, 1))
    assert einsum(equation, twice, sp.csr_array([[5]])).toarray().tolist() == [[5]]


@each("equation", ["ij,jk->ik", "ji,jk->ik", "ij,ij->ij"])
def test_two_dictionaries_of_keys(equation):
    dense = np.array([[1.0, 2.0], [0.0, 3.0]])
    keys = pytest.importorskip("sparse").DOK.from_numpy(dense)
    np.testing.assert_array_equal(einsum(equation, keys, keys).todense(), np.einsum(equation, dense, dense))


@each("density", [0.1, 0.6])
@each("equation", ["ij,jk->ik", "ij,jk,kl->il"])
def test_autocast_lowers_nothing(equation, density):
    graph = torch.randn(64, 64) * (torch.rand(64, 64) < density)
    others = list(torch.randn(equation.count(","), 64, 64))
    with torch.autocast("cpu"):
        got = einsum(equation, graph.to_sparse(), *others)
    torch.testing.assert_close(got, oracle(equation, graph, *others), rtol=0, atol=1e-3)


@each("equation", ["ij,ij->", "ij,il->", "ij,il->j"])
def test_autocast_lowers_no_join_of_dense_axes(equation):
    left, right = torch.randn(2, 6, 4)
    with torch.autocast("cpu"):
        got = einsum(equation, left.to_sparse(1), right.to_sparse(1))
    torch.testing.assert_close(got, oracle(equation, left, right))


@falls_back
@each("equation", ["ij,jk->ik", "ij,jk,jk->ik", "ij,ik,jk->i"])
def test_a_traced_graph_follows_its_input(equation):
    graph, x = whole(40, 40).to_sparse(), whole(40, 32)
    call = lambda x: einsum(equation, graph, *[x] * equation.count(","))
    call(x)  # which leaves a shortcut
    same(make_fx(call)(x)(x + 1), call(x + 1))
    with pytest.raises(EinsumError, match="jit.trace"):
        jit.trace(call, x)


@each("dtype", ["float32", "int64", "bool"])
def test_a_table_of_another_dtype_beside_two_sparse_operands(dtype):
    matrix, vector = sp.csr_array(np.ones((2, 20))), sp.csr_array((np.arange(20) < 2) * 1.0)
    assert einsum("ij,j,ji->", matrix, vector, np.ones((20, 2), dtype)) == 4


@each("width", [(), (8,), (24,), (64,)])
def test_one_long_row_among_many_rounds_little(width):
    count = 200_000
    hub = sp.csr_array(
        (np.full(count, 0.1, "f4"), np.arange(count) % 50, [0] + [count] * 5000), (5000, 50_000)
    )
    got = einsum("ij,j...->i...", hub, np.ones((50_000, *width), "f4"))
    np.testing.assert_allclose(got[0], count / 10, rtol=2e-5)


def test_no_operand_is_written_out_for_another():
    size, at = 10_000, np.arange(100) * 100
    cube = sp.coo_array((np.ones(100), (at, at, at % 7)), (size, size, 7))
    mask = sp.coo_array((np.ones(100), (at, at)), (size, size))
    assert einsum("ijk,k,ij->ij", cube, np.ones(7), mask).nnz == 100
    with pytest.raises(EinsumError, match="sparse times sparse"):
        einsum("ijk,k,ij->ij", cube, np.ones(7), mask, memory_limit="1GiB")


@each("dtype", [bf16, torch.float16])
def test_learnt_repeats_add_up_in_float32(dtype):
    values = torch.ones(3000, dtype=dtype)
    call = lambda: einsum(
        "i->", torch.sparse_coo_tensor(torch.zeros(1, 3000, dtype=torch.int64), values, [2])
    )
    want = call()
    values.requires_grad_()
    assert call() == want == torch.tensor(3000, dtype=dtype)


def test_a_product_takes_no_memory_for_empty_rows():
    size, at = 3 * 10**9, torch.tensor([[5, 7], [7, 9]])
    a = torch.sparse_coo_tensor(at, torch.tensor([2.0, 3.0]), (size, size))
    product = einsum("ij,jk->ik", a, a)
    assert (product.indices().tolist(), product.values().tolist()) == ([[5], [9]], [6])


def test_a_product_of_diagonals_may_be_empty():
    a = sp.dia_array(np.array([[0.0, 1], [0, 0]]))
    assert einsum("ij,jk->ik", a, a).nnz == 0


@each("as_arrays", [False, "coo", "csr", "csc"])
def test_repeats_add_up_before_they_meet_an_infinity(as_arrays):
    places, values, vector = [[0, 0, 1], [1, 1, 0]], [2.0, -1.0, 3.0], [1.0, np.inf]
    if as_arrays:
        given = {
            "coo": (values, places),
            "csr": (values, [1, 1, 0], [0, 2, 3]),
            "csc": (values[::-1], [1, 0, 0], [0, 1, 3]),
        }
        operands = getattr(sp, f"{as_arrays}_array")(given[as_arrays]), np.array(vector)
    else:
        operands = torch.sparse_coo_tensor(places, values, check_invariants=True), torch.tensor(vector)
    for options in ({}, {}, {"alpha": 1.0}):  # the second call takes a shortcut
        assert einsum("ij,j->i", *operands, **options).tolist() == [np.inf, 3]
        scaled = einsum("ij,j->ij", *operands, **options)
        assert (scaled.toarray() if as_arrays else scaled.to_dense()).tolist() == [[0, np.inf], [3, 0]]


@each("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_product_of_wide_matrices_on_several_threads(layout, monkeypatch):
    monkeypatch.setattr("fasteinsum._torch.sparse.join", None)
    rng = np.random.default_rng(0)
    a, b = (sp.random_array(shape, density=2e-3, rng=rng) for shape in ((3000, 2000), (2000, 9000)))
    left, right = (
        torch.sparse_coo_tensor(np.stack(x.coords), x.data, x.shape, check_invariants=True)
        .coalesce()
        .requires_grad_()
        for x in (a, b)
    )
    got = einsum("ij,jk->ik", left if layout == torch.sparse_coo else left.to_sparse(layout=layout), right)
    want = (a @ b).tocsr().sorted_indices()
    columns = got.indices()[1] if got.is_sparse else got.col_indices()
    assert np.array_equal(columns, want.indices)
    np.testing.assert_allclose(got.values().detach(), want.data)
    (gradient,) = torch.autograd.grad(got.values().sum(), right)
    np.testing.assert_allclose(gradient.values(), a.sum(0)[gradient.indices()[0]])


@each("dtype, sizes", [(torch.int8, (100, 100, 1)), (f32, (1e30, 1e30, 1e-30)), (f32, (1e-30, 1e-30, 1e30))])
def test_a_scaled_product_keeps_its_dtype_and_its_range(dtype, sizes):
    left, weights = (torch.eye(3) * sizes[0]).to(dtype), torch.full((3,), sizes[1], dtype=dtype)
    got = einsum("ij,j,jk->ik", left.to_sparse(), weights, (torch.eye(3) * sizes[2]).to_sparse())
    torch.testing.assert_close(got.to_dense(), torch.eye(3) * np.prod(sizes), rtol=1e-5, atol=0)


@each(
    "values, equation, alpha",
    [([True, True], "i->i", 2), ([3e38, -1e38], "i,i->", 1)],
    ids=["bool", "overflow"],
)
def test_repeats_add_up_before_any_factor(values, equation, alpha):
    operand, others = torch.sparse_coo_tensor([[0, 0]], values, check_invariants=True), [torch.tensor([1.5])]
    got, want = (
        einsum(equation, x, *others[: equation.count(",")], alpha=alpha)
        for x in (operand, operand.to_dense())
    )
    same(got.to_dense(), want)


@each("dtype, factor, alpha", [(torch.float16, 300, 1), (f32, 1e20, 1e20)])
def test_repeats_add_up_before_the_result_is_scaled_or_narrowed(dtype, factor, alpha):
    values = torch.tensor([300, -300], dtype=dtype)
    operand = torch.sparse_coo_tensor([[0, 0]], values, check_invariants=True)
    got = einsum("i,i->i", operand, torch.tensor([factor], dtype=dtype), alpha=alpha)
    assert got.to_dense().tolist() == [0]


@falls_back
@each("equation, semiring", [("ij,jk->ik", "max_plus"), ("ij,ij->ij", None)])
def test_a_graph_that_was_traced_without_repeats_adds_them_up(equation, semiring):
    repeated, x = (
        torch.sparse_coo_tensor([[0, 0], [0, 0]], [1.0, 2], (2, 2), check_invariants=True),
        torch.ones(2, 2),
    )
    call = lambda graph: einsum(equation, graph, x, semiring=semiring)
    got = make_fx(call)(torch.eye(2).to_sparse())(repeated)
    assert (got.coalesce().values() if got.is_sparse else got).flatten()[0] == (4 if semiring else 3)


@falls_back
@each("equation", ["ii,ij->j", "ij,jk->ikj", "bij,jk->bik", "ij,jk->ik"])
def test_export_refuses_what_needs_the_count_of_entries(equation):
    class Model(torch.nn.Module):
        def forward(self, graph):
            return einsum(equation, graph, graph if equation == "ij,jk->ik" else torch.ones(3, 3))

    graph = torch.ones((2, 3, 3) if "b" in equation else (3, 3)).to_sparse_csr()
    with pytest.raises(EinsumError, match="cannot be exported"):
        torch.export.export(Model(), (graph,), strict=False)


@each("kind", [sp.coo_array, sp.csr_array])
@each("scale", [1e30, 1e-30])
def test_a_scaled_product_of_arrays_keeps_its_range(kind, scale):
    one = np.eye(3, dtype="f4")
    got = einsum("ij,j,jk->ik", kind(one * scale), np.full(3, scale, "f4"), kind(one / scale))
    np.testing.assert_allclose(got.toarray(), one * scale, rtol=1e-5)


@each("count", [1, 2, 3])
@each("width", [5, 64, 100, 300])
def test_a_transposed_matrix_scatters_wide_rows(width, count, threads):
    threads(count)
    matrix, rows = whole(3000, 2000) * (torch.rand(3000, 2000) < 0.002), whole(3000, width)
    same(einsum("ij,id->jd", matrix.to_sparse_csr(), rows), matrix.T @ rows)

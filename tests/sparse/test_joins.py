"""Sparse operands that share labels."""

import itertools
import math

import pytest
import torch

from common import each
from fasteinsum import einsum
from fasteinsum._sparse import assembly, joins, matching
from fasteinsum._torch.entries import INDEXING

# The terms with a star are sparse.
EQUATIONS = [
    "*ij,j,*ij->i",
    "*ij,jk,*ik->i",
    "*ni,n,*nj->ij",
    "*ij,*jk,*ki->",
    "*ni,nd,*nj->jdi",
    "*ij,*ij,*ij->ij",
    "*ij,j,*jk->ik",
    "*ij,*jk,*ki,*ij,*jk,*ki->",
]


@pytest.fixture(autouse=True)
def _in_small_pieces(monkeypatch):
    monkeypatch.setattr(joins, "_PAIRS_IN_PIECE", 40)
    monkeypatch.setattr(joins, "_LEAST_ELEMENTS", 0)
    monkeypatch.setattr(joins, "_ELEMENTS_OF_PAIR", 0)
    monkeypatch.setattr(assembly, "_FEW_ENTRIES", 0)


def draw(marked, density):
    terms = marked.split("->")[0].split(",")
    leaves = [
        torch.randn([12] * len(term.lstrip("*")), dtype=torch.float64, requires_grad=True) for term in terms
    ]
    return (
        marked.replace("*", ""),
        leaves,
        [torch.rand(12, 12) < density if "*" in term else None for term in terms],
    )


def sparse(values, mask):
    return torch.sparse_coo_tensor(mask.nonzero().T, values[mask], mask.shape, check_invariants=True)


@each("marked", EQUATIONS)
@each("density", [0, 0.3])
def test_values_and_gradients(marked, density):
    equation, leaves, masks = draw(marked, density)
    got = einsum(equation, *(x if mask is None else sparse(x, mask) for x, mask in zip(leaves, masks)))
    want = torch.einsum(equation, *(x if mask is None else x * mask for x, mask in zip(leaves, masks)))
    assert (got.layout != torch.strided) == (got.ndim > 1)
    torch.testing.assert_close(got.to_dense(), want)
    gradients = (
        torch.autograd.grad(x.to_dense().square().sum(), leaves, materialize_grads=True) for x in (got, want)
    )
    torch.testing.assert_close(*gradients)


@each("marked", EQUATIONS)
@each("kind", ["csr", "csc", "coo"])
@each("semiring", [None, "min_plus"])
def test_scipy(marked, kind, semiring):
    scipy = pytest.importorskip("scipy.sparse")
    equation, leaves, masks = draw(marked, 0.3)
    pairs = [(x.detach(), mask) for x, mask in zip(leaves, masks)]
    arrays = [
        x.numpy() if mask is None else scipy.coo_array((x * mask).numpy()).asformat(kind) for x, mask in pairs
    ]
    want = einsum(
        equation,
        *(x if mask is None else x.where(mask, math.inf if semiring else 0) for x, mask in pairs),
        semiring=semiring,
    )
    torch.testing.assert_close(
        torch.as_tensor(einsum(equation, *arrays, semiring=semiring, dense=True)), want
    )
    if want.ndim == 2 and not semiring:
        torch.testing.assert_close(torch.as_tensor(einsum(equation, *arrays).toarray()), want)


@each("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
@each("equation", ["ij,j,ij->i", "ij,jk,ik->i", "ni,n,nj->ij"])
def test_one_leaf_used_twice(equation, layout):
    dense = (torch.randn(12, 12, dtype=torch.float64) * (torch.rand(12, 12) < 0.3)).requires_grad_()
    leaf, other = (
        dense.detach().to_sparse(layout=layout).requires_grad_(),
        torch.randn([12] * len(equation.split(",")[1])).double(),
    )
    got, want = einsum(equation, leaf, other, leaf, dense=True), torch.einsum(equation, dense, other, dense)
    torch.testing.assert_close(got, want)
    (ours,), (theirs,) = (
        torch.autograd.grad(got.square().sum(), leaf),
        torch.autograd.grad(want.square().sum(), dense),
    )
    torch.testing.assert_close(ours.to_dense(), theirs * (dense != 0))


def test_the_triangles_of_a_large_graph():
    places = torch.randint(3000, (2, 30_000))
    graph = torch.sparse_coo_tensor(places, torch.ones(30_000), (3000, 3000), check_invariants=True)
    dense = graph.to_dense()
    want = (torch.sparse.mm(graph, dense) * dense).sum().item()
    for given in graph, pytest.importorskip("scipy.sparse").csr_array(dense.numpy()):
        assert einsum("ij,jk,ik->", given, given, given) == want > 0


def test_ten_times_the_entries_take_no_more_sorts_and_no_more_pieces():
    def count(size):
        places = torch.stack([torch.arange(size).repeat(3), torch.randint(size, (3 * size,))])
        graph = torch.sparse_coo_tensor(places, torch.ones(3 * size), (size, size), check_invariants=True)
        with torch.profiler.profile() as trace:
            einsum("ij,jk,ik->i", *[graph.coalesce()] * 3)
        names = [event.name for event in trace.events()]
        return names.count("aten::argsort"), names.count("aten::repeat_interleave")

    (sorts, pieces), (later_sorts, later_pieces) = count(300), count(3000)
    assert sorts == later_sorts == 2
    assert 10 < later_pieces < 1.2 * pieces


@each("sizes", [(9, 9), (1000, 1000), (2**40, 2**40)], ids=["table", "search", "hash"])
@each("least_for_sieve", [0, 1000])
@each("scrambler", [matching._SCRAMBLER, 1], ids=["few collisions", "many"])
def test_every_way_of_matching_finds_each_pair_once(monkeypatch, sizes, least_for_sieve, scrambler):
    monkeypatch.setattr(matching, "_LEAST_KEYS_FOR_SIEVE", least_for_sieve)
    monkeypatch.setattr(matching, "_SCRAMBLER", scrambler)
    left, right = (torch.randint(9, (2, count)) * (sizes[0] // 9) for count in (200, 60))
    pieces = list(matching.SortedEntries(INDEXING, right, sizes).matches(left, 16))
    assert len(pieces) > 1
    found = torch.cat([torch.stack(piece, 1) for piece in pieces])
    assert torch.equal(found, (left[:, :, None] == right[:, None]).all(0).nonzero())


@each(
    "terms",
    [*itertools.permutations(["ij", "jk", "ki"]), *itertools.permutations(["ij", "jk", "kl", "li"])],
    ids=",".join,
)
def test_a_full_column_meets_a_full_row_last(terms, monkeypatch):
    line, zeros = torch.arange(200), torch.zeros(200, dtype=torch.int64)
    places = dict.fromkeys(terms, (line, line)) | {"ij": (line, zeros), "jk": (zeros, line)}
    operands = [
        torch.sparse_coo_tensor(torch.stack(places[x]), torch.ones(200), (200, 200), check_invariants=True)
        for x in terms
    ]
    matches, pairs = matching.SortedEntries.matches, []

    def counted(*given):
        for piece in matches(*given):
            pairs.append(len(piece[0]))
            yield piece

    monkeypatch.setattr(matching.SortedEntries, "matches", counted)
    assert einsum(",".join(terms) + "->", *operands) == 200
    assert sum(pairs) == 200 * (len(terms) - 1)


@each("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@each("equation", ["ij,jk->ik", "ij,ij->ij"])
def test_alpha_scales_a_plain_product_without_a_join(equation, layout, monkeypatch):
    monkeypatch.setattr(joins, "pieces", None)
    _, leaves, masks = draw("*ij,*jk->ik", 0.3)
    operands = [sparse(x, mask).to_sparse(layout=layout) for x, mask in zip(leaves, masks)]
    want = -2.5 * torch.einsum(equation, *(x * mask for x, mask in zip(leaves, masks)))
    got = einsum(equation, *operands, alpha=-2.5)
    assert got.layout == layout
    torch.testing.assert_close(got.to_dense(), want)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.to_dense().square().sum(), leaves) for x in (got, want))
    )
    out = torch.ones(12, 12, dtype=torch.float64)
    einsum(equation, *(x.detach() for x in operands), alpha=-2.5, beta=3, out=out)
    torch.testing.assert_close(out, want + 3)


def test_repeats_of_an_operand_used_twice_add_up_first():
    twice = torch.sparse_coo_tensor([[0, 0], [1, 1]], [1.0, 2.0], (2, 2), check_invariants=True)
    assert einsum("ij,j,ij->i", twice, torch.ones(2), twice).tolist() == [9, 0]


def test_a_join_breaks_a_compiled_graph():
    a, d = torch.eye(3).to_sparse(), torch.arange(3.0)
    assert torch.equal(torch.compile(lambda a, d: einsum("ij,j,ij->i", a, d, a), backend="eager")(a, d), d)

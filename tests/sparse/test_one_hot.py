"""one_hot operands, against the tensors that they stand for."""

import math
import pickle
import random

import numpy
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fasteinsum
from common import FUZZ, SEED, each
from fasteinsum import EinsumError, einsum, one_hot

# A term with a star is one-hot.
EQUATIONS = [
    "*en,*em,miu,ej,ijk,eu->nku", "*tke,tk,td,edf->tf", "*tke,tk,td,efd->ft", "*eai,eab,*ebj,j->i",
    "*btv,bt,vd->bd", "*ng,ni,nj->gij", "*eai,eab,*ebj->ij", "*en,*em->nm", "*en,*fm,ef->nm",
    "*en,*em,*er,md,rdf->nf", "*en->n", "*en,*fn->ef", "*en,*en,ed->nd", "*btv,vd->tdb", "*n,nd->d",
    "*en,*em,nhd,mhd->eh", "*en,ed->end", "*en,*nm,md->ed", "*eai,eabd,*ebj,j->dij", "*abcn,bd,n->cd",
    "*te,thd,ehdf->thf", "*en,*em,ed->enm", "*en->",
]  # fmt: skip


def draw(seed, dtype=torch.float64, equations=EQUATIONS, least=1):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    marked = equations[seed % len(equations)]
    terms = marked.split("->")[0].split(",")
    sizes = {label: rng.choice([least, 2, 3, 5, 17, 17]) for label in sorted(set(marked))}
    sizes |= {long: rng.choice([least, 4, 90]) for long in "et"}
    sizes |= {term[-1]: max(sizes[term[-1]], 1) for term in terms if term[0] == "*"}
    operands = []
    for term in terms:
        shape = [sizes[label] for label in term.lstrip("*")]
        if term[0] == "*":
            values = torch.randint(
                shape[-1], shape[:-1], dtype=rng.choice([torch.int64, torch.int32, torch.uint8])
            )
        else:
            values = torch.randn(shape, dtype=dtype) if dtype != torch.int64 else torch.randint(-3, 4, shape)
        if values.ndim > 1 and rng.random() < 0.3:
            values = values.mT.contiguous().mT
        operands.append(one_hot(values, shape[-1]) if term[0] == "*" else values)
    return marked.replace("*", ""), operands


def is_one_hot(x):
    return hasattr(x, "indices") and not isinstance(x, torch.Tensor)


def written_out(operands, dtype=torch.float64, one=1, zero=0):
    return [
        torch.where(functional.one_hot(x.indices.long(), x.size) == 1, one, zero).to(dtype)
        if is_one_hot(x)
        else x
        for x in operands
    ]


def as_arrays(operands):
    return [one_hot(x.indices.numpy(), x.size) if is_one_hot(x) else x.numpy() for x in operands]


def kernels_in(call):
    with fasteinsum.profile() as recorded:
        call()
    return " ".join(record.kernel for record in recorded.records)


@each("dtype", [torch.float64, torch.complex128, torch.int64])
@each("least, by_gathers", [(0, False), (1, False), (0, True)])
def test_random_calls(dtype, least, by_gathers, threads, switch):
    switch(aten_on_cpu=by_gathers)
    for seed in range(SEED * 1000, SEED * 1000 + int(5 * len(EQUATIONS) * FUZZ)):
        threads(1 + seed % 3)
        equation, operands = draw(seed, dtype, least=least)
        want = einsum(equation, *written_out(operands, dtype))
        for got in einsum(equation, *operands).to_dense(), einsum(equation, *operands, dense=True):
            torch.testing.assert_close(got.to(dtype), want, msg=f"{seed} {equation}")
        got = einsum(equation, *as_arrays(operands), dense=True)
        torch.testing.assert_close(torch.as_tensor(got).to(dtype), want, msg=f"{seed} {equation}")


@each("semiring", [None, "max_plus", "min_plus", "log"])
def test_random_derivatives(semiring):
    zero = 0 if semiring is None else math.inf if semiring == "min_plus" else -math.inf
    for seed in range(SEED * 1000, SEED * 1000 + int(3 * len(EQUATIONS) * FUZZ)):
        equation, operands = draw(seed)
        leaves = [x.requires_grad_() for x in operands if not is_one_hot(x)]
        if not leaves:
            continue

        def derivatives(given, equation=equation, leaves=leaves):
            result = einsum(equation, *given, semiring=semiring, dense=True)
            loss = result.where(result.isfinite(), 0).sin().sum()
            plain = torch.autograd.grad(loss, leaves, retain_graph=True)
            first = torch.autograd.grad(loss, leaves, create_graph=True)
            return result, plain, first, torch.autograd.grad(sum(x.square().sum() for x in first), leaves)

        want = derivatives(written_out(operands, one=float(not semiring), zero=zero))
        torch.testing.assert_close(
            derivatives(operands), want, msg=lambda why, seed=seed: f"{seed}: {why}", rtol=1e-6, atol=1e-6
        )


@each("weights", ["edf", "efd"])
@each("count", [1, 3])
def test_rows_that_pick_one_matrix_are_one_product(weights, count, threads):
    threads(count)
    choice = torch.randint(9, (1500, 2)) * (
        torch.rand(1500, 2) < 0.5
    )  # one group of several pieces, and one empty
    leaves = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(1500, 2), (1500, 40), (10, 40, 40)]
    ]
    equation, operands = f"tke,tk,td,{weights}->tf", [one_hot(choice, 10), *leaves]
    assert "products by groups" in kernels_in(lambda: einsum(equation, *operands))
    got, want = einsum(equation, *operands), torch.einsum(equation, *written_out(operands))
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), leaves) for x in (got, want)))


@each("limit, is_by_groups", [("1GiB", True), ("1MiB", False)])
def test_only_a_tight_limit_changes_the_kernels(limit, is_by_groups, threads):
    threads(2)
    operands = one_hot(torch.randint(10, (1500,)), 10), torch.randn(1500, 40), torch.randn(10, 40, 40)
    kernels = kernels_in(lambda: einsum("te,td,edf->tf", *operands, memory_limit=limit))
    assert ("products by groups" in kernels) == is_by_groups


@each("semiring", ["max_plus", "log"])
def test_gradients_in_a_semiring_heed_the_limit(semiring):
    to, start = (one_hot(x, 100) for x in torch.randint(100, (2, 50_000)))
    x = torch.randn(100, 16, requires_grad=True)
    with pytest.raises(EinsumError, match="memory_limit is too low"):
        einsum("en,em,md->nd", to, start, x, semiring=semiring, memory_limit="256KiB")
    want = einsum("en,em,md->nd", to, start, x.detach(), semiring=semiring, memory_limit="256KiB")
    got = einsum("en,em,md->nd", to, start, x, semiring=semiring, memory_limit="1GiB")
    assert got.requires_grad
    torch.testing.assert_close(got, want)


def test_so_does_a_dense_step_among_them():
    operands = (
        one_hot(torch.randint(8, (100,)), 8),
        torch.rand(100, 500),
        torch.rand(500, 500).requires_grad_(),
    )
    with pytest.raises(EinsumError, match="memory_limit is too low"):
        einsum("ej,ed,df->jf", *operands, semiring="max_plus", memory_limit="2MiB")


def test_a_limit_leaves_the_count_of_indices_symbolic():
    def gathered(indices, table):
        return einsum("ej,jd->ed", one_hot(indices, 100), table, semiring="log", memory_limit="1GiB")

    indices, table = torch.randint(100, (500,)), torch.randn(100, 16, requires_grad=True)
    graph = make_fx(gathered, tracing_mode="symbolic")(indices, table)
    torch.testing.assert_close(graph(indices[:77], table), table[indices[:77]])


@each("semiring", [None, "max_plus", "log"])
@each("width", [(), (3,)])
def test_threads_scatter_into_results_of_their_own(semiring, width, threads):
    threads(3)
    groups, values = torch.randint(49, (400_000,)), torch.randn(400_000, *width, dtype=torch.float64)
    got = einsum("eg,e...->g...", one_hot(groups, 50), values, semiring=semiring)
    total = {None: torch.sum, "max_plus": torch.amax, "log": torch.logsumexp}[semiring]
    torch.testing.assert_close(got[:49], torch.stack([total(values[groups == g], 0) for g in range(49)]))
    assert (got[49] == (-math.inf if semiring else 0)).all()
    assert torch.equal(got, einsum("eg,e...->g...", one_hot(groups, 50), values, semiring=semiring))


@each("heads, width", [(4, 16), (9, 8), (6, 3), (3, 16), (4, 2)])
@each("is_sorted", [False, True])
@each("dtype", [torch.float32, torch.complex128])
def test_narrow_heads_with_weights_of_their_own(heads, width, is_sorted, dtype, threads):
    threads(3)
    source, target = torch.randint(5, 9000, (2, 30_000))
    target = target.sort()[0] if is_sorted else target
    weights, x = (torch.randint(-3, 4, shape).to(dtype) for shape in [(30_000, heads), (9010, heads, width)])
    got = einsum("en,em,eh,mhd->nhd", one_hot(target, 9010), one_hot(source, 9010), weights, x)
    assert torch.equal(got, torch.zeros_like(x).index_add(0, target, weights[..., None] * x[source]))


@each("place", [0, 9999, 10_000, 10_001, 29_999])
@each("value", [-1, 0, 499, 500])
def test_one_index_out_of_order(place, value, threads):
    threads(3)
    target, x = torch.randint(1, 499, (30_000,)).sort()[0], torch.randint(-3, 4, (30_000, 16)).float()
    target[place] = value
    call = lambda: einsum("en,ed->nd", one_hot(target, 500), x)
    if value in range(500):
        assert torch.equal(call(), torch.zeros(500, 16).index_add(0, target, x))
    else:
        with pytest.raises(EinsumError, match="out of range"):
            call()


@each("width", [256, 1024])
def test_a_small_table_with_wide_rows(width, threads):
    threads(2)
    picks, table = torch.randint(40, (300, 30)), torch.randint(-3, 4, (40, width)).float()
    assert torch.equal(einsum("btv,vd->bd", one_hot(picks, 40), table[:, 5:]), table[picks, 5:].sum(1))


def test_a_plan_for_a_dense_assembly():
    at, local = one_hot(torch.randint(30, (50, 3)), 30), torch.randn(50, 3, 3)
    planned = fasteinsum.plan("eai,eab,ebj->ij", at, local, at, dense=True, memory_limit="1MiB")
    want = einsum("eai,eab,ebj->ij", at, local, at).to_dense()
    torch.testing.assert_close(pickle.loads(pickle.dumps(planned))(at, local, at), want)


def test_arrays_are_assembled_in_order():
    pytest.importorskip("scipy")
    at, local = one_hot(torch.randint(100, (200, 3)), 120), torch.randint(-1, 2, (200, 3, 3)).double()
    want, got = (einsum("eai,eab,ebj->ij", *x) for x in ([at, local, at], as_arrays([at, local, at])))
    assert got.shape == want.shape and numpy.array_equal(got.coords, want.indices())
    assert numpy.array_equal(got.data, want.values())


def test_two_scattered_labels_give_a_sparse_result():
    corners, local = (
        torch.randint(10**6, (200, 3)),
        torch.randn(200, 3, 3, dtype=torch.float64, requires_grad=True),
    )
    at = one_hot(corners, 10**6)
    got = einsum("eai,eab,ebj->ij", at, local, at)
    places = torch.stack(torch.broadcast_tensors(corners[:, :, None], corners[:, None])).flatten(1)
    want = torch.sparse_coo_tensor(places, local.flatten(), got.shape, check_invariants=True).coalesce()
    assert got.is_coalesced() and torch.equal(got.indices(), want.indices())
    torch.testing.assert_close(got.values(), want.values())
    torch.testing.assert_close(*(torch.autograd.grad(x.values().square().sum(), local) for x in (got, want)))
    pytest.importorskip("scipy")
    arrays = einsum("eai,eab,ebj->ij", *as_arrays([at, local.detach(), at]))
    numpy.testing.assert_allclose(arrays.data, want.values().detach())


@each("equation", EQUATIONS)
@each("index", [-1, 17, 2**40])
def test_an_index_out_of_range(equation, index):
    for seed in range(3):
        plain, operands = draw(seed, equations=[equation], least=2)
        indices = operands[0].indices.long().contiguous()
        indices.view(-1)[-1] = index if index != 17 else operands[0].size
        with pytest.raises(EinsumError, match="out of range"):
            einsum(plain, one_hot(indices, operands[0].size), *operands[1:])


def test_mistakes():
    with pytest.raises(TypeError, match="integers"):
        one_hot(torch.ones(3), 2)
    with pytest.raises(EinsumError, match="size"):
        one_hot([0], -1)
    with pytest.raises(TypeError, match="among"):
        einsum("en,n->e", one_hot([0], 2), torch.ones(2))
    with pytest.raises(EinsumError, match="twice"):
        einsum("nn->", one_hot([0, 1], 2))
    with pytest.raises(EinsumError, match="size 2"):
        einsum("en,n->e", one_hot([0], 2), numpy.ones(3))


@each("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int8])
def test_it_has_no_dtype_of_its_own(dtype):
    table, picks = torch.randint(9, (1000, 4)).to(dtype), torch.tensor([[5, 999], [0, 5]])
    got = einsum("btv,vd->btd", one_hot(picks, 1000), table)
    assert got.dtype == dtype and torch.equal(got, table[picks])
    assert torch.equal(fasteinsum.tensordot(one_hot(picks, 1000), table, 1), got)


def test_a_step_that_leaves_the_range():
    at, large, small = one_hot(torch.tensor([1, 0, 1]), 2), torch.full((3, 4), 1e30), torch.full((2,), 1e-35)
    torch.testing.assert_close(einsum("en,ed,ed,n->n", at, large, large, small), torch.tensor([4e25, 8e25]))


def test_vmap_over_indices_and_values():
    picks, table = torch.randint(7, (4, 5)), torch.randn(4, 7, 3)

    def total(picks, table):
        return einsum("en,em,nd->md", one_hot(picks, 7), one_hot(torch.arange(5), 5), table).square().sum()

    for function in total, torch.func.grad(total, 1):
        want = torch.stack(list(map(function, picks, table)))
        torch.testing.assert_close(torch.vmap(function)(picks, table), want)


@each("semiring", [None, "log", "max_plus"])
def test_one_compiled_graph_serves_any_count_of_edges(semiring):
    graphs = []
    torch.compiler.reset()

    def layer(source, target, x, weights):
        return einsum(
            "en,em,md,df->nf", one_hot(target, 9), one_hot(source, 9), x, weights, semiring=semiring
        ).relu()

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(layer, backend=counting, fullgraph=True, dynamic=True)
    for edges in 20, 31, 57:
        leaves = torch.randn(9, 4, requires_grad=True), torch.randn(4, 5, requires_grad=True)
        given = *(torch.randint(9, (edges,)) for _ in range(2)), *leaves
        got, want = compiled(*given), layer(*given)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), leaves) for x in (got, want)))
    assert len(graphs) == 1


@each("seed", range(6))
def test_plans_and_limits(seed):
    equation, operands = draw(seed, least=3)
    want = einsum(equation, *operands)
    planned = pickle.loads(pickle.dumps(fasteinsum.plan(equation, *operands)))
    assert "indexed" in str(planned) or "groups" in str(planned)
    torch.testing.assert_close(planned(*operands), want)
    limit = planned.peak_bytes if "eai" in equation else 0  # its two passes need something between them
    torch.testing.assert_close(einsum(equation, *operands, memory_limit=limit), want)
    out = torch.ones_like(want)
    torch.testing.assert_close(einsum(equation, *operands, out=out, alpha=2, beta=3), 2 * want + 3)


@each("seed", range(len(EQUATIONS)))
def test_on_a_device(seed, device):
    equation, operands = draw(seed, torch.float32, least=2)

    def outcome(where):
        given = [
            one_hot(x.indices.to(where), x.size) if is_one_hot(x) else x.to(where).clone().requires_grad_()
            for x in operands
        ]
        leaves, result = [x for x in given if not is_one_hot(x)], einsum(equation, *given, dense=True)
        gradients = torch.autograd.grad(result, leaves, torch.ones_like(result)) if leaves else ()
        return [x.cpu() for x in (result, *gradients)]

    torch.testing.assert_close(outcome(device), outcome("cpu"), rtol=1e-4, atol=1e-4)


@each("semiring", ["max_plus", "min_plus", "log"])
@each("size", [2, 50])
def test_a_sparse_result_in_a_semiring(semiring, size):
    operands = (
        one_hot(torch.tensor([0, 0, 1, 1, 0]), size),
        one_hot(torch.tensor([0, 0, 1, 1, 1]), size),
        torch.randn(5),
    )
    got, want = (einsum("ei,ej,e->ij", *operands, semiring=semiring, dense=dense) for dense in (False, True))
    assert torch.equal(got.indices(), want.isfinite().nonzero().T)
    torch.testing.assert_close(got.values(), want[want.isfinite()])


@each("size", [2, 50])
def test_a_leading_axis_that_broadcasts(size):
    operands = (
        one_hot(torch.randint(size, (1, 5)), size),
        one_hot(torch.randint(size, (1, 5)), size),
        torch.randn(2, 5),
    )
    want = torch.einsum("bei,bej,be->bij", *written_out(operands, torch.float32))
    torch.testing.assert_close(einsum("bei,bej,be->bij", *operands).to_dense(), want)


@each("dtype", [torch.int64, torch.uint16])
def test_single_indices(dtype):
    picks, table = torch.tensor([4, 0, 4]), torch.randn(5, 2)
    got = torch.vmap(lambda pick: einsum("n,nd->d", one_hot(pick, 5), table))(picks.to(dtype))
    assert torch.equal(got, table[picks])
    assert einsum("n,n,nd->", one_hot(picks[0], 5), one_hot(picks[2], 5), table) == table[4].sum()


def test_the_winners_of_a_lazy_negative():
    values, at = torch.randn(9, 5, requires_grad=True), one_hot(torch.arange(9) % 2, 2)
    got = einsum("en,ed->nd", at, torch._neg_view(values), semiring="max_plus")
    assert torch.equal(got, einsum("en,ed->nd", at, -values, semiring="max_plus"))


@each("equation", ["en,e,nb->n", "en,eb,nb->n"])
def test_an_empty_sum_in_a_semiring(equation):
    operands = [torch.ones([dict(e=3, n=4, b=0)[x] for x in term]) for term in equation[3:-3].split(",")]
    assert (einsum(equation, one_hot(torch.arange(3), 4), *operands, semiring="max_plus") == -math.inf).all()


@each("dtype", [torch.bfloat16, torch.float16])
def test_random_calls_in_16_bits(dtype):
    for seed in range(SEED * 1000, SEED * 1000 + int(6 * len(EQUATIONS) * FUZZ)):
        equation, operands = draw(seed, dtype)
        exact = [x if is_one_hot(x) else x.double().requires_grad_() for x in operands]
        leaves = [[x.requires_grad_() for x in given if not is_one_hot(x)] for given in (operands, exact)]
        if not leaves[0]:
            continue
        got, want = (einsum(equation, *given, dense=True) for given in (operands, exact))
        cotangent = torch.randn_like(got)
        for ours, true in zip(
            (got, *torch.autograd.grad(got, leaves[0], cotangent)),
            (want, *torch.autograd.grad(want, leaves[1], cotangent.double())),
        ):
            assert ours.dtype == dtype and (ours - true).abs().max() <= 0.02 * max(true.abs().max(), 1), seed


def test_two_tables_are_picked_from_in_different_steps():
    operands = (
        one_hot(torch.randint(16, (8,)), 16),
        torch.randn(8, 64, 96),
        torch.randn(16, 96, 8),
        torch.randn(16, 8, 96),
    )
    planned = fasteinsum.plan("ba,bsd,adr,arf->bsf", *operands)
    assert planned.flops < 3 * 2 * 8 * 64 * 96 * 8
    torch.testing.assert_close(
        planned(*operands),
        torch.einsum(planned.equation, *written_out(operands, torch.float32)),
        rtol=1e-4,
        atol=1e-3,
    )


def test_gradients_in_a_semiring_under_vmap():
    def total(picks, values):
        return einsum("en,e->n", one_hot(picks, 2), values, semiring="log").sum()

    given = torch.tensor([[0, 1, 1], [1, 0, 0]]), torch.randn(2, 3)
    gradient = torch.func.grad(total, 1)
    torch.testing.assert_close(torch.vmap(gradient)(*given), torch.stack(list(map(gradient, *given))))


@each("dtype", [torch.bfloat16, torch.float16], ids=str)
@each("width", [3, 16, 24, 75, 208])
@each("bags", [3, 900])
def test_bags_read_a_narrow_table_as_it_is(bags, width, dtype):
    words, equation = torch.randint(500, (bags, 7)), "btv,bt,vd->bd"
    weights, table = (torch.randint(-3, 4, shape).to(dtype) for shape in ((bags, 7), (500, width)))
    for given in table, table, table.T.contiguous().T:
        got = einsum(equation, one_hot(words, 500), weights, given)
        assert got.dtype == dtype and torch.equal(got, (table[words] * weights[..., None]).sum(1))
    with fasteinsum.profile() as profile:
        einsum("btv,vd->bd", one_hot(words.repeat(20, 1), 500), table)
    assert profile.records[0].kernel == "indexed"  # with no conversion before it


@each("shape", [(1, 9), (9, 1), (3, 3)], ids=str)
def test_few_bags_never_widen_a_whole_table(shape):
    """A wide copy of this one could not be allocated."""
    count, row = 1 << 36, torch.arange(32.0).bfloat16()
    words, weights = torch.randint(count, shape), torch.ones(shape, dtype=row.dtype)
    for _ in range(2):
        got = einsum("btv,bt,vd->bd", one_hot(words, count), weights, row.expand(count, 32))
        assert torch.equal(got, (row * shape[1]).expand(shape[0], 32))
    got = einsum("btv,bt,vd->bd", one_hot(words, count), weights.requires_grad_(), row.expand(count, 32))
    assert (torch.autograd.grad(got.sum(), weights)[0] == row.sum()).all()


def test_a_checkpoint_saves_the_same_on_a_first_call_with_an_infinity():
    target, source = (one_hot(picks, 200) for picks in torch.randint(200, (2, 3000)))
    table, weights = torch.randn(200, 67), torch.randn(3000, 5, requires_grad=True)
    table[source.indices[0], 44] = math.inf
    table.requires_grad_()

    def messages(*leaves):
        return einsum("en,em,mu,ek->nku", target, source, *leaves).sum()

    fasteinsum.cache_clear()
    got = torch.autograd.grad(checkpoint(messages, table, weights, use_reentrant=False), (table, weights))
    torch.testing.assert_close(got, torch.autograd.grad(messages(table, weights), (table, weights)))


@each("width", [1, 2, 3])
def test_a_weighted_bag_of_narrow_rows_is_one_pass(width):
    operands = one_hot(torch.randint(5000, (5000, 8)), 5000), torch.ones(5000, 8), torch.ones(5000, width)
    assert fasteinsum.plan("bkn,bk,nd->bd", *operands).peak_bytes == 0

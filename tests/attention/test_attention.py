"""fasteinsum.attention."""

import functools
import math
import pickle

import numpy as np
import pytest
import torch

import fasteinsum
from common import FUZZ, SEED, each, falls_back, on_engine
from fasteinsum import EinsumError, attention
from fasteinsum._torch import attention as lowering
from random_attention import assert_near, draw_case, plainly

EQUATION = "bid,bjd,bje->bie"


@pytest.fixture(autouse=True)
def _native(switch):
    switch(aten_on_cpu=False)


def seeds(count):
    count = int(count * FUZZ)
    return range(SEED * count, (SEED + 1) * count)


def operands(batch=2, queries=20, keys=30, width=8, dtype=torch.float64):
    return [torch.randn(batch, length, width, dtype=dtype) for length in (queries, keys, keys)]


def kernels_of(call):
    with fasteinsum.profile() as recorded:
        call()
    return [record.kernel for record in recorded.records]


def check_with_gradients(case, create_graph=False):
    equation, given, options = case
    leaves = [x.requires_grad_() for x in given if x.is_floating_point()]
    got, want = attention(equation, *given, **options), plainly(equation, *given, **options)
    assert got.dtype == given[0].dtype and got.is_contiguous()
    assert_near(got, want)
    cotangent = torch.randn_like(got)
    ours = torch.autograd.grad(got, leaves, cotangent, create_graph=create_graph)
    for gradient, plain in zip(ours, torch.autograd.grad(want, leaves, cotangent.double())):
        sharing = max(got.numel() / max(gradient.numel(), 1), 1)  # the roundings of so many outputs add up
        assert_near(gradient, plain, got.dtype, factor=3 * sharing**0.5 + 3)


@each("count", [1, 2, 7])
def test_random_calls_and_their_gradients(count, threads):
    threads(count)
    for seed in seeds(150):
        with on_engine(2):
            check_with_gradients(draw_case(seed + 10**6 * count))


def test_random_gradients_that_can_be_differentiated():
    for seed in seeds(60):
        check_with_gradients(draw_case(seed), create_graph=True)


def test_random_arrays():
    for seed in seeds(60):
        equation, given, options = draw_case(seed, [torch.float16, torch.float32, torch.float64][seed % 3])
        arrays = [np.flip(np.flip(x.numpy()).copy()) if seed % 2 and x.dim() else x.numpy() for x in given]
        with on_engine():
            got = attention(equation, *arrays, **options)
        assert_near(torch.from_numpy(got), plainly(equation, *given, **options))


@falls_back
@each("most_scores", [1 << 26, 3000])
def test_random_calls_by_torchs_attention(most_scores, switch, monkeypatch):
    switch(aten_on_cpu=True)
    monkeypatch.setattr(lowering, "MOST_SCORES", most_scores)
    for seed in seeds(60):
        check_with_gradients(draw_case(seed, torch.float64))


@each("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@each("heads", [1, 2, 3])
def test_decoding_shares_keys_among_heads_and_threads(heads, dtype, threads):
    threads(4)
    query, (key, value) = torch.randn(heads, 1, 72).to(dtype), torch.randn(2, 9001, 72).to(dtype)
    call = functools.partial(attention, "hid,jd,je,j->hie", query, key, value, torch.arange(9001) > 5000)
    assert_near(call(), plainly(*call.args))
    if heads == 1:
        assert kernels_of(call) == ["attention, few queries, split keys"]


def test_a_growing_cache_makes_no_plans():
    query, key, value = operands(queries=1, keys=60, width=16)
    attention(EQUATION, query, key, value)
    before = fasteinsum.cache_info()
    for length in range(1, 60):
        attention(EQUATION, query, key[:, :length], value[:, :length])
    assert fasteinsum.cache_info() == before._replace(hits=before.hits + 59)


def test_backward_with_more_keys_than_one_pass_holds():
    given = [*operands(1, 40, 30_000, 16), torch.randn(40, 30_000, dtype=torch.float64)]
    check_with_gradients(("bid,bjd,bje,ij->bie", given, {}))


def test_results_repeat_bit_for_bit(threads):
    threads(3)
    given = [x.requires_grad_() for x in (*operands(7, 200, 300, 32, torch.float32), torch.randn(200, 300))]
    first, *others = (
        torch.autograd.grad(attention("bid,bjd,bje,ij->bie", *given).square().sum(), given) for _ in range(5)
    )
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other))


@each("queries", [1, 40])
def test_float16_scores_do_not_overflow(queries):
    query, key, value = operands(1, queries, 50, 64, torch.float16)
    assert_near(
        attention(EQUATION, query * 200, key * 200, value, scale=1),
        plainly(EQUATION, query * 200, key * 200, value, scale=1),
    )


@each("queries", [1, 40])
@each("place", [1, 2])
def test_a_hidden_nan_counts_wherever_it_lies(queries, place):
    given = operands(1, queries, 600, 16)
    given[place][0, 500, 0] = math.nan
    assert attention("bid,bjd,bje,j->bie", *given, torch.arange(600) < 9)[..., 0].isnan().all()


@each("queries", [1, 40])
def test_a_key_of_minus_infinity_is_hidden(queries):
    query, key, value = (torch.ones_like(x) for x in operands(1, queries, 4, 20, torch.float32))
    key[0, 0, 10] = -math.inf
    assert_near(attention(EQUATION, query, key, value), torch.ones(1, queries, 20))


@each("queries", [1, 3, 40])
def test_backward_finds_the_same_huge_scores(queries):
    query, key, value = operands(2, queries, 50, 64, torch.float32)
    attention(EQUATION, query * 1e4, key * 1e4, value.requires_grad_()).sum().backward()
    assert value.grad.sum() == 2 * queries * 64


@each("sizes", [(0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5), (2, 3, 4, 0)])
def test_empty_operands(sizes):
    given = operands(*sizes)
    given[2] = torch.randn(sizes[0], sizes[2], 6, dtype=torch.float64)
    check_with_gradients((EQUATION, given, {"scale": 1.0}))


def test_every_derivative():
    given = [x.requires_grad_() for x in (*operands(2, 3, 4, 2), torch.randn(3, 4, dtype=torch.float64))]
    call = functools.partial(attention, "bid,bjd,bje,ij->bie", causal=True)
    assert torch.autograd.gradcheck(call, given, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, given, check_fwd_over_rev=True)


@each("axes", [(0, 0, 0), (1, None, None), (None, 2, None), (None, None, 0)])
def test_vmap_is_one_call(axes):
    given = [x if axis is None else torch.stack([x, 2 * x, -x], axis) for x, axis in zip(operands(), axes)]
    ours, plain = (functools.partial(f, EQUATION, causal="i") for f in (attention, plainly))
    with on_engine():
        assert_near(torch.vmap(ours, axes)(*given), torch.vmap(plain, axes)(*given))
    per_sample = [
        torch.vmap(torch.func.grad(lambda *xs, f=f: f(*xs).square().sum(), 1), axes)(*given)
        for f in (ours, plain)
    ]
    assert_near(*per_sample, factor=10)


def test_autocast_lowers_it_as_it_does_torchs():
    with torch.autocast("cpu", torch.bfloat16):
        assert attention(EQUATION, *operands(dtype=torch.float32)).dtype == torch.bfloat16


def test_causal_finds_the_position_beside_shared_heads():
    query, key = torch.randn(9, 4, 8), torch.randn(9, 8)
    assert_near(
        attention("ihd,jd,je->ihe", query, key, key, causal=True),
        plainly("ihd,jd,je->ihe", query, key, key, causal="i"),
    )
    with pytest.raises(EinsumError, match="causal='i'"):
        attention("ihd,jd,je->ihe", query[:3], key, key, causal=True)


@each(
    "equation, message",
    [
        ("bid,bjd,bje->be", "'i' is in the query, and not in the result"),
        ("bid,bjd,bjd->bi", "'d' is in the query and the key and the value"),
        ("bid,bjd,bje->bije", "no softmax"),
        ("bid,bjd,bje->bide", "no dot product"),
        ("iid,bjd,bje->bie", "query has a label twice"),
        ("bid,bjd->bij", "2 term"),
        ("bid,bjd,jbe->bie", "label 'j' has size"),
        ("bid,bjd,bje→bie", "Type '->'"),
    ],
)
@each("convert", [torch.clone, torch.Tensor.numpy], ids=["tensors", "arrays"])
def test_a_mistake_says_why(equation, message, convert):
    with pytest.raises(EinsumError, match=message):
        attention(equation, *map(convert, operands()))


@each("convert", [torch.clone, torch.Tensor.numpy], ids=["tensors", "arrays"])
def test_other_dtypes_are_refused(convert):
    query, key, value = operands()
    for given in (query.float(), key, value), (query.long(), key.long(), value.long()):
        with pytest.raises(TypeError, match="one float dtype"):
            attention(EQUATION, *map(convert, given))
    with pytest.raises(TypeError, match="floats or bools"):
        attention("bid,bjd,bje,j->bie", *map(convert, (query, key, value, torch.arange(30))))


def test_a_plan_runs_prints_and_pickles():
    given = operands()
    planned = pickle.loads(
        pickle.dumps(fasteinsum.plan(EQUATION, *given, attention=True, causal=True, scale=0.5))
    )
    assert_near(planned(*given), plainly(EQUATION, *given, causal="i", scale=0.5))
    assert planned.flops == 2 * 2 * 20 * 30 * 16 and "attention" in str(planned)


@each("count, most", [(2, 10 << 20), (128, 60 << 20)])
def test_memory_does_not_grow_with_the_length(count, most, threads):
    threads(count)
    assert 0 < fasteinsum.plan(EQUATION, *[(4, 1_000_000, 128)] * 3, attention=True).peak_bytes < most


def test_a_profile_spells_the_call_that_would_replace_three():
    query, key, value = operands()
    for normalized, is_shown in (functools.partial(torch.softmax, dim=-1), True), (torch.relu, False):
        with fasteinsum.profile() as recorded:
            weights = normalized(fasteinsum.einsum("bnc,bmc->bnm", query, key) * 0.3)
            fasteinsum.einsum("xij,xjd->xid", weights, value)
        assert ('fasteinsum.attention("bnc,bmc,bme->bne"' in str(recorded)) == is_shown

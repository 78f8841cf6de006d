"""Attention under torch.compile and torch.export."""

import math

import pytest
import torch
from torch.nn import functional

import fasteinsum
from common import each, falls_back, on_engine, slow
from fasteinsum._torch.rewriting import use_kernels
from random_attention import assert_near


@pytest.fixture(autouse=True)
def _fresh(switch):
    switch(aten_on_cpu=False)
    torch.compiler.reset()


def operands(length=20):
    return [torch.randn(2, 3, length, 8, requires_grad=True) for _ in range(3)]


def run_rewritten(function, given, dynamic=False):
    """The result, and whether a softmax is left."""
    codes = []

    def backend(graph, inputs):
        use_kernels(graph)
        codes.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(
        *given
    ), "softmax" in codes[0]


BIAS, HIDDEN = torch.randn(3, 20, 20), torch.ones(20, 20, dtype=torch.bool).triu(1)
LAST_ROW = torch.arange(20)[:, None] == 19


def in_place(q, k, v):
    scores = q @ k.mT
    scores *= 0.3
    scores.masked_fill_(HIDDEN, -math.inf)
    return functional.dropout(scores.softmax(-1), 0.1, False) @ v


def like_diffusers(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(
        torch.baddbmm(q.new_empty(6, 20, 20), q, k.transpose(1, 2), beta=0, alpha=0.3).softmax(dim=-1), v
    )


FUSED = {
    "einsum": lambda q, k, v: torch.einsum(
        "bhij,bhjd->bihd", (torch.einsum("bhid,bhjd->bhij", q, k) * 0.3).softmax(-1), v
    ),
    "keys first": lambda q, k, v: torch.einsum(
        "bhjd,bhji->bhdi", v, torch.einsum("bhjd,bhid->bhji", k, q).softmax(2)
    ),
    "bias": lambda q, k, v: (
        functional.softmax(BIAS + q @ k.mT / math.sqrt(q.shape[-1]), dim=-1, dtype=torch.float32).to(q.dtype)
        @ v
    ),
    "finite fill": lambda q, k, v: (q @ k.mT).masked_fill(HIDDEN | LAST_ROW, -1e9).softmax(-1) @ v,
    "where": lambda q, k, v: torch.softmax(torch.where(~HIDDEN, q @ k.mT, -math.inf), -1).matmul(v),
    "learnt scale": lambda q, k, v: (q @ k.mT * v.mean()).softmax(-1) @ v,
    "in place": in_place,
    "result changed in place": lambda q, k, v: ((q @ k.mT).softmax(-1) @ v).add_(q),
    "baddbmm": like_diffusers,
}


@each("name", FUSED)
@each("dynamic", [False, True])
def test_a_product_a_softmax_and_a_product_become_one_call(name, dynamic):
    given = operands()
    with on_engine():
        got, has_softmax = run_rewritten(FUSED[name], given, dynamic)
    want = FUSED[name](*given)
    assert not has_softmax and got.stride() == want.stride()
    assert_near(got, want, factor=2)
    for ours, theirs in zip(*(torch.autograd.grad(x.square().sum(), given) for x in (got, want))):
        assert_near(ours, theirs, factor=10)


def test_a_hidden_row_is_nan_and_a_hidden_key_does_not_count():
    def function(q, k, v):
        return (q @ k.mT).masked_fill(LAST_ROW | LAST_ROW.T, -math.inf).softmax(-1) @ v

    given = [x.detach() for x in operands()]
    given[1][..., 19, :] = math.nan
    got, has_softmax = run_rewritten(function, given)
    assert not has_softmax and got[..., 19, :].isnan().all()
    assert_near(got[..., :19, :], function(*given)[..., :19, :])


def test_no_keys_give_zeros():
    query, key, value = (x.detach() for x in operands())
    got, has_softmax = run_rewritten(
        lambda q, k, v: (q @ k.mT).softmax(-1) @ v, [query, key[..., :0, :], value[..., :0, :]]
    )
    assert not has_softmax and not got.any()


def changes_the_query(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    q.zero_()
    return weights @ v


LEFT_ALONE = {
    "other axis": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "weights used twice": lambda q, k, v: (weights := (q @ k.mT).softmax(-1)) @ v + weights[..., :8],
    "scaled bias": lambda q, k, v: ((q @ k.mT + BIAS) * 2).softmax(-1) @ v,
    "larger bias": lambda q, k, v: (q[0, 0] @ k[0, 0].mT + BIAS).softmax(-1) @ v,
    "a change in between": changes_the_query,
    "added to an operand": lambda q, k, v: (
        v[..., :1].expand(2, 3, 20, 20).clone().add_(q @ k.mT).softmax(-1) @ v
    ),
    "its own bias": lambda q, k, v: ((scores := q @ k.mT) + scores).softmax(-1) @ v,
    "one key for all values": lambda q, k, v: torch.einsum(
        "bhij,bhje->bhie", (q @ k[..., :1, :].mT).softmax(-1), v
    ),
    "rounded scores": lambda q, k, v: (q @ k.mT).bfloat16().float().softmax(-1) @ v,
}


@each("name", LEFT_ALONE)
def test_what_is_no_attention_stays_as_it_is(name):
    given = [x.detach() for x in operands()]
    want = LEFT_ALONE[name](*(x.clone() for x in given))
    got, has_softmax = run_rewritten(LEFT_ALONE[name], given)
    assert has_softmax
    assert_near(got, want)


class Ours(torch.nn.Module):
    def forward(self, q, k, v):
        return fasteinsum.attention("bhid,bhjd,bhje->bihe", q, k, v, causal=True, scale=0.3)


@falls_back
@each("backend", [pytest.param("fasteinsum", marks=slow), "aot_eager"])
def test_our_function_compiles_for_any_length(backend):
    compiled = torch.compile(Ours(), backend=backend, fullgraph=True, dynamic=True)
    for length in 20, 31:
        given = operands(length)
        with (
            torch.compiler.set_stance("fail_on_recompile" if length > 20 else "default"),
            on_engine(backend == "fasteinsum"),
        ):
            got = compiled(*given)
        want = Ours()(*given)
        assert_near(got, want, factor=2)
        assert_near(*(torch.autograd.grad(x.square().sum(), given[1])[0] for x in (got, want)), factor=10)


@falls_back
def test_export_records_torchs_own_attention():
    program = torch.export.export(Ours(), tuple(operands()))
    assert "scaled_dot_product_attention" in str(program.graph) and "fasteinsum" not in str(program.graph)
    given = operands()
    assert_near(program.module()(*given), Ours()(*given), factor=2)


def test_the_operator_is_registered_soundly():
    arguments = "bhid,bhjd,bhje,hij->bhie", [*operands(), BIAS.clone().requires_grad_()], None, 2, None, False
    torch.library.opcheck(torch.ops.fasteinsum.attention, arguments)

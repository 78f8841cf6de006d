"""The group `gathers` of kinds.py: one_hot operands beside the form that people write by hand."""

import torch
from torch import randint, randn
from torch.nn.functional import embedding_bag, linear

from fasteinsum import einsum, one_hot


def case(name, equation, operands, by_hand, learns=False):
    ways = lambda: einsum(equation, *operands), by_hand
    if not learns:
        return name, *ways
    leaves, seed = (
        [x.requires_grad_() for x in operands if isinstance(x, torch.Tensor)],
        randn(by_hand().shape),
    )
    return name, *(lambda way=way: torch.autograd.grad(way(), leaves, seed)[0] for way in ways)


def on_a_graph(nodes, edges):
    source, target = randint(nodes, (2, edges))
    ends = one_hot(target, nodes), one_hot(source, nodes)
    x, heads, attention = randn(nodes, 64), randn(nodes, 4, 16), randn(edges, 4)
    for learns in False, True:
        suffix = ", training" * learns
        yield case(
            f"sum of neighbours{suffix}",
            "en,em,md->nd",
            [*ends, x],
            lambda: torch.zeros_like(x).index_add(0, target, x.index_select(0, source)),
            learns,
        )
        yield case(
            f"heads of 16{suffix}",
            "en,em,eh,mhd->nhd",
            [*ends, attention, heads],
            lambda: torch.zeros_like(heads).index_add(
                0, target, heads.index_select(0, source) * attention[..., None]
            ),
            learns,
        )


def experts(tokens):
    gates, choice = torch.rand(tokens, 8).topk(2)
    x, weights = randn(tokens, 512), randn(8, 1024, 512)

    def by_hand():
        result = torch.zeros(tokens, 1024)
        for expert in choice.unique().tolist():
            token, slot = (choice == expert).nonzero().T
            result.index_add_(0, token, linear(x[token], weights[expert]) * gates[token, slot, None])
        return result

    return case(
        f"experts, {tokens} token(s)", "tke,tk,td,efd->tf", [one_hot(choice, 8), gates, x, weights], by_hand
    )


def group_gathers():
    yield from on_a_graph(20_000, 200_000)
    yield experts(512)
    yield experts(1)
    at = (torch.arange(50_000)[:, None] + randint(100, (8,))) % 50_000
    local, u = randn(50_000, 8, 8, dtype=torch.float64), randn(50_000, dtype=torch.float64)
    yield case(
        "finite elements",
        "eai,eab,ebj,j->i",
        [one_hot(at, 50_000), local, one_hot(at, 50_000), u],
        lambda: torch.zeros_like(u).index_add_(0, at.flatten(), (local @ u[at][..., None]).flatten()),
    )
    words, table = randint(30_000, (2048, 32)), randn(30_000, 128)
    yield case(
        "bags of words",
        "btv,vd->bd",
        [one_hot(words, 30_000), table],
        lambda: embedding_bag(words, table, mode="sum"),
    )

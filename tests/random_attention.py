"""Random calls of fasteinsum.attention, and their answer from torch's plain operators in float64."""

import math
import random
from typing import NamedTuple

import torch

LONG = [1, 2, 3, 5, 13, 16, 33, 49, 77, 130, 300, 700]
WIDTHS = [1, 3, 8, 16, 20, 32, 40, 64, 72, 130]


class Case(NamedTuple):
    equation: str
    operands: list
    options: dict


def laid_out(rng, values):
    """The same values, with the axes in any order in memory, and perhaps with gaps."""
    if rng.random() < 0.5 or values.dim() == 0:
        return values
    order = list(range(values.dim()))
    shuffled = (
        rng.sample(order, len(order))
        if rng.random() < 0.5
        else rng.sample(order[:-1], len(order) - 1) + order[-1:]
    )
    stored = values.permute(shuffled).contiguous()
    if rng.random() < 0.3:
        stored = torch.cat([stored, stored], -1)[..., 1 : 1 + stored.shape[-1]].copy_(stored)
    return stored.permute([shuffled.index(axis) for axis in order])


def draw_bias(rng, shape, dtype):
    kind = rng.choice(["floats", "bools", "band", "infinite band", "least"])
    if kind == "floats":
        return torch.randn(shape, dtype=rng.choice([dtype, torch.float32]))
    seen = torch.rand(shape) < rng.choice([0.05, 0.8])
    if "band" in kind and len(shape) > 1:
        seen = torch.ones(shape, dtype=torch.bool).tril(rng.randint(-3, 40)).triu(-rng.randint(0, 60))
    if kind in ("bools", "band"):
        return seen
    return torch.zeros(shape, dtype=dtype).where(
        seen, -math.inf if "band" in kind else -30.0 if dtype == torch.float16 else -1e30
    )


def draw_case(seed, dtype=None):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = dtype or rng.choice([torch.float32, torch.float64, torch.bfloat16, torch.float16])
    causal = rng.random() < 0.3
    sizes = {"i": rng.choice(LONG), "j": rng.choice(LONG), "d": rng.choice(WIDTHS), "e": rng.choice(WIDTHS)}
    for label in rng.sample("abghtf" + "u" * (not causal), rng.randint(0, 3)):
        if math.prod(sizes.values()) < 1e7:
            sizes[label] = rng.randint(1, 3)

    def term(labels, keeps=1.0):
        present = [x for x in labels if x in sizes and rng.random() < keeps]
        return "".join(rng.sample(present, len(present)) if rng.random() < 0.3 else present)

    # a is in the query and the key, b in all three, and g and h in the query alone.
    terms = [term("abghitd"), term("abujtd"), term("bujfe")] + [term("abghiuj", 0.7)] * (rng.random() < 0.6)
    shapes = [[1 if x in "ab" and rng.random() < 0.15 else sizes[x] for x in labels] for labels in terms]
    operands = [torch.randn(shape).to(dtype) for shape in shapes[:3]] + [
        draw_bias(rng, shape, dtype) for shape in shapes[3:]
    ]
    options = {"causal": "i" if causal else False, "scale": rng.choice([None, None, 0.2, -0.3, 0.0])}
    return Case(f"{','.join(terms)}->{term('abghife')}", [laid_out(rng, x) for x in operands], options)


def plainly(equation, *operands, scale=None, causal=False):
    inputs, output = equation.split("->")
    terms = inputs.split(",")
    query, key, value = (x.double() for x in operands[:3])
    dot = [x for x in terms[0] if x in terms[1] and x not in output]
    keys = "".join(x for x in terms[1] if x in terms[2] and x not in output)
    labels = "".join(x for x in output if x in terms[0] + terms[1]) + keys

    def aligned(tensor, term):
        tensor = torch.einsum(f"{term}->{''.join(x for x in labels if x in term)}", tensor)
        return tensor[tuple(slice(None) if x in term else None for x in labels)]

    scale = math.prod(query.shape[terms[0].index(x)] for x in dot) ** -0.5 if scale is None else scale
    scores = torch.einsum(f"{terms[0]},{terms[1]}->{labels}", query, key) * scale
    for bias in operands[3:]:
        scores = scores + aligned(
            torch.where(bias, 0.0, -math.inf) if bias.dtype == torch.bool else bias.double(), terms[3]
        )
    if causal:
        seen = torch.ones(scores.shape[labels.index(causal)], scores.shape[-1], device=scores.device).tril()
        scores = scores + aligned(seen.log(), causal + keys)
    rows = scores.flatten(-len(keys))
    is_hidden = rows.isneginf().all(-1, keepdim=True)
    weights = rows.masked_fill(is_hidden, 0).softmax(-1).masked_fill(is_hidden, 0)
    return torch.einsum(f"{labels},{terms[2]}->{output}", weights.view(scores.shape), value)


TOLERANCE = {torch.float64: 1e-13, torch.float32: 5e-6, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def assert_near(got, want, dtype=None, factor=1):
    assert got.shape == want.shape
    size = max(want.abs().max().item(), 1) if want.numel() else 1
    tolerance = factor * size * max(TOLERANCE[got.dtype], TOLERANCE[dtype or got.dtype])
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=tolerance, equal_nan=True)

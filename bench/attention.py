"""Cases of attention for kinds.py and test_attention.py. Each is a name, our call and torch's."""

import torch
from torch import randn
from torch.nn.functional import scaled_dot_product_attention

import fasteinsum
from patching import under_patch, with_gradients


def attention(
    name, batch, heads, queries, keys, width, dtype=torch.float32, shared_heads=None, train=False, **options
):
    """The heads lie as a model's projections leave them."""
    q, k, v = (
        randn(batch, length, count, width).to(dtype).transpose(1, 2).requires_grad_(train)
        for length, count in ((queries, heads), *[(keys, shared_heads or heads)] * 2)
    )

    def call():
        return scaled_dot_product_attention(q, k, v, enable_gqa=bool(shared_heads), **options)

    return under_patch(name, with_gradients(call, k, q, v) if train else call)


def padding(batch, keys):
    return (torch.arange(keys) < torch.randint(keys // 2, keys, (batch, 1)))[:, None, None]


def group_attention():
    yield attention("Stable Diffusion, self", 1, 4, 4096, 4096, 40)
    yield attention("Stable Diffusion, cross", 2, 8, 4096, 77, 40)
    yield attention("ViT", 4, 12, 197, 197, 64)
    yield attention("padded sentences", 8, 12, 128, 128, 32, attn_mask=padding(8, 128))
    yield attention("windows with a bias", 128, 3, 49, 49, 32, attn_mask=randn(1, 3, 49, 49))
    yield attention("causal", 1, 8, 1024, 1024, 128, shared_heads=2, is_causal=True)
    yield attention(
        "a band", 1, 4, 2048, 2048, 64, attn_mask=torch.ones(2048, 2048, dtype=torch.bool).tril().triu(-255)
    )
    yield attention("decoding", 1, 32, 1, 4096, 128, shared_heads=8)
    yield attention("training", 2, 8, 512, 512, 64, train=True, is_causal=True)
    yield attention("bfloat16", 1, 4, 2048, 2048, 40, torch.bfloat16)
    yield attention("bfloat16, decoding", 1, 9, 1, 1024, 64, torch.bfloat16, shared_heads=3)
    yield attention("bfloat16, training", 1, 8, 512, 512, 64, torch.bfloat16, train=True)
    yield attention("float16", 1, 8, 1024, 1024, 80, torch.float16)
    yield attention("tiny", 1, 2, 8, 8, 16)
    q, k, v = randn(3, 8, 1024, 64)
    yield under_patch("three axes", lambda: scaled_dot_product_attention(q, k, v))
    yield under_patch(
        "narrow values", lambda: scaled_dot_product_attention(q[None], k[None], v[None, ..., :32])
    )


def attention_equation(name, equation, operands, by_torch, train=False):
    leaves = [x.requires_grad_(train) for x in operands]
    ways = [lambda: fasteinsum.attention(equation, *leaves), lambda: by_torch(*leaves)]
    if train:
        seed = torch.randn_like(ways[1]())
        ways = [lambda way=way: torch.autograd.grad(way(), leaves, seed)[-1] for way in ways]
    return name, *ways


def group_attention_equations():
    """Beside torch's fused attention, with the permutes that it needs."""
    fused = scaled_dot_product_attention
    yield attention_equation(
        "Stable Diffusion",
        "bid,bjd,bje->bie",
        randn(3, 4, 4096, 40),
        lambda *xs: fused(*(x[None] for x in xs))[0],
    )

    def triangle(q, k, v, bias):
        return fused(*(x.transpose(1, 2) for x in (q, k, v)), bias.permute(2, 0, 1)[None]).transpose(1, 2)

    for train in False, True:
        yield attention_equation(
            f"triangle{', training' * train}",
            "nihd,njhd,njhe,ijh->nihe",
            [*randn(3, 128, 128, 4, 32), randn(128, 128, 4)],
            triangle,
            train,
        )

    def columns(*xs):
        return fused(*(x.permute(1, 2, 0, 3) for x in xs)).permute(2, 0, 1, 3)

    yield attention_equation(
        "columns of an alignment", "snhd,tnhd,tnhe->snhe", randn(3, 128, 96, 8, 32), columns
    )

    def image(*xs):
        return fused(*(x.flatten(3).mT.contiguous() for x in xs)).mT.unflatten(3, (32, 32))

    yield attention_equation("channels first", "bhdxy,bhduv,bheuv->bhexy", randn(3, 2, 4, 32, 32, 32), image)

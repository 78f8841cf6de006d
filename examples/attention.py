"""Stable Diffusion 1.5's largest self-attention, through torch.einsum and through fasteinsum."""

import timeit
from collections.abc import Callable

import torch

import fasteinsum

Einsum = Callable[..., torch.Tensor]
q, k, v = torch.randn(3, 16, 4096, 40)  # 2 images x 8 heads, 64 x 64 pixels, 40 channels


def run(einsum: Einsum) -> tuple[torch.Tensor, float, float]:
    """The attention's result, and the seconds that each of its two einsums takes."""
    scaled = q * 40**-0.5
    first = min(timeit.repeat(lambda: einsum("b i d, b j d -> b i j", scaled, k), number=1, repeat=3))
    weights = einsum("b i d, b j d -> b i j", scaled, k).softmax(-1)
    second = min(timeit.repeat(lambda: einsum("b i j, b j d -> b i d", weights, v), number=1, repeat=3))
    return einsum("b i j, b j d -> b i d", weights, v), first, second


expected, *theirs = run(torch.einsum)
result, *ours = run(fasteinsum.einsum)
print(f"Attention on {tuple(q.shape)}, {torch.get_num_threads()} threads")
print(f"{'':8}{'torch':>10}{'fasteinsum':>13}{'speed-up':>10}")
for name, slow, fast in zip(
    ["scores", "values", "both"], [*theirs, sum(theirs)], [*ours, sum(ours)], strict=True
):
    print(f"{name:8}{slow * 1e3:7.0f} ms{fast * 1e3:10.0f} ms{slow / fast:9.2f}x")
print(f"Largest difference between the results: {(result - expected).abs().max():.1e}")

"""Stable Diffusion 1.5's largest self-attention in four ways, with the time and the memory of each."""

import multiprocessing
import resource
import sys
import timeit
from collections.abc import Callable

import torch

import fasteinsum

SHAPE = (16, 4096, 40)  # 2 images x 8 heads, 64 x 64 pixels, 40 channels
Tensor = torch.Tensor


def by_einsums(einsum: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    weights = einsum("b i d, b j d -> b i j", q * 40**-0.5, k).softmax(-1)
    return einsum("b i j, b j d -> b i d", weights, v)


WAYS: dict[str, Callable[..., Tensor]] = {
    "torch.einsum, softmax, torch.einsum": lambda *qkv: by_einsums(torch.einsum, *qkv),
    "the same with fasteinsum.einsum": lambda *qkv: by_einsums(fasteinsum.einsum, *qkv),
    "torch's scaled_dot_product_attention": lambda *qkv: torch.nn.functional.scaled_dot_product_attention(
        *(x[None] for x in qkv)
    )[0],
    "fasteinsum.attention": lambda *qkv: fasteinsum.attention("b i d, b j d, b j e -> b i e", *qkv),
}


def peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(name: str) -> tuple[float, float, float]:
    """Seconds, the growth of the peak memory, and the largest error in the first head."""
    q, k, v = torch.randn(3, *SHAPE)
    before = peak_mebibytes()
    seconds = min(timeit.repeat(lambda: WAYS[name](q, k, v), number=1, repeat=3))
    memory = peak_mebibytes() - before
    exact = by_einsums(torch.einsum, *(x[:1].double() for x in (q, k, v)))
    return seconds, memory, (WAYS[name](q, k, v)[:1] - exact).abs().max().item()


if __name__ == "__main__":
    print(f"Attention on {SHAPE}, {torch.get_num_threads()} threads")
    print(f"{'':38}{'time':>8}{'peak memory':>14}{'error':>10}")
    # A process remembers only its highest peak, so each way gets a new one.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for way, (seconds, memory, error) in zip(WAYS, pool.imap(measure, WAYS), strict=True):
            print(f"{way:38}{seconds * 1e3:5.0f} ms{memory:10.0f} MiB{error:10.1e}")

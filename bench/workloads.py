"""Whole workloads of real libraries, timed with and without the patch.

    python bench/workloads.py [--only NAME ...]

Each builder gives a function that runs one step and returns its outputs and gradients.
"""

from __future__ import annotations

import argparse
import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from tabulate import tabulate

import fasteinsum

Step = Callable[[], list[torch.Tensor]]


def training(forward: Callable[[], torch.Tensor], leaves: Iterable[torch.Tensor]) -> Step:
    inputs = list(leaves)

    def step() -> list[torch.Tensor]:
        output = forward()
        gradients = torch.autograd.grad(output.sin().mean(), inputs, allow_unused=True)
        return [output, *(gradient for gradient in gradients if gradient is not None)]

    return step


def _encoder(model: Any, batch: int, length: int) -> Step:
    tokens = torch.randint(5, 100, (batch, length))
    return training(lambda: model.eval()(tokens).last_hidden_state, model.parameters())


def xlnet(small: bool) -> Step:
    from transformers import XLNetConfig, XLNetModel

    width = 32 if small else 256
    config = XLNetConfig(vocab_size=100, d_model=width, n_layer=2, n_head=4, d_inner=4 * width)
    return _encoder(XLNetModel(config), 4, 16 if small else 256)


def longformer(small: bool) -> Step:
    from transformers import LongformerConfig, LongformerModel

    width, length = (32, 32) if small else (256, 1024)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "max_position_embeddings": length + 2}
    config = LongformerConfig(
        vocab_size=100, num_hidden_layers=2, num_attention_heads=4, attention_window=length // 4, **sizes
    )
    return _encoder(LongformerModel(config), 1, length)


def x_transformers(small: bool) -> Step:
    from x_transformers import Decoder

    width = 32 if small else 256
    model, x = (
        Decoder(dim=width, depth=2, heads=4, rotary_pos_emb=True),
        torch.randn(2, 16 if small else 512, width),
    )
    return training(lambda: model(x), model.parameters())


def e3nn_forces(small: bool) -> Step:
    """Training on forces, which differentiates twice."""
    from e3nn import o3

    irreps = o3.Irreps("4x0e + 4x1o" if small else "32x0e + 32x1o + 16x2e")
    harmonics = o3.Irreps.spherical_harmonics(2)
    product = o3.FullyConnectedTensorProduct(irreps, harmonics, irreps)
    edges = 10 if small else 2000
    features, vectors = irreps.randn(edges, -1), torch.randn(edges, 3, requires_grad=True)

    def forces() -> torch.Tensor:
        energy = product(features, o3.spherical_harmonics(harmonics, vectors, True)).tanh().sum()
        return torch.autograd.grad(energy, vectors, create_graph=True)[0]

    return training(forces, product.parameters())


def _decomposition(decompose: Callable[[torch.Tensor], list[torch.Tensor]], small: bool) -> Step:
    import tensorly

    tensorly.tenalg.set_backend("einsum")  # its backend_context raises on exit in tensorly 0.9
    tensor = torch.randn([12 if small else 160] * 3, dtype=torch.float64)

    def step() -> list[torch.Tensor]:
        with tensorly.backend_context("pytorch"):
            return decompose(tensor)

    return step


def tensorly_cp(small: bool) -> Step:
    from tensorly.decomposition import parafac

    return _decomposition(
        lambda x: parafac(x, len(x) // 5, n_iter_max=5, init="random", random_state=0, tol=0).factors, small
    )


def tensorly_tucker(small: bool) -> Step:
    from tensorly.decomposition import tucker

    def decompose(x: torch.Tensor) -> list[torch.Tensor]:
        core, factors = tucker(x, [len(x) // 6] * 3, n_iter_max=3, init="random", random_state=0, tol=0)
        return [core, *factors]

    return _decomposition(decompose, small)


def einops_attention(small: bool) -> Step:
    from einops import einsum

    q, k, v = (torch.randn(2, 8 if small else 512, 8, 64, requires_grad=True) for _ in range(3))

    def attend() -> torch.Tensor:
        weights = (einsum(q, k, "b query h d, b key h d -> b h query key") / 8).softmax(-1)
        return einsum(weights, v, "b h query key, b key h d -> b query h d")

    return training(attend, [q, k, v])


WORKLOADS: dict[str, Callable[..., Step]] = {
    "xlnet": xlnet,
    "longformer": longformer,
    "x_transformers": x_transformers,
    "e3nn": e3nn_forces,
    "tensorly_cp": tensorly_cp,
    "tensorly_tucker": tensorly_tucker,
    "einops": einops_attention,
}


def einsum_share(step: Step) -> float:
    """Of the unpatched time: aten::einsum, and the backward nodes that its parts created."""
    with torch.profiler.profile() as trace, torch.profiler.record_function("step"):
        step()
    events = trace.events()

    def in_einsum(event: Any) -> bool:
        return event is not None and (event.name == "aten::einsum" or in_einsum(event.cpu_parent))

    spent = sum(event.cpu_time_total for event in events if event.name == "aten::einsum")
    # An operator that makes no node carries the number of the next one, so the last to carry it made it.
    made_by_einsum = {
        event.sequence_nr: in_einsum(event)
        for event in events
        if event.name.startswith("aten::") and event.sequence_nr >= 0
    }
    spent += sum(
        event.cpu_time_total
        for event in events
        if event.name.startswith("autograd::engine::evaluate_function")
        and made_by_einsum.get(event.sequence_nr)
    )
    return float(spent / next(event.cpu_time_total for event in events if event.name == "step"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=WORKLOADS, nargs="+", default=WORKLOADS)
    rows = []
    for name in parser.parse_args().only:
        torch.manual_seed(0)
        step = WORKLOADS[name](small=False)
        times: dict[bool, list[float]] = {False: [], True: []}
        for patched in [False, True] * 9:
            with fasteinsum.patch() if patched else contextlib.nullcontext():
                start = time.perf_counter()
                step()
                times[patched].append(time.perf_counter() - start)
        plain, ours = min(times[False]), min(times[True])
        rows.append(
            [
                name,
                f"{plain * 1e3:.0f} ms",
                f"{ours * 1e3:.0f} ms",
                f"{plain / ours:.2f}x",
                f"{einsum_share(step):.0%}",
            ]
        )
    print(
        tabulate(rows, ["workload", "unpatched", "patched", "speed-up", "einsum's share"], tablefmt="github")
    )


if __name__ == "__main__":
    main()

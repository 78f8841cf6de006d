"""e3nn's tensor-product convolution with forces, as one einsum for each path. It needs `pip install e3nn`."""

import time
from collections.abc import Callable

import torch
from e3nn import o3

from fasteinsum import einsum, one_hot

ATOMS, NEIGHBOURS, CHANNELS, MOST_DEGREE = 300, 30, 64, 2

torch.manual_seed(0)
positions = (10 * torch.rand(ATOMS, 3)).requires_grad_()
source = torch.cdist(positions, positions).topk(NEIGHBOURS + 1, largest=False).indices[:, 1:].flatten()
target = torch.arange(ATOMS).repeat_interleave(NEIGHBOURS)

# A path joins features of one degree and harmonics of another into messages of a third.
degrees = range(MOST_DEGREE + 1)
paths = [
    (a, b, c)
    for a in degrees
    for b in degrees
    for c in degrees
    if abs(a - b) <= c <= a + b and (a + b + c) % 2 == 0
]
of_features = o3.Irreps([(CHANNELS, (a, (-1) ** a)) for a in degrees])
of_harmonics = o3.Irreps.spherical_harmonics(MOST_DEGREE)
of_messages = o3.Irreps([(CHANNELS, (c, (-1) ** c)) for _, _, c in paths])
product = o3.TensorProduct(
    of_features,
    of_harmonics,
    of_messages,
    [(a, b, n, "uvu", True) for n, (a, b, _) in enumerate(paths)],
    shared_weights=False,
)
tables = [
    its.path_weight * o3.wigner_3j(*path) for path, its in zip(paths, product.instructions, strict=True)
]

features = of_features.randn(ATOMS, -1)
radial = torch.randn(8, len(paths) * CHANNELS)  # turns eight functions of an edge's length into its weights
readout = of_messages.randn(-1)


def edges() -> tuple[torch.Tensor, torch.Tensor]:
    offsets = positions[target] - positions[source]
    lengths = offsets.norm(dim=1, keepdim=True)
    return o3.spherical_harmonics(of_harmonics, offsets, normalize=True), torch.sin(
        lengths * torch.arange(1, 9) / 3
    )


def by_e3nn() -> torch.Tensor:
    harmonics, waves = edges()
    messages = product(features[source], harmonics, waves @ radial)
    return messages.new_zeros(ATOMS, of_messages.dim).index_add(0, target, messages)


def by_einsum() -> torch.Tensor:
    harmonics, waves = edges()
    to, start = one_hot(target, ATOMS), one_hot(source, ATOMS)
    inputs = [features[:, part].view(ATOMS, CHANNELS, -1) for part in of_features.slices()]
    angles = harmonics.split([2 * b + 1 for b in degrees], 1)
    sums = [
        einsum("en,em,mui,ej,ijk,ew,wu->nuk", to, start, inputs[a], angles[b], table, waves, weights)
        for (a, b, _), table, weights in zip(paths, tables, radial.split(CHANNELS, 1), strict=True)
    ]
    return torch.cat([part.flatten(1) for part in sums], 1)


def forces_and_seconds(convolve: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, float]:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        energy = (convolve() @ readout).square().sum()
        (gradient,) = torch.autograd.grad(energy, positions)
        times.append(time.perf_counter() - start)
    return -gradient, min(times)


torch.testing.assert_close(by_einsum(), by_e3nn(), rtol=1e-3, atol=1e-3)
(theirs, slow), (ours, fast) = forces_and_seconds(by_e3nn), forces_and_seconds(by_einsum)
torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())
print(f"{len(source)} edges: e3nn {slow * 1e3:.0f} ms, einsum {fast * 1e3:.0f} ms, {slow / fast:.1f}x")

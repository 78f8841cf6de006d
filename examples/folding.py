"""Trains a small block of a protein-folding model, as in AlphaFold. It knows nothing of fasteinsum."""

import time

import torch
from torch import nn

RESIDUES, CHANNELS = 128, 32
torch.manual_seed(0)
sides, mix = nn.Linear(CHANNELS, 2 * CHANNELS), nn.Linear(CHANNELS, CHANNELS)
frames = nn.Parameter(torch.randn(RESIDUES, 4, 4) / 2)
weights = [*sides.parameters(), *mix.parameters(), frames]
pairs = torch.randn(RESIDUES, RESIDUES, CHANNELS)

start = time.perf_counter()
for _ in range(200):
    left, right = sides(pairs).chunk(2, dim=-1)
    triangles = torch.einsum("ikc,jkc->ijc", left, right) / RESIDUES
    points = mix(triangles).view(RESIDUES, RESIDUES, -1, 4, 1)
    moved = frames[:, None, None] @ points  # each residue's frame moves all of its points
    loss = moved.square().mean()
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.data -= 1e-3 * gradient
print(f"loss {loss.item():.5f} after {time.perf_counter() - start:.1f} s")

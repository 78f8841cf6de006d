"""Random equations, shapes and strides."""

import math
import string

import numpy as np
import torch

from helpers import INTS, NAN, rand, whole

EDGES = [2, 3, 4, 5, 7, 8, 9, 11, 13, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 70]


def random_tensor(rng, shape, dtype, exact, plain=False, device="cpu"):
    """A tensor with random strides inside a buffer whose other elements are poison."""
    style = (
        "plain" if plain else rng.choice(["plain", "permuted", "permuted", "sliced", "expanded", "overlap"])
    )
    order = list(range(len(shape)))
    if style != "plain":
        rng.shuffle(order)
    strides, span = [0] * len(shape), 1
    for d in reversed(order):
        strides[d] = span * (rng.choice([1, 1, 2]) if style == "sliced" and span < 999 else 1)
        span = strides[d] * max(shape[d], 1) + (rng.choice([0, 1, 3]) if style == "sliced" else 0)
        if style == "overlap":
            strides[d] = rng.randint(1, 3)
        elif style == "expanded" and rng.random() < 0.5:
            strides[d] = 0
        elif shape[d] == 1 and style != "plain":
            strides[d] = rng.choice([0, 1, 1000])  # meaningless, but BLAS checks it
    offset = 0 if style == "plain" else rng.randint(0, 9)
    length = offset + 17 + sum(s * max(n - 1, 0) for s, n in zip(strides, shape))
    buffer = torch.full((length,), 99 if dtype in INTS else NAN, dtype=dtype)
    used = torch.arange(length).as_strided(shape, strides, offset).flatten()
    count = len(used)
    buffer[used] = whole(count, dtype=dtype, top=2) if exact else rand(count, dtype=dtype)
    buffer = buffer.to(device)
    t = buffer.as_strided(shape, strides, offset)
    if not plain and rng.random() < 0.35:
        t = t.conj()
    if not plain and dtype not in INTS and rng.random() < 0.08:
        t = torch._neg_view(t)
    return t, buffer


ARRAY_DTYPES = [
    "?",
    "i1",
    "u1",
    "i2",
    "u2",
    "i4",
    "u4",
    "i8",
    "u8",
    "f2",
    "f4",
    "f4",
    "f8",
    "f8",
    "c8",
    "c16",
]


def random_array(rng, shape, dtype, writeable=False):
    """Zeros and ones, perhaps permuted, reversed, with gaps, broadcast or read-only."""
    plain = rng.random() < 0.3
    order = list(range(len(shape))) if plain else rng.sample(range(len(shape)), len(shape))
    steps = [1 if plain else rng.choice([1, 1, -1, -1, 2, -2]) for _ in shape]
    stored = [1 if size and not (plain or writeable) and rng.random() < 0.1 else size for size in shape]
    numbers = np.random.default_rng(rng.getrandbits(32)).integers(
        0, 2, (2, *(stored[n] * abs(steps[n]) for n in order))
    )
    buffer = np.array(numbers[0] - 1j * numbers[1] if np.dtype(dtype).kind == "c" else numbers[0], dtype)
    array = buffer.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    return (
        array
        if list(shape) == stored and (writeable or rng.random() < 0.8)
        else np.broadcast_to(array, shape)
    )


def random_problem(rng, budget):
    """Returns the equation, the shapes, an explicit equation for numpy, and the loop size."""
    count = rng.choice([1, 2, 2, 2, 2, 2, 3, 3, 4, 5])
    letters = rng.sample(string.ascii_letters, 10)
    names = letters[: rng.randint(1, 7)]
    hidden = letters[7 : 7 + rng.choice([0, 0, 0, 1, 2, 3])]  # what "..." stands for
    terms = []
    for _ in range(count):
        labels = rng.sample(names, min(len(names), rng.choice([0, 1, 2, 2, 2, 3, 3, 3, 4, 4])))
        while labels and len(labels) < 5 and rng.random() < 0.12:
            labels.insert(rng.randint(0, len(labels)), rng.choice(labels))
        if hidden and rng.random() < 0.75:
            labels.insert(rng.randint(0, len(labels)), hidden[rng.randint(0, len(hidden)) :])
        terms.append(labels)
    flat = lambda term: [c for item in term for c in item]
    named = [c for term in terms for c in term if isinstance(c, str)]
    present = sorted({c for term in terms for c in flat(term)})
    dots = [c for c in hidden if c in present]
    if rng.random() < 0.2:
        out, arrow = [dots] + sorted(c for c in set(named) if named.count(c) == 1), False
    else:
        out, arrow = [c for c in sorted(set(named)) if rng.random() < 0.55], True
        rng.shuffle(out)
        if hidden and rng.random() < 0.75:
            out.insert(rng.randint(0, len(out)), dots)

    pick = lambda: rng.choices(
        [0, 1, rng.randint(2, 6), rng.choice(EDGES), rng.randint(7, 70)], [1, 6, 25, 45, 23]
    )[0]
    size = {c: pick() for c in present}
    volume = lambda labels: math.prod(max(size[c], 1) for c in labels)
    while volume(present) > budget or max(map(volume, map(flat, terms + [out]))) > 30_000:
        c = rng.choice([c for c in present if size[c] > 1])
        size[c] = size[c] // 2 | (size[c] > 5)
    shapes = []
    for term in terms:
        own = {c: 1 if rng.random() < 0.08 else size[c] for c in sorted(set(flat(term)))}
        shapes.append(tuple(own[c] for c in flat(term)))

    gap = " " * (rng.random() < 0.1)
    spell = lambda term: gap.join(c if isinstance(c, str) else "..." for c in term)
    eq = ("," + gap).join(map(spell, terms)) + (gap + "->" + spell(out)) * arrow
    explicit = ",".join("".join(flat(t)) for t in terms) + "->" + "".join(flat(out))
    return eq, shapes, explicit, volume(present)

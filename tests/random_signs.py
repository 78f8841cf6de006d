"""Random operands with zeros of both signs, and a way to compare results by kind. This needs no torch."""

import math

import numpy as np


def draw_values(rng, shape, dtype, special):
    """In some order in memory, and sometimes with a broadcast. Whole numbers add up alike in every order."""
    numbers, is_complex = np.random.default_rng(rng.getrandbits(32)), np.dtype(dtype).kind == "c"
    choices = rng.choice([[0.0, -0.0], [-0.0], [-1.0], [0.0, -0.0, 1.0, -1.0], [1.0, -1.0, 2.0]])
    stored = [1 if rng.random() < 0.06 else size for size in shape]
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else list(range(len(shape)))
    parts = numbers.choice(choices, [*(stored[axis] for axis in order), 1 + is_complex])
    if special and rng.random() < 0.6:
        parts.flat[numbers.integers(parts.size, size=2)] = numbers.choice([math.inf, -math.inf, math.nan], 2)
    values = (parts.view(complex) if is_complex else parts)[..., 0].astype(dtype)
    return np.broadcast_to(values.transpose(np.argsort(order)), shape)


def draw_dtype(rng, special):
    """Which parts of a complex infinity become NaN is up to BLAS."""
    return rng.choice(["float32", "float64"] + ["complex64", "complex128"] * (not special))


def draw_size(rng):
    return rng.choice([1, 1, 2, 3, 5, 17, 40])


def draw_equation(rng):
    size = {letter: draw_size(rng) for letter in "abcd"}
    terms = ["".join(rng.sample("abcd", rng.randint(0, 3))) for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4]))]
    present = sorted(set("".join(terms)))
    output = "".join(rng.sample(present, rng.choice([len(present), rng.randint(0, len(present))])))
    return ",".join(terms) + "->" + output, [[size[letter] for letter in term] for term in terms]


def kinds_of(result):
    """A number for each kind of value. Only a NaN has no sign."""
    parts = np.stack([np.real(result), np.imag(result)])
    magnitudes = np.where(parts == 0, 1, 2 + np.isinf(parts))
    return np.where(np.isnan(parts), 0, np.where(np.signbit(parts), -magnitudes, magnitudes))

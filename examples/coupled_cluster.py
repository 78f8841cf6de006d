"""Three terms of the coupled-cluster doubles equations, summed in place."""

import numpy

import fasteinsum

OCCUPIED, VIRTUAL = 6, 20
random = numpy.random.default_rng(0)
amplitudes = random.normal(size=(OCCUPIED, OCCUPIED, VIRTUAL, VIRTUAL))
terms = [
    (0.5, "ijcd,abcd->ijab", random.normal(size=[VIRTUAL] * 4)),  # the ladder of particles
    (0.5, "klab,klij->ijab", random.normal(size=[OCCUPIED] * 4)),  # the ladder of holes
    (-1.0, "ikac,kbjc->ijab", random.normal(size=[OCCUPIED, VIRTUAL] * 2)),  # a ring
]

residual = numpy.empty_like(amplitudes)
for n, (factor, equation, integrals) in enumerate(terms):
    # With beta=0, the first term does not read what `residual` holds.
    fasteinsum.einsum(equation, amplitudes, integrals, out=residual, alpha=factor, beta=int(n > 0))

expected = sum(
    factor * numpy.einsum(equation, amplitudes, integrals) for factor, equation, integrals in terms
)
numpy.testing.assert_allclose(residual, expected, atol=1e-10)
print(f"The residual's norm is {numpy.linalg.norm(residual):.3f}, which agrees with NumPy's.")

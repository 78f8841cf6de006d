"""The programs that bench/programs.py times. Those that download a model are in models.py.

Each prepares its data and returns the step to time. Those that can be small are also run by checks/.
"""

import string

import numpy
import torch
from torch.func import grad, jacrev, vmap

import models


def circuit(apply, qubits=20):
    def unitary(n):
        return torch.linalg.qr(torch.randn(2**n, 2**n, dtype=torch.complex64))[0].reshape([2] * 2 * n)

    wires = [
        w
        for layer in range(2)
        for w in [*([q] for q in range(qubits)), *([q, q + 1] for q in range(layer, qubits - 1, 2))]
    ]
    gates = [(unitary(len(w)), w) for w in wires]

    def step():
        state = torch.zeros([2] * qubits, dtype=torch.complex64)
        state.view(-1)[0] = 1
        for gate, on in gates:
            state = apply(state, gate, on)
        return state.reshape(-1)

    return step


def program_circuit_einsum():
    def apply(state, gate, on):
        old, new = string.ascii_letters[: state.dim()], string.ascii_letters[state.dim() :][: len(on)]
        result = "".join(new[on.index(q)] if q in on else label for q, label in enumerate(old))
        return torch.einsum(f"{new}{''.join(old[q] for q in on)},{old}->{result}", gate, state)

    return circuit(apply)


def program_circuit_tensordot():
    def apply(state, gate, on):
        return torch.tensordot(gate, state, (list(range(len(on), 2 * len(on))), on)).movedim(
            list(range(len(on))), on
        )

    return circuit(apply)


def program_dmrg_tensordot():
    left, right = torch.randn(2, 96, 5, 96, dtype=torch.float64)
    site, start = torch.randn(5, 5, 2, 2, dtype=torch.float64), torch.randn(96, 2, 2, 96, dtype=torch.float64)

    def step():
        x = start
        for _ in range(20):
            x = torch.tensordot(torch.tensordot(left, x, ([2], [0])), site, ([1, 2], [0, 3]))
            x = torch.tensordot(torch.tensordot(x, site, ([3, 1], [0, 3])), right, ([3, 1], [1, 2]))
            x = x / x.norm()
        return x

    return step


def program_quimb_lattice():
    import cotengra
    import quimb.tensor

    inputs, output, shapes, sizes = cotengra.utils.lattice_equation([8, 8], d_min=5, d_max=5)
    tree = cotengra.array_contract_tree(inputs, output, sizes, optimize="greedy").subtree_reconfigure()
    tensors = [
        quimb.tensor.Tensor(torch.rand(shape, dtype=torch.float64) * 0.2, inds=i)
        for shape, i in zip(shapes, inputs, strict=True)
    ]
    network = quimb.tensor.TensorNetwork(tensors)
    return lambda: network.contract(all, optimize=tree)


def coupled_cluster(make, basis):
    from pyscf import gto, scf

    solver = make(scf.RHF(gto.M(atom="N 0 0 0; N 0 0 1.1", basis=basis, verbose=0)).run(conv_tol=1e-12))
    integrals = solver.ao2mo()
    _, singles, doubles = solver.init_amps(integrals)
    return lambda: solver.energy(*solver.update_amps(singles, doubles, integrals), integrals)


def program_pyscf_gccsd():
    from pyscf import cc, scf

    return coupled_cluster(lambda field: cc.GCCSD(scf.addons.convert_to_ghf(field)), "cc-pvdz")


def program_pyscf_rccsd():
    from pyscf import cc

    return coupled_cluster(cc.CCSD, "cc-pvtz")


def program_numpy_fock():
    integrals, (orbitals, density) = numpy.random.randn(48, 48, 48, 48), numpy.random.randn(2, 48, 48)

    def step():
        for _ in range(5):
            fock = 2 * numpy.einsum("pqrs,rs->pq", integrals, density) - numpy.einsum(
                "prqs,rs->pq", integrals, density
            )
        return fock + numpy.einsum(
            "pi,qj,pqrs,rk,sl->ijkl", orbitals, orbitals, integrals, orbitals, orbitals, optimize=True
        )

    return step


def program_e3nn_tensor_product():
    from e3nn import o3

    features, harmonics = o3.Irreps("32x0e+32x1o+32x2e"), o3.Irreps.spherical_harmonics(2)
    paths = [
        (i, j, c)
        for i, (_, a) in enumerate(features)
        for j, (_, b) in enumerate(harmonics)
        for c in a * b
        if c in features
    ]
    product = o3.TensorProduct(
        features,
        harmonics,
        o3.Irreps([(32, c) for *_, c in paths]),
        [(i, j, n, "uvu", True) for n, (i, j, _) in enumerate(paths)],
        shared_weights=False,
        internal_weights=False,
    )
    x, offsets = torch.randn(4000, features.dim), torch.randn(4000, 3, requires_grad=True)
    weights = torch.randn(4000, product.weight_numel, requires_grad=True)
    return lambda: torch.autograd.grad(
        product(x, o3.spherical_harmonics(harmonics, offsets, True), weights).square().sum(),
        (offsets, weights),
    )[0]


def program_per_sample_gradients():
    weights, samples = {name: torch.randn(128, 4, 32) * 0.05 for name in "qkvo"}, torch.randn(32, 64, 128)

    def loss(weights, x):
        q, k, v = (torch.einsum("sc,chd->shd", x, weights[name]) for name in "qkv")
        mixed = torch.einsum("hst,thd->shd", torch.einsum("shd,thd->hst", q, k).softmax(-1), v)
        return torch.einsum("shd,chd->sc", mixed, weights["o"]).square().mean()

    return lambda: vmap(grad(loss), (None, 0))(weights, samples)["q"]


def program_vmap_elements():
    operands = torch.randn(20000, 8, 3, 3), torch.randn(20000, 8, 3), torch.rand(20000, 8)
    return lambda: vmap(lambda *xs: torch.einsum("qij,qj,q->i", *xs))(*operands)


def program_vmap_jacobians():
    form, points = torch.randn(24, 24, 24) * 0.1, torch.randn(256, 24)
    return lambda: vmap(jacrev(lambda z: torch.einsum("ijk,j,k->i", form, z, z).tanh()))(points)


def attention(q, k, v):
    return torch.einsum("bhij,bjhd->bihd", (torch.einsum("bihd,bjhd->bhij", q, k) / 8).softmax(-1), v)


def program_attention_eager():
    operands = torch.randn(3, 2, 1024, 8, 64)
    return lambda: attention(*operands)


def program_attention_compiled():
    operands, compiled = torch.randn(3, 2, 1024, 8, 64), torch.compile(attention)
    return lambda: compiled(*operands)


def trained(forward, parameters):
    parameters = list(parameters)
    return lambda: torch.autograd.grad(forward().float().square().mean(), parameters)[-1].float()


def quantum_volume(qubits, depth):
    from qiskit.circuit.library import quantum_volume

    return quantum_volume(qubits, depth, seed=0)


def program_library_qiskit_small_operator():
    from qiskit.quantum_info import Operator

    circuit = quantum_volume(4, 300)
    return lambda: Operator(circuit).data


def program_library_qiskit_large_operator():
    from qiskit.quantum_info import Operator

    circuit = quantum_volume(9, 9)
    return lambda: Operator(circuit).data


def program_library_pennylane_noisy():
    import pennylane

    @pennylane.qnode(pennylane.device("default.mixed", wires=8), diff_method=None)
    def circuit(weights):
        for layer in weights:
            for wire in range(8):
                pennylane.RY(layer[wire], wire)
                pennylane.DepolarizingChannel(0.01, wire)
            for wire in range(7):
                pennylane.CNOT([wire, wire + 1])
        return pennylane.probs(range(3))

    weights = numpy.random.randn(2, 8)
    return lambda: circuit(weights)


def program_library_pgmpy_factors():
    from pgmpy.factors.discrete import DiscreteFactor

    a, b = (
        DiscreteFactor(list("abc"), [2, 3, 2], numpy.random.rand(12)),
        DiscreteFactor(list("cd"), [2, 3], numpy.random.rand(6)),
    )
    return lambda: [a.product(b, inplace=False).marginalize(["c"], inplace=False) for _ in range(500)][
        -1
    ].values.sum()


def program_library_quimb_on_arrays():
    import cotengra
    import quimb.tensor

    inputs, output, shapes, sizes = cotengra.utils.lattice_equation([8, 8], d_min=5, d_max=5)
    tree = cotengra.array_contract_tree(inputs, output, sizes, optimize="greedy").subtree_reconfigure()
    network = quimb.tensor.TensorNetwork(
        [
            quimb.tensor.Tensor(numpy.random.rand(*shape) * 0.2, inds=i)
            for shape, i in zip(shapes, inputs, strict=True)
        ]
    )
    return lambda: numpy.asarray(network.contract(all, optimize=tree))


def program_library_xarray_weighted_mean():
    import xarray

    field = xarray.DataArray(numpy.random.randn(365, 90, 180), dims=("time", "lat", "lon"))
    weights = xarray.DataArray(numpy.cos(numpy.linspace(-1.5, 1.5, 90)), dims="lat")
    return lambda: field.weighted(weights).mean(("lat", "lon")).values


def program_library_mapped_file():
    import tempfile

    with tempfile.TemporaryFile() as file:
        frames = numpy.memmap(file, float, "w+", shape=(400, 64, 64))
    frames[:] = numpy.random.rand(*frames.shape)
    return lambda: numpy.asarray(numpy.einsum("tij,tjk->tik", frames, frames))


def program_library_tensorly_cp_on_tensors():
    import tensorly
    from tensorly.decomposition import parafac

    tensorly.set_backend("pytorch")
    tensorly.tenalg.set_backend("einsum")
    data = torch.rand(120, 120, 120, dtype=torch.float64)
    return lambda: parafac(data, 16, n_iter_max=10, init="random", random_state=0, tol=0).factors[0]


def program_library_esmfold_block():
    from transformers.models.esm.configuration_esm import TrunkConfig
    from transformers.models.esm.modeling_esmfold import EsmFoldTriangularSelfAttentionBlock

    block = EsmFoldTriangularSelfAttentionBlock(
        TrunkConfig(sequence_state_dim=256, pairwise_state_dim=128)
    ).eval()
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    sequence, pairs, mask = torch.randn(1, 96, 256), torch.randn(1, 96, 96, 128), torch.ones(1, 96)
    return torch.no_grad()(lambda: block(sequence, pairs.clone(), mask=mask)[1])


def program_library_skinning_with_matmul():
    poses, weights = torch.randn(64, 24, 4, 4, requires_grad=True), torch.rand(6890, 24)
    points = torch.randn(64, 6890, 4, 1, requires_grad=True)
    return trained(lambda: (weights @ poses.flatten(2)).view(64, -1, 4, 4) @ points, (points, poses))


def program_library_state_space_training():
    x, b, c = (torch.randn(2, 8, 64, 8, 64, requires_grad=True) for _ in range(3))
    decay, fading = (
        torch.rand(2, 8, 8, 64, 64, requires_grad=True),
        torch.rand(2, 8, 8, 64, requires_grad=True),
    )

    def forward():
        states = torch.einsum("bclhn,bhcl,bclhp->bchpn", b, fading, x)
        return torch.einsum("bclhn,bcshn,bhcls,bcshp->bclhp", c, b, decay, x) + torch.einsum(
            "bclhn,bchpn,bhcl->bclhp", c, states, fading
        )

    return trained(forward, (b, c, decay, fading, x))


def training(forward, leaves):
    inputs = list(leaves)

    def step():
        output = forward()
        gradients = torch.autograd.grad(output.sin().mean(), inputs, allow_unused=True)
        return [output, *(gradient for gradient in gradients if gradient is not None)]

    return step


def _encoder(model, batch, length):
    tokens = torch.randint(5, 100, (batch, length))
    return training(lambda: model.eval()(tokens).last_hidden_state, model.parameters())


def program_training_xlnet(small=False):
    from transformers import XLNetConfig, XLNetModel

    width = 32 if small else 256
    config = XLNetConfig(vocab_size=100, d_model=width, n_layer=2, n_head=4, d_inner=4 * width)
    return _encoder(XLNetModel(config), 4, 16 if small else 256)


def program_training_longformer(small=False):
    from transformers import LongformerConfig, LongformerModel

    width, length = (32, 32) if small else (256, 1024)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "max_position_embeddings": length + 2}
    config = LongformerConfig(
        vocab_size=100, num_hidden_layers=2, num_attention_heads=4, attention_window=length // 4, **sizes
    )
    return _encoder(LongformerModel(config), 1, length)


def program_training_x_transformers(small=False):
    from x_transformers import Decoder

    width = 32 if small else 256
    model, x = (
        Decoder(dim=width, depth=2, heads=4, rotary_pos_emb=True),
        torch.randn(2, 16 if small else 512, width),
    )
    return training(lambda: model(x), model.parameters())


def program_training_e3nn(small=False):
    """Training on forces, which differentiates twice."""
    from e3nn import o3

    irreps = o3.Irreps("4x0e + 4x1o" if small else "32x0e + 32x1o + 16x2e")
    harmonics = o3.Irreps.spherical_harmonics(2)
    product = o3.FullyConnectedTensorProduct(irreps, harmonics, irreps)
    edges = 10 if small else 2000
    features, vectors = irreps.randn(edges, -1), torch.randn(edges, 3, requires_grad=True)

    def forces():
        energy = product(features, o3.spherical_harmonics(harmonics, vectors, True)).tanh().sum()
        return torch.autograd.grad(energy, vectors, create_graph=True)[0]

    return training(forces, product.parameters())


def _decomposition(decompose, small):
    import tensorly

    tensorly.tenalg.set_backend("einsum")  # its backend_context raises on exit in tensorly 0.9
    tensor = torch.randn([12 if small else 160] * 3, dtype=torch.float64)

    def step():
        with tensorly.backend_context("pytorch"):
            return decompose(tensor)

    return step


def program_training_tensorly_cp(small=False):
    from tensorly.decomposition import parafac

    return _decomposition(
        lambda x: parafac(x, len(x) // 5, n_iter_max=5, init="random", random_state=0, tol=0).factors, small
    )


def program_training_tensorly_tucker(small=False):
    from tensorly.decomposition import tucker

    def decompose(x):
        core, factors = tucker(x, [len(x) // 6] * 3, n_iter_max=3, init="random", random_state=0, tol=0)
        return [core, *factors]

    return _decomposition(decompose, small)


def program_training_einops(small=False):
    from einops import einsum

    q, k, v = (torch.randn(2, 8 if small else 512, 8, 64, requires_grad=True) for _ in range(3))

    def attend():
        weights = (einsum(q, k, "b query h d, b key h d -> b h query key") / 8).softmax(-1)
        return einsum(weights, v, "b h query key, b key h d -> b query h d")

    return training(attend, [q, k, v])


def program_science_simdkalman_smoother():
    import simdkalman

    model = simdkalman.KalmanFilter([[1, 1], [0, 1]], numpy.diag([0.1, 0.01]), numpy.array([[1.0, 0.0]]), 1.0)
    series = numpy.random.randn(2000, 60).cumsum(1)
    return lambda: model.smooth(series).states.mean


def program_science_skrf_mixed_mode():
    import skrf

    band = skrf.Frequency(1, 20, 10001, "GHz")
    a, b = (
        skrf.Network(frequency=band, s=0.2 * numpy.random.randn(10001, 4, 8).view(complex)) for _ in range(2)
    )

    def step():
        chain = a**b
        chain.se2gmm(p=2)
        return chain.z

    return step


def program_science_skfem_elasticity():
    from skfem import Basis, ElementHex1, ElementVector, MeshHex
    from skfem.models.elasticity import linear_elasticity

    mesh, form = MeshHex().refined(3), linear_elasticity(1.0, 1.0)
    return lambda: form.assemble(Basis(mesh, ElementVector(ElementHex1()), intorder=3)).diagonal()


def program_science_tensornetwork_mera():
    import tensornetwork

    chi = 10
    h, u, w = numpy.random.randn(*[chi] * 6), numpy.random.randn(*[chi] * 4), numpy.random.randn(*[chi] * 3)
    legs = [
        [1, 2, 3, 4, 5, 6],
        [7, 8, 1, 2],
        [9, 10, 3, 11],
        [12, 13, 4, 5],
        [14, 15, 6, 11],
        [16, 7, -1],
        [8, 9, -2],
        [10, 17, -3],
        [16, 12, -4],
        [13, 14, -5],
        [15, 17, -6],
    ]
    order = [17, 1, 2, 4, 5, 9, 14, 3, 8, 6, 13, 11, 16, 7, 12, 10, 15]
    return lambda: tensornetwork.ncon(
        [h, u, u, u, u, w, w, w, w, w, w], legs, con_order=order, backend="numpy"
    )


def program_science_sweep_with_qr():
    """Our products and LAPACK's take turns, so two pools of threads share the cores."""
    sites, gate = numpy.random.randn(6, 200, 2, 200) / 20, numpy.random.randn(2, 2)

    def step():
        carry = numpy.eye(200)
        for site in sites:
            site = (
                numpy.tensordot(numpy.tensordot(carry, site, 1), gate, (1, 1))
                .transpose(0, 2, 1)
                .reshape(400, 200)
            )
            carry = numpy.linalg.qr(site / numpy.linalg.norm(site), "r")
        return carry.T @ carry

    return step


PROGRAMS = {
    name.removeprefix("program_"): function
    for name, function in (globals() | vars(models)).items()
    if name.startswith("program_")
}

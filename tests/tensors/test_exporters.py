"""Every exporter and tracer that torch ships gives the same graph before, during and after a patch."""

import contextlib
import io
import logging
import warnings

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import fasteinsum
from common import ROOT, python, slow
from helpers import jit


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.bilinear = torch.nn.Linear(8, 8), torch.nn.Bilinear(8, 8, 8)

    def forward(self, x):
        y = self.linear(x @ x.transpose(1, 2) @ x)
        y = torch.einsum("bij,bkj->bik", y, x) @ x + torch.tensordot(y, self.linear.weight, 1)
        return self.bilinear(y, x) @ self.linear.bias


X = torch.ones(3, 5, 8)
DYNAMIC = ({0: torch.export.Dim.AUTO},)


def operators(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


def exported(model, table, **options):
    program = torch.export.export(model, (X,), **options)
    return [
        operators(x.graph) + [str(x.range_constraints)] for x in (program, program.run_decompositions(table))
    ]


def onnx_operators(model, **options):
    import onnx

    torch.onnx.export(model, (X,), file := io.BytesIO(), verbose=False, **options)
    return [node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node]


def without_bilinear(model):
    """The older exporter has no rule for it."""
    model.bilinear = torch.nn.MSELoss(reduction="none")
    return model


def compiled(model, dynamic):
    from torch._dynamo.backends.common import aot_autograd

    graphs = []
    torch._dynamo.reset()
    record = lambda module, inputs: graphs.append(operators(module.graph)) or module
    call = torch.compile(model, backend=aot_autograd(fw_compiler=record), dynamic=dynamic, fullgraph=True)
    call(X), call(torch.ones(4, 5, 8))
    return graphs


def counted(model):
    with FlopCounterMode(display=False) as counter:
        model(X).sum().backward()
    return counter.get_flop_counts()["Global"]


def faked(model):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        return model(mode.from_tensor(X)).stride()


def in_inference_mode(tracer):
    return torch.inference_mode()(tracer)


TRACERS = {
    "export": lambda model: exported(model, None),
    "export, nothing decomposed": lambda model: exported(model, {}),
    "export, strict": lambda model: exported(model, {}, strict=True),
    "export, dynamic": lambda model: exported(model, None, dynamic_shapes=DYNAMIC),
    "export, in inference mode": in_inference_mode(lambda model: exported(model, {})),
    "draft_export": lambda model: operators(torch.export.draft_export(model, (X,)).graph),
    "onnx": onnx_operators,
    "onnx, dynamic": lambda model: onnx_operators(model, dynamic_shapes=DYNAMIC),
    "onnx, by TorchScript": lambda model: onnx_operators(without_bilinear(model), dynamo=False),
    "make_fx": lambda model: operators(make_fx(model)(X).graph),
    "make_fx, in inference mode": in_inference_mode(lambda model: operators(make_fx(model)(X).graph)),
    "make_fx, before dispatch": lambda model: operators(make_fx(model, pre_dispatch=True)(X).graph),
    "make_fx, symbolic": lambda model: operators(
        make_fx(model, tracing_mode="symbolic", _allow_non_fake_inputs=True)(X).graph
    ),
    "functionalize": lambda model: operators(make_fx(torch.func.functionalize(model))(X).graph),
    "symbolic_trace": lambda model: torch.fx.symbolic_trace(model).code,
    "jit.trace": lambda model: [node.kind() for node in jit.trace(model, X).inlined_graph.nodes()],
    "jit.script": lambda model: [node.kind() for node in jit.script(model).inlined_graph.nodes()],
    "compile": lambda model: compiled(model, False),
    "compile, dynamic": lambda model: compiled(model, True),
    "FlopCounterMode": counted,
    "FakeTensorMode": faked,
}


def outcomes():
    return {name: tracer(Model().eval()) for name, tracer in TRACERS.items()}


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    before = outcomes()
    for patch in lambda: fasteinsum.patch(numpy=True, matmul=True), contextlib.nullcontext:
        with patch():
            changed = {
                name: (outcome, before[name])
                for name, outcome in outcomes().items()
                if outcome != before[name]
            }
        assert not changed, changed


@slow
def test_every_tracer():
    """In a new process, since our kernels stay in the dispatcher."""
    python("-c", "import tensors.test_exporters as it; it.main()", cwd=ROOT / "tests")

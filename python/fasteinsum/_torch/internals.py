"""Every private name of torch's that the Python code depends on."""

from __future__ import annotations

import contextlib
import functools
import gc
import traceback
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._core.swap import copy_of

# Those that the functions below use. A torch that we do not know has to have them all.
PRIVATE_NAMES = [
    "backends.opt_einsum.m",
    "_C._dynamo.eval_frame._FrameAction.SKIP",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._get_tracing_state",
    "_C._get_dispatch_mode",
    "_C._TorchDispatchModeKey",
    "_ops._len_torch_dispatch_stack_pre_dispatch",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._functorch.get_unwrapped",
    "_C._functorch.is_batchedtensor",
    "_C._are_functorch_transforms_active",
    "_functorch.pyfunctorch.temporarily_clear_interpreter_stack",
    "_C._DisableFuncTorch",
    "_C._DisableAutocast",
    "_C._autograd._get_sequence_nr",
    "_C._current_autograd_node",
    "_C.DisableTorchFunction",
    "_fused_sdp_choice",
    "_TorchCompileInductorWrapper",
]


def _torchs_own(name: str) -> Any:
    """The function that torch.functional defines, even if another library has since wrapped it."""
    scope = vars(torch.functional)

    def is_it(found: object) -> bool:
        return type(found) is types.FunctionType and found.__globals__ is scope and found.__name__ == name

    found = scope.get(name)
    return found if is_it(found) else next(filter(is_it, gc.get_referrers(scope)), getattr(torch, name))


TORCH_EINSUM, TORCH_TENSORDOT = map(_torchs_own, ["einsum", "tensordot"])

original_einsum: Callable[..., torch.Tensor] = (
    copy_of(TORCH_EINSUM) if isinstance(TORCH_EINSUM, types.FunctionType) else TORCH_EINSUM
)
is_dynamo_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", bool
)


def opt_einsum_flag_scopes() -> tuple[dict[str, Any], ...]:
    """Assigning to a flag sets it on a wrapper, which hides the real one in the module behind it."""
    wrapper: Any = torch.backends.opt_einsum
    return vars(wrapper), vars(wrapper.m)


def script_as_einsum(function: Callable[..., Any]) -> None:
    with contextlib.suppress(AttributeError):  # torch is retiring TorchScript
        torch.jit._builtins._register_builtin(function, "aten::einsum")


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo then compiles neither its frames nor those that they call. This does not import it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def treat_as_constant(function: Callable[..., Any]) -> None:
    """Dynamo then calls it while it traces, and keeps the result."""
    vars(function)["_dynamo_marked_constant"] = True


def while_tracing() -> Any:
    """Dynamo's hook that calls a function as it traces. This imports Dynamo."""
    from torch._dynamo.comptime import comptime

    return comptime


class TracedFrame:
    """The variables of the frame that such a function was called from."""

    def __init__(self, context: Any) -> None:
        self._tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()

    def peek(self, name: str) -> Any:
        """A tuple or a dict, with each item as a tensor or a constant if it is one. This adds no guard."""
        items = self._tracer.symbolic_locals[name].items
        if isinstance(items, dict):
            return {key.vt.as_python_constant(): self._value_of(item) for key, item in items.items()}
        return tuple(map(self._value_of, items))

    @staticmethod
    def _value_of(variable: Any) -> Any:
        if not variable.is_realized():
            return variable.peek_value()
        if isinstance(variable, torch._dynamo.variables.TensorVariable):
            return variable.as_proxy().node.meta["example_value"]
        return variable.as_python_constant() if variable.is_python_constant() else variable

    def fetch(self, name: str, items_of: str, fetches: dict[int, list[str]]) -> None:
        """Copies a tuple, but an item in `fetches` becomes a tuple of what paths like "t().shape" give."""
        dynamo: Any = torch._dynamo

        def fetched(item: Any, path: str) -> Any:
            value, source = item.peek_value(), item.original_source()
            for word in path.split("."):
                value, source = (
                    getattr(value, word.removesuffix("()")),
                    dynamo.source.AttrSource(source, word.removesuffix("()")),
                )
                if word.endswith("()"):
                    value, source = value(), dynamo.source.CallFunctionNoArgsSource(source)
            if isinstance(
                value, torch.Tensor
            ):  # as for an array, no guard may rest on the new object's address
                source = dynamo.source.NumpyTensorSource(source)
            return dynamo.variables.VariableTracker.build(self._tracer, value, source)

        listed, variables = dynamo.variables.TupleVariable, self._tracer.symbolic_locals
        variables[name] = listed(
            [
                listed([fetched(item, path) for path in fetches[n]]) if n in fetches else item
                for n, item in enumerate(variables[items_of].items)
            ]
        )


def size_hint(size: Any) -> int:
    """A likely value of a size that may be symbolic. Asking adds no guard."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    return 64 if size.node.hint is None else int(size.node.hint)


def likely_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """Asking adds no guard, and torch.jit.trace neither records it nor warns of it."""
    if (tracing := torch._C._get_tracing_state()) is None:
        return tuple(map(size_hint, tensor.shape))
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return tuple(tensor.shape)
    finally:
        torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]


def is_recording() -> bool:
    """Whether one of torch's tracers is at work, as opposed to a mode that only watches."""
    keys: Any = torch._C._TorchDispatchModeKey
    is_early: Any = torch._ops._len_torch_dispatch_stack_pre_dispatch
    return any(map(torch._C._get_dispatch_mode, keys.__members__.values())) or bool(is_early())


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_jit_tracing() -> bool:
    return torch._C._get_tracing_state() is not None


def promoted(tensors: Iterable[torch.Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})


def start_of(tensor: torch.Tensor) -> object:
    """Equal for two tensors that begin at one place in one storage."""
    if is_wrapped(tensor) or tensor.layout != torch.strided:
        return id(tensor)
    return tensor.untyped_storage()._cdata, tensor.storage_offset()


def may_be_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view() or tensor.is_inference() or is_wrapped(tensor)


def is_wrapped(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """What torch.func's wrappers hold, with its mapped axes."""
    return unwrapped(torch._C._functorch.get_unwrapped(tensor)) if is_wrapped(tensor) else tensor


def is_mapped(tensor: torch.Tensor) -> bool:
    functorch = torch._C._functorch
    return is_wrapped(tensor) and (
        functorch.is_batchedtensor(tensor) or is_mapped(functorch.get_unwrapped(tensor))
    )


def requires_grad_at_any_level(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or (
        is_wrapped(tensor) and requires_grad_at_any_level(torch._C._functorch.get_unwrapped(tensor))
    )


def is_plain_or_traced(tensor: object) -> bool:
    """Whether it is a tensor of no subclass, or stands for one while a tracer runs."""
    kind = type(tensor)
    return kind in (torch.Tensor, torch.nn.Parameter) or kind.__module__.startswith("torch._subclasses.")


def is_under_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def without_transforms() -> Any:
    """As if the code stood before them all, so an autograd Function may be applied too."""
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def outside_transforms() -> Any:
    return torch._C._DisableFuncTorch()


def writes_out_scores(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, is_causal: bool
) -> bool:
    """Whether scaled_dot_product_attention would. Where torch cannot say, it may."""
    if query.device.type not in ("cpu", "cuda", "xpu") or is_under_transform():
        return True
    math: int = torch.nn.attention.SDPBackend.MATH.value
    return torch._fused_sdp_choice(query, key, value, mask, 0.0, is_causal) == math


def is_operator(target: object) -> bool:
    """One of torch.ops, or one that holds graphs."""
    return isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def next_node_number() -> int:
    """Each thread numbers the autograd nodes that it makes."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_node() -> Any:
    return torch._C._current_autograd_node()


def saved_result(node: Any) -> torch.Tensor:
    result: torch.Tensor = node._saved_result
    return result


has_function_mode = torch._C._is_torch_function_mode_enabled


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


def without_autocast() -> Any:
    """On every device."""
    return torch._C._DisableAutocast()


def inductor(graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
    dynamic = None
    return torch._TorchCompileInductorWrapper(options.get("mode"), options.get("options"), dynamic)(
        graph, inputs
    )


@functools.cache
def _inductors_own_call() -> Any:
    return torch._TorchCompileInductorWrapper.__call__


def _compiles_for_this_process(wrapper: Any) -> bool:
    """What is compiled ahead of time may be loaded by a process that lacks our operator."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    is_saved = torch._dynamo.config.caching_precompile or any(
        frame.f_globals.get("__name__") == "torch._dynamo.aot_compile" for frame in frames
    )
    return type(wrapper) is torch._TorchCompileInductorWrapper and not is_saved


def precede_inductor(rewrite: Callable[[torch.fx.GraphModule], None] | None) -> None:
    """Lets a function change each graph that plain torch.compile hands to Inductor, or ends that."""
    own_call = _inductors_own_call()

    def compile_rewritten(self: Any, graph: torch.fx.GraphModule, *args: Any, **options: Any) -> Any:
        if rewrite and _compiles_for_this_process(self):
            rewrite(graph)
        return own_call(self, graph, *args, **options)

    wrapper: Any = torch._TorchCompileInductorWrapper
    wrapper.__call__ = compile_rewritten if rewrite else own_call

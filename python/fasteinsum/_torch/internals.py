"""Every private name of torch's that the Python code depends on."""

from __future__ import annotations

import gc
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._swap import copy_of


def _torchs_own(name: str) -> types.FunctionType:
    """The function that torch.functional defines, even if another library has since wrapped it."""
    scope = vars(torch.functional)

    def is_it(found: object) -> bool:
        return type(found) is types.FunctionType and found.__globals__ is scope and found.__name__ == name

    found: types.FunctionType = scope[name]
    return found if is_it(found) else next(filter(is_it, gc.get_referrers(scope)))


TORCH_EINSUM, TORCH_TENSORDOT = map(_torchs_own, ["einsum", "tensordot"])
# Its code in a function of its own, which patching does not touch.
original_einsum: Callable[..., torch.Tensor] = copy_of(TORCH_EINSUM)


def opt_einsum_flag_scopes() -> tuple[dict[str, Any], ...]:
    """Assigning to a flag sets it on a wrapper, which hides the real one in the module behind it."""
    wrapper: Any = torch.backends.opt_einsum
    return vars(wrapper), vars(wrapper.m)


def forget_dispatch() -> None:
    """The Python dispatcher remembers which of an operator's kernels it found, even once it is gone."""
    for operator in (
        torch.ops.aten.einsum.default,
        torch.ops.aten.tensordot.default,
        torch.ops.aten.tensordot.out,
    ):
        operator._dispatch_cache.clear()


def script_as_einsum(function: Callable[..., Any]) -> None:
    torch.jit._builtins._register_builtin(function, "aten::einsum")


def hide_from_dynamo(code: types.CodeType) -> None:
    """Dynamo then compiles neither this code's frames nor those that they call. This does not import it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def size_hint(size: Any) -> int:
    """A likely value of a size that may be symbolic. Asking adds no guard."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    return 64 if size.node.hint is None else int(size.node.hint)


class CheckpointPlace(NamedTuple):
    region: Any  # one object for a checkpointed call and its recomputations
    position: int  # how many tensors this pass has saved so far
    recomputing: bool


def checkpoint_place() -> CheckpointPlace | None:
    """Where we are inside a non-reentrant torch.utils.checkpoint, if in one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if not hooks or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = inspect.unwrap(hooks[0])
    captured = {
        name: cell.cell_contents
        for name, cell in zip(pack.__code__.co_freevars, pack.__closure__, strict=True)
    }
    if "frame" in captured:
        return CheckpointPlace(captured["frame"], len(captured["frame"].weak_holders), False)
    region = captured["target_frame_ref"]()
    return CheckpointPlace(region, region.recomp_counter[captured["gid"]], True)


def is_wrapped(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """What torch.func's wrappers hold, with its mapped axes."""
    return unwrapped(torch._C._functorch.get_unwrapped(tensor)) if is_wrapped(tensor) else tensor


def outside_transforms() -> Any:
    return torch._C._DisableFuncTorch()


def next_node_number() -> int:
    """Each thread numbers the autograd nodes that it makes."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


def inductor(graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
    dynamic = None
    return torch._TorchCompileInductorWrapper(options.get("mode"), options.get("options"), dynamic)(
        graph, inputs
    )


_compile_with_inductor: Any = torch._TorchCompileInductorWrapper.__call__


def precede_inductor(rewrite: Callable[[torch.fx.GraphModule], None] | None) -> None:
    """Lets a function change each graph that plain torch.compile hands to Inductor, or ends that."""

    def compile_rewritten(self: Any, graph: torch.fx.GraphModule, *args: Any, **options: Any) -> Any:
        # A subclass compiles ahead of time, for a process that may not have our operator.
        if rewrite and type(self) is torch._TorchCompileInductorWrapper:
            rewrite(graph)
        return _compile_with_inductor(self, graph, *args, **options)

    wrapper: Any = torch._TorchCompileInductorWrapper
    wrapper.__call__ = compile_rewritten if rewrite else _compile_with_inductor

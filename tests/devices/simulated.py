"""Builds and loads simulated_device.cpp, for `pytest --simulate --device mps`."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

SOURCE = Path(__file__).with_name("simulated_device.cpp")
_library = None


def built():
    """The first process compiles it, before any worker starts."""
    root, target = Path(torch.__file__).parent, SOURCE.parents[2] / f"build/device-{torch.__version__}.so"
    if not target.exists() or target.stat().st_mtime < SOURCE.stat().st_mtime:
        target.parent.mkdir(exist_ok=True)
        headers = [f"-isystem{root}/include", f"-isystem{root}/include/torch/csrc/api/include"]
        flags = ["-std=c++20", "-fPIC", "-shared", "-DAT_PER_OPERATOR_HEADERS", *headers]
        subprocess.run(
            ["c++", *flags, SOURCE, f"-L{root}/lib", "-lc10", "-ltorch_cpu", "-o", target], check=True
        )
    return target


def simulate(device):
    global _library
    if device == "cpu" or torch.accelerator.current_accelerator() or torch.version.cuda:
        raise pytest.UsageError(
            "--simulate needs --device cuda, mps or xpu, and a torch that is built for no GPU"
        )
    _library = ctypes.CDLL(str(built()))
    _library.take_launches.restype = ctypes.c_char_p
    _library.simulate(device.encode())
    for module in torch.cuda, torch.xpu:
        module._lazy_init = lambda: None
    if device != "cuda":
        torch.nn.functional.scaled_dot_product_attention = unfused_attention


def unfused_attention(query, key, value, attn_mask=None, **options):
    """A torch that is built without MPS or XPU fails while it looks for a fused kernel there."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, attn_mask, **options)[0]


def launches_of(call):
    """The names of the kernels that it launches, and the bytes that they copy."""
    if _library is None:
        pytest.skip("needs --simulate")
    _library.take_launches()
    call()
    lines = [line.split() for line in _library.take_launches().decode().splitlines()]
    return [name for name, _ in lines], sum(int(copied) for _, copied in lines)

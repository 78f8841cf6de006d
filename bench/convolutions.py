"""Cases of convolutions for kinds.py. Each is a name, our call and torch's."""

import functools

import torch
from torch import randn
from torch.nn import Conv1d, Conv2d, Conv3d, ConvTranspose2d

from patching import under_patch, with_gradients


def convolution(name, layer, *shape, dtype=torch.float32, train=False, channels_last=False):
    layer, x = layer.to(dtype).requires_grad_(train), randn(shape).to(dtype)
    if channels_last:
        layer, x = layer.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    call = functools.partial(layer, x)
    return under_patch(name, with_gradients(call, x.requires_grad_(), *layer.parameters()) if train else call)


def group_convolutions():
    yield convolution("decoder, 3 by 3", Conv2d(128, 128, 3, padding=1), 1, 128, 128, 128)
    yield convolution("UNet, 3 by 3", Conv2d(320, 320, 3, padding=1), 1, 320, 64, 64)
    yield convolution("UNet, small map", Conv2d(1280, 1280, 3, padding=1), 2, 1280, 8, 8)
    yield convolution(
        "channels last", Conv2d(64, 64, 3, padding=1, bias=False), 8, 64, 56, 56, channels_last=True
    )
    yield convolution("stride 2", Conv2d(128, 256, 3, 2, 1), 4, 128, 28, 28)
    yield convolution("1 by 1", Conv2d(256, 64, 1), 8, 256, 56, 56)
    yield convolution("patches", Conv3d(3, 384, (2, 14, 14), (2, 14, 14)), 512, 3, 2, 14, 14)
    yield convolution("depthwise", Conv2d(96, 96, 7, padding=3, groups=96), 4, 96, 56, 56)
    yield convolution(
        "depthwise, training", Conv2d(96, 96, 3, padding=1, groups=96), 8, 96, 28, 28, train=True
    )
    yield convolution("short depthwise", Conv1d(2048, 2048, 4, padding=3, groups=2048), 1, 2048, 16)
    yield convolution("volume", Conv3d(16, 16, 3, padding=1), 1, 16, 24, 48, 48)
    yield convolution("transposed", ConvTranspose2d(128, 64, 4, 2, 1), 4, 128, 32, 32)
    yield convolution("training", Conv2d(64, 64, 3, padding=1), 16, 64, 32, 32, train=True)
    yield convolution("bfloat16", Conv2d(320, 320, 3, padding=1), 1, 320, 32, 32, dtype=torch.bfloat16)
    yield convolution("float16", Conv2d(64, 64, 3, padding=1), 1, 64, 32, 32, dtype=torch.float16)
    yield convolution(
        "float64, dilated", Conv2d(32, 32, 3, padding=2, dilation=2), 2, 32, 64, 64, dtype=torch.float64
    )
    yield convolution("tiny", Conv2d(1, 4, 3), 1, 1, 8, 8)

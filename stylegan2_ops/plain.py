"""The operations in plain PyTorch: the reference for the kernels, and the fast path on a CPU."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

SLOPE = 0.2
GAIN = math.sqrt(2)


def bias_act(x: Tensor, bias: Tensor, clamp: float) -> Tensor:
    y = functional.leaky_relu_(x + _per_channel(bias, x), SLOPE).mul_(GAIN)
    return y.clamp_(-clamp, clamp) if clamp < math.inf else y


def gate(x: Tensor, bias: Tensor | None, y: Tensor, clamp: float, summed: bool) -> tuple[Tensor, Tensor | None]:
    if bias is not None:
        x = x + _per_channel(bias, x)
    out = torch.ops.aten.leaky_relu_backward(x, y, SLOPE, True).mul_(GAIN)
    if clamp < math.inf:
        out.masked_fill_(y.abs() >= clamp, 0)
    return out, channel_sums(out) if summed else None


def channel_sums(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.ndim)])


def upfirdn2d(x: Tensor, taps: tuple[float, ...], up: int, down: int, pad: int, size: tuple[int, int]) -> Tensor:
    """One depthwise convolution. `pad` goes before the first pixel; `size` decides what goes after the last."""
    if up > 1:  # a transposed convolution would skip these zeros, but a depthwise one is 10x slower in bfloat16
        shape = *x.shape[:2], *((n - 1) * up + 1 for n in x.shape[2:])
        spread = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last).zero_()
        spread[..., ::up, ::up] = x
        x = spread
    bottom, right = ((out - 1) * down + len(taps) - pad - n for out, n in zip(size, x.shape[2:], strict=True))
    if not 0 <= pad == bottom == right:
        x, pad = functional.pad(x, (pad, right, pad, bottom)), 0
    weight = _filter(taps[::-1], x.shape[1], x.dtype, x.device)
    return functional.conv2d(x, weight, stride=down, padding=pad, groups=x.shape[1])


def _per_channel(bias: Tensor, x: Tensor) -> Tensor:
    return bias.to(x.dtype).view(-1, *[1] * (x.ndim - 2))


@cache
def _filter(taps: tuple[float, ...], channels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    row = torch.tensor(taps, dtype=torch.float64, device="cpu")
    return torch.outer(row, row).repeat(channels, 1, 1, 1).to(dtype).to(device)

"""StyleGAN2's operations, differentiable to any order.

Each is linear or piecewise linear, so its gradient is the same operation with other arguments.
CUDA tensors go to `kernels`, all others to `plain`; `backend(device)` says which and why.

The other modules are what any StyleGAN2 program needs: checkpoint and picture files, options, devices and runs.
"""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import kernels, plain

__all__ = ["backend", "conv2d", "fused_bias_act", "upfirdn2d"]


def backend(device: torch.device) -> str:
    """Which implementation serves this device, and why."""
    obstacle = kernels.obstacle(device)
    return f"plain PyTorch ops ({obstacle})" if obstacle else "CUDA kernels"


def fused_bias_act(x: Tensor, bias: Tensor, clamp: float = math.inf) -> Tensor:
    """sqrt(2) * leaky_relu(x + bias, 0.2), clamped. x is (B, C) or (B, C, H, W); bias is (C,)."""
    if x.ndim not in (2, 4) or bias.shape != x.shape[1:2] or bias.device != x.device:
        raise ValueError(f"a bias {bias.shape} on {bias.device} does not fit {x.shape} on {x.device}")
    return _BiasAct.apply(x, bias, clamp)


def upfirdn2d(x: Tensor, taps: tuple[float, ...], up: int = 1, down: int = 1, pad: tuple[int, int] = (0, 0)) -> Tensor:
    """Along H and W: put up - 1 zeros after each pixel, pad, convolve with taps, keep every down-th."""
    size = tuple((n * up + sum(pad) - len(taps)) // down + 1 for n in x.shape[2:])
    if x.ndim != 4 or min(size) < 1:
        raise ValueError(f"cannot filter {x.shape} with {len(taps)} taps and padding {pad}")
    return _UpFirDn.apply(x, taps, up, down, pad[0], size)


def conv2d(x: Tensor, weight: Tensor, stride: int = 1, padding: int = 0, transposed: bool = False) -> Tensor:
    """torch's conv2d or conv_transpose2d in x's precision, with a fast second derivative."""
    return _Conv.apply(x, weight.to(x.dtype), stride, padding, transposed, (0, 0))


def _ops(x: Tensor) -> ModuleType:
    return kernels if x.dtype in kernels.TYPES and x.numel() and not kernels.obstacle(x.device) else plain


class _BiasAct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, clamp: float) -> Tensor:
        y = _ops(x).bias_act(x, bias, clamp)
        ctx.save_for_backward(y)
        ctx.clamp = clamp
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *_Gate.apply(dy, None, *ctx.saved_tensors, ctx.clamp, ctx.needs_input_grad[1]), None


class _Gate(torch.autograd.Function):
    """(x + bias) times the activation's slope where it gave y, and the sum of that per channel.

    This linear map is its own transpose.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, y: Tensor, clamp: float, summed: bool
    ) -> tuple[Tensor, Tensor | None]:
        ctx.save_for_backward(y)
        ctx.set_materialize_grads(False)
        ctx.clamp = clamp
        return _ops(x).gate(x, bias, y, clamp, summed)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_sum: Tensor | None) -> tuple[Tensor | None, ...]:
        (y,) = ctx.saved_tensors
        d_out = torch.zeros_like(y) if d_out is None else d_out
        return *_Gate.apply(d_out, d_sum, y, ctx.clamp, ctx.needs_input_grad[1]), None, None, None


class _UpFirDn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, taps: tuple[float, ...], up: int, down: int, pad: int, size: tuple[int, int]
    ) -> Tensor:
        ctx.transpose = taps[::-1], down, up, len(taps) - 1 - pad, tuple(x.shape[2:])
        return _ops(x).upfirdn2d(x, taps, up, down, pad, size)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _UpFirDn.apply(dy, *ctx.transpose), None, None, None, None, None


class _Conv(torch.autograd.Function):
    """torch differentiates a convolution's gradient through a convolution whose filter is as large
    as the image. Writing that gradient as a transposed convolution keeps to the ordinary kernels."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, stride: int, padding: int, transposed: bool, extra: tuple[int, int]
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.size = x.shape[2:]
        ctx.geometry = [stride] * 2, [padding] * 2, [1, 1], transposed, extra, 1
        return torch.convolution(x, weight, None, *ctx.geometry)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        (stride, _), (padding, _), _, transposed, _, _ = ctx.geometry
        dx = d_weight = None
        if ctx.needs_input_grad[0]:
            skipped = [(n + 2 * padding - k) % stride for n, k in zip(ctx.size, weight.shape[2:], strict=True)]
            dx = _Conv.apply(dy, weight, stride, padding, not transposed, (0, 0) if transposed else skipped)
        if ctx.needs_input_grad[1]:
            d_weight = torch.ops.aten.convolution_backward(dy, x, weight, None, *ctx.geometry, [False, True, False])[1]
        return dx, d_weight, None, None, None, None

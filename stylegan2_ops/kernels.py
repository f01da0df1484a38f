"""The functions of `plain`, on the kernels in kernels.cu.

A variant is compiled on first use, and must agree with `plain` on random numbers before it sees yours.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from . import launcher, plain

TYPES = {torch.float32: "float", torch.float16: "Half", torch.bfloat16: "BFloat16"}
ROWS = 16  # of the bias-activation's matrix, per thread
TILES = {False: (2, 2), True: (8, 2)}  # upfirdn2d's outputs per thread, for channels_last and for NCHW


@cache
def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot serve this device, if they cannot."""
    if device.type != "cuda" or torch.version.hip:
        return "not an NVIDIA GPU"
    try:
        _bias_act_variant(device, torch.float32, 4, False, False)
    except (ImportError, OSError, RuntimeError) as error:
        return str(error).partition("\n")[0] or type(error).__name__
    return None


def bias_act(x: Tensor, bias: Tensor, clamp: float) -> Tensor:
    planar = _is_planar(x)
    x = _dense(x, planar)
    return _bias_act_variant(x.device, x.dtype, _lanes(x, planar), planar, False)(x, bias, None, clamp, False)[0]


def gate(x: Tensor, bias: Tensor | None, y: Tensor, clamp: float, summed: bool) -> tuple[Tensor, Tensor | None]:
    planar = _is_planar(y)
    x, y = _dense(x, planar), _dense(y, planar)
    return _bias_act_variant(x.device, x.dtype, _lanes(x, planar), planar, True)(x, bias, y, clamp, summed)


def upfirdn2d(x: Tensor, taps: tuple[float, ...], up: int, down: int, pad: int, size: tuple[int, int]) -> Tensor:
    if x.shape[1] * max(math.prod(x.shape[2:]), math.prod(size)) >= 2**30:  # the kernel indexes an image with int
        return plain.upfirdn2d(x, taps, up, down, pad, size)
    planar = _is_planar(x)
    lanes = 1 if planar else _lanes(x, planar)
    return _upfirdn2d_variant(x.device, x.dtype, lanes, planar, taps, up, down, pad)(_dense(x, planar), size)


@cache
def _bias_act_variant(
    device: torch.device, dtype: torch.dtype, lanes: int, planar: bool, gated: bool
) -> Callable[..., tuple[Tensor, Tensor | None]]:
    launch = launcher.build(
        device, KERNEL="BIAS_ACT", TYPE=TYPES[dtype], LANES=lanes, ROWS=ROWS, PLANAR=int(planar), GATED=int(gated)
    )

    def run(
        x: Tensor, bias: Tensor | None, y: Tensor | None, clamp: float, summed: bool
    ) -> tuple[Tensor, Tensor | None]:
        plane = math.prod(x.shape[2:]) if planar else 1
        width = x.shape[1] * plane
        rows, columns, out = x.numel() // width, width // lanes, torch.empty_like(x)
        groups = -(-rows // ROWS)
        # In NCHW the partial sums would be nearly as large as the tensor, so a second pass is cheaper.
        parts = x.new_empty(groups, width, dtype=torch.float32) if summed and not planar else None
        bias = None if bias is None else bias.float().contiguous()
        limit = torch.tensor(clamp, dtype=dtype, device="cpu").item()  # as y stores it
        launch(groups * columns, x, bias, y, out, parts, rows, columns, plane // lanes, plain.SLOPE, plain.GAIN, limit)
        return out, plain.channel_sums(out if parts is None else parts) if summed else None

    x, y = _probe(device, dtype, lanes, planar, (5, 2 * lanes)), _probe(device, dtype, lanes, planar, (5, 2 * lanes), 1)
    bias = torch.linspace(-1, 1, x.shape[1], dtype=torch.float32, device=device)
    out, sums = run(x, bias, y if gated else None, 2.0, gated)
    if sums is None:
        _verify(out, plain.bias_act(x.float(), bias, 2.0))
    else:
        expected, _ = plain.gate(x.float(), bias, y.float(), 2.0, False)
        _verify(out, expected)
        _verify(sums, plain.channel_sums(expected))
    return run


@cache
def _upfirdn2d_variant(
    device: torch.device,
    dtype: torch.dtype,
    lanes: int,
    planar: bool,
    taps: tuple[float, ...],
    up: int,
    down: int,
    pad: int,
) -> Callable[[Tensor, tuple[int, int]], Tensor]:
    tile_h, tile_w = (math.lcm(side, up) for side in TILES[planar])
    geometry = {"TAPS": ",".join(map(str, taps)), "UP": up, "DOWN": down, "PAD": f"({pad})"}
    launch = launcher.build(
        device, KERNEL="UPFIRDN2D", TYPE=TYPES[dtype], LANES=lanes, TILE_H=tile_h, TILE_W=tile_w, **geometry
    )

    def run(x: Tensor, size: tuple[int, int]) -> Tensor:
        batch, channels, height, width = x.shape
        images, depth = (batch * channels, 1) if planar else (batch, channels // lanes)
        layout = torch.contiguous_format if planar else torch.channels_last
        out = torch.empty(batch, channels, *size, dtype=dtype, device=device, memory_format=layout)
        tiles = -(-size[0] // tile_h) * -(-size[1] // tile_w)
        launch(images * tiles * depth, x, out, images, height, width, depth, *size)
        return out

    x = _probe(device, dtype, lanes, planar, (19 + abs(pad), 11 + abs(pad)))
    size = x.shape[2] * up // down + 1, x.shape[3] * up // down + 1
    _verify(run(x, size).cpu(), plain.upfirdn2d(x.float().cpu(), taps, up, down, pad, size))
    return run


def _is_planar(x: Tensor) -> bool:
    return x.ndim == 4 and x.is_contiguous() and x.shape[2:] != (1, 1)


def _dense(x: Tensor, planar: bool) -> Tensor:
    """x without gaps, in NCHW or channels_last, starting where a 16-byte load can."""
    x = x.contiguous(memory_format=torch.contiguous_format if planar or x.ndim == 2 else torch.channels_last)
    return x.clone() if x.data_ptr() % 16 else x


def _lanes(x: Tensor, planar: bool) -> int:
    widest = 16 // x.element_size()
    return 1 if (math.prod(x.shape[2:]) if planar else x.shape[1]) % widest else widest


def _probe(
    device: torch.device, dtype: torch.dtype, lanes: int, planar: bool, size: tuple[int, int], seed: int = 0
) -> Tensor:
    x = torch.randn(3, 3 * lanes, *size, generator=torch.Generator().manual_seed(seed), device="cpu")
    return _dense(x.to(device, dtype), planar)


def _verify(actual: Tensor, expected: Tensor) -> None:
    tolerance = max(2 * torch.finfo(actual.dtype).eps, 1e-5) * expected.abs().max()
    if not (actual.float() - expected).abs().max() <= tolerance:
        raise RuntimeError("a CUDA kernel of stylegan2_ops disagrees with its plain version")

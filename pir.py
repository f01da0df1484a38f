"""PIR: Few-shot Image Generation via Style Adaptation and Content Preservation.

He, Yang, Liu and Lin, arXiv 2311.18169. Equation numbers are the paper's.

    python pir.py --source ffhq.pt --target data/sketches
    python pir.py sample --source runs/sketches/generator.pt --out samples
    python pir.py translate --source runs/sketches/generator.pt --out drawn my-pictures

A copy G_T of a pretrained generator G_S learns the style of a few pictures from a discriminator D.
To keep G_S's content, a translator F must be able to rebuild each of G_S(z) and G_T(z) from the
other's content and its own style. For the method alone, read "Losses" and "The three steps".
"""

import argparse
import copy
import ctypes
import hashlib
import io
import math
import os
import pickle
import pickletools
import platform
import re
import signal
import socket
import sys
import time
import warnings
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import MISSING, asdict, dataclass, field, fields
from http.client import HTTPException
from importlib.resources import files
from itertools import pairwise
from pathlib import Path, PosixPath
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from torch import Tensor, nn
from torch.nn import functional as fn
from tqdm import tqdm

from stylegan2_ops import backend, conv2d, fused_bias_act, upfirdn2d

# ======================================================================================================================
# Settings
# ======================================================================================================================


class UserError(Exception):
    """A problem that the user can fix. The command line prints it as one line."""


def setting(default: Any, help: str, low: float = 0, high: float = 1e9, choices: tuple[Any, ...] = ()) -> Any:
    return field(default=default, metadata={"help": help, "low": low, "high": high, "choices": choices})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(kw_only=True)
class Options:
    """A command's settings. Each field is also a flag, and is checked against its range."""

    source: str = setting(MISSING, "a StyleGAN2 checkpoint: a file, a URL, or a name such as ffhq256")
    device: str = setting("auto", "cpu, cuda, cuda:N or mps; auto takes the best that there is")

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, name = getattr(self, spec.name), flag(spec.name)
            low, high, choices = (spec.metadata[key] for key in ("low", "high", "choices"))
            if spec.type in (int, float) and not low <= value <= high:
                raise UserError(f"{name} must be between {low:,.10g} and {high:,.10g}, not {value}")
            if choices and value not in choices:
                raise UserError(f"{name} must be one of {', '.join(map(str, choices))}, not {value}")


@dataclass(kw_only=True)
class Settings(Options):
    """Adapt a generator to a few pictures. Other commands: sample, translate."""

    target: str = setting(MISSING, "a folder of pictures, or one picture")
    out: str = setting("", "the run's folder (default: runs/<target's name>)")
    recipe: str = setting("fast", "which defaults the settings below take", choices=("fast", "paper"))
    steps: int = setting(500, "iterations; a larger number extends a finished run", low=1)
    batch: int = setting(4, "images in each step", low=1, high=1024)
    seed: int = setting(0, "decides every random choice", high=2**32 - 1)
    precision: str = setting(
        "auto", "auto is bfloat16 where the hardware has it", choices=("auto", "float32", "bfloat16")
    )
    save_every: float = setting(60.0, "seconds between saves")

    shift: float = setting(1.3, "how far latents first move toward a near domain; 1 is as far as fits best", high=4)
    lr_g: float = setting(0.003, "the generator's learning rate", high=1)
    lr_d: float = setting(0.00188, "the discriminator's learning rate", high=1)
    patches: str = setting("vgg", "whose features the patch-level discriminator reads", choices=("vgg", "d"))
    image_every: int = setting(2, "iterations between those with the image-level discriminator", low=1)
    anchors: bool = setting(False, "the image-level discriminator sees only latents near one anchor per picture")
    mixing: float = setting(0.0, "chance of style mixing", high=1)
    r1: float = setting(10.0, "gamma of the R1 penalty, applied every 16 iterations")
    path_length: float = setting(0.0, "weight of the path-length penalty, applied every 4 iterations")
    average: float = setting(0.99, "decay of the averaged generator", high=1)

    keep: float = setting(
        0.28, "how much of the source's content to keep, by adjusting lambda1; 0 fixes lambda1", high=1
    )
    lambda1: float = setting(30.0, "weight of the paired reconstruction, at the start")
    settle: float = setting(0.6, "when lambda1 falls, G_T's learning rate falls with it, to this power", high=2)
    rec_every: int = setting(4, "iterations between those with L_rec and steps of F", low=1)
    reuse: bool = setting(True, "the three steps share one batch of generated images")
    f_steps: int = setting(1, "steps of F in an iteration that has any", low=1, high=100)
    f_width: int = setting(16, "channels of F's first layer", low=1, high=256)
    f_kernel: int = setting(3, "size of F's up-convolutions", choices=(3, 5))
    f_momentum: float = setting(0.5, "beta1 of F's Adam", high=0.99)
    f_warmup: int = setting(100, "steps of F as a pixel autoencoder before the first iteration")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reuse and self.mixing:
            raise UserError("--mixing needs --no-reuse, since a mixed image has no single latent to pair by")


# The defaults above are the recipe "fast". These are the paper's, or its authors' where it is silent.
RECIPES: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        steps=5000, shift=0.0, lr_g=0.0016, patches="d", image_every=4, anchors=True, mixing=0.9,
        path_length=2.0, average=0.99778, lambda1=0.6, keep=0.0, settle=0.0, rec_every=1, reuse=False,
        f_steps=4, f_width=64, f_kernel=5, f_momentum=0.0, f_warmup=0,
    ),
}  # fmt: skip


def recipe(name: str = "fast", /, **changes: Any) -> Settings:
    return Settings(**{"recipe": name, **RECIPES.get(name, {}), **changes})


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise UserError(f"--device must be auto, cpu, cuda, cuda:N or mps, not {name}")
    try:
        device = torch.empty(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device {name} is not available: {reason(error)}") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    on_gpu = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    on_cpu = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if on_gpu or on_cpu else torch.float32


def batch_size(size: int, device: torch.device) -> int:
    """How many images of this size keep the device busy."""
    return max((2**20 if device.type == "cuda" else 2**16) // size**2, 1)


def reason(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


# ======================================================================================================================
# StyleGAN2 (Karras et al. 2020)
#
# Weights are float32. A network's `precision` is that of its activations; images and logits are float32 again.
# ======================================================================================================================

BLUR = (1 / 8, 3 / 8, 3 / 8, 1 / 8)
BLUR_UP = tuple(2 * tap for tap in BLUR)  # makes up for the zeros that upsampling inserts


def channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).contiguous(memory_format=torch.channels_last)


class Linear(nn.Module):
    """A dense layer with an equalised learning rate."""

    def __init__(self, c_in: int, c_out: int, activate: bool = False, rate: float = 1, bias: float = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.normal(0, 1 / rate, (c_out, c_in)))
        self.bias = nn.Parameter(torch.full((c_out,), float(bias)))
        self.activate, self.rate, self.gain = activate, rate, rate / math.sqrt(c_in)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.addmm(self.bias, x, self.weight.T, beta=self.rate, alpha=self.gain)
        return fn.leaky_relu(x, 0.2) * math.sqrt(2) if self.activate else x


class Conv(nn.Module):
    """A convolution with an equalised learning rate; `down` blurs and halves."""

    def __init__(
        self, c_in: int, c_out: int, k: int, down: bool = False, activate: bool = True, clamp: float = math.inf
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.normal(0, 1, (c_out, c_in, k, k)))
        self.bias = nn.Parameter(torch.zeros(c_out)) if activate else None
        self.k, self.down, self.clamp, self.gain = k, down, clamp, 1 / math.sqrt(c_in * k * k)

    def forward(self, x: Tensor) -> Tensor:
        weight, pad = self.weight * self.gain, (self.k // 2 + 1, (self.k + 1) // 2)
        if not self.down:
            x = conv2d(x, weight, padding=self.k // 2)
        elif self.k == 1:  # blur only the pixels that are kept
            x = conv2d(upfirdn2d(x, BLUR, down=2, pad=pad), weight)
        else:
            x = conv2d(upfirdn2d(x, BLUR, pad=pad), weight, stride=2)
        return x if self.bias is None else fused_bias_act(x, self.bias, self.clamp)


class StyledConv(nn.Module):
    """A modulated convolution, noise and activation."""

    LARGE = 2**20  # activations of one sample
    noise: Tensor

    def __init__(self, w_dim: int, c_in: int, c_out: int, size: int, up: bool, clamp: float) -> None:
        super().__init__()
        self.affine = Linear(w_dim, c_in, bias=1)
        self.weight = nn.Parameter(torch.normal(0, 1, (c_out, c_in, 3, 3)))
        self.bias = nn.Parameter(torch.zeros(c_out))
        self.strength = nn.Parameter(torch.zeros(1))
        self.register_buffer("noise", torch.normal(0, 1, (1, 1, size, size)))
        self.up, self.clamp, self.gain = up, clamp, 1 / math.sqrt(c_in * 9)

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        style = self.affine(w) * self.gain  # (B, c_in)
        demodulation = (style.square() @ self.weight.square().sum((2, 3)).T + 1e-8).rsqrt()  # (B, c_out)
        style, demodulation = style[..., None, None], demodulation[..., None, None]
        if x[0].numel() < self.LARGE:  # scaling the activations equals scaling each sample's weights: do the cheaper
            x = self.convolve(x * style.to(x.dtype), self.weight) * demodulation.to(x.dtype)
        else:
            weights = self.weight * style[:, None] * demodulation[:, :, None]  # (B, c_out, c_in, 3, 3)
            x = torch.cat(list(map(self.convolve, x.split(1), weights)))
        noise = torch.randn(len(x), *self.noise.shape[1:], device=x.device) if self.training else self.noise
        return fused_bias_act(x.add_((noise * self.strength).to(x.dtype)), self.bias, self.clamp)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.up:
            return upfirdn2d(conv2d(x, weight.transpose(0, 1), stride=2, transposed=True), BLUR_UP, pad=(1, 1))
        return conv2d(x, weight, padding=1)


class ToRGB(nn.Module):
    def __init__(self, w_dim: int, c_in: int, clamp: float) -> None:
        super().__init__()
        self.affine = Linear(w_dim, c_in, bias=1)
        self.weight = nn.Parameter(torch.normal(0, 1, (3, c_in, 1, 1)))
        self.bias = nn.Parameter(torch.zeros(1, 3, 1, 1))
        self.clamp, self.gain = clamp, 1 / math.sqrt(c_in)

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        weights = (self.affine(w) * self.gain)[..., None] * self.weight.flatten(1).T  # (B, c_in, 3)
        rgb = (x.flatten(2).mT @ weights.to(x.dtype)).mT.unflatten(2, x.shape[2:]) + self.bias
        return rgb.clamp(-self.clamp, self.clamp) if self.clamp < math.inf else rgb


class Generator(nn.Module):
    """`widths` are the mapping's, from z to w; `channels` go from 4 px up."""

    w_avg: Tensor
    precision = torch.float32

    def __init__(self, widths: list[int], channels: list[int], clamp: float = math.inf) -> None:
        super().__init__()
        self.z_dim, self.w_dim, self.channels, self.clamp = widths[0], widths[-1], channels, clamp
        self.size, self.n_styles = 2 << len(channels), 2 * len(channels)
        self.mapping = nn.Sequential(*(Linear(a, b, activate=True, rate=0.01) for a, b in pairwise(widths)))
        self.const = nn.Parameter(torch.normal(0, 1, (1, channels[0], 4, 4)))
        self.convs = nn.ModuleList([StyledConv(self.w_dim, channels[0], channels[0], 4, False, clamp)])
        for level, (c_in, c_out) in enumerate(pairwise(channels)):
            self.convs.append(StyledConv(self.w_dim, c_in, c_out, 8 << level, True, clamp))
            self.convs.append(StyledConv(self.w_dim, c_out, c_out, 8 << level, False, clamp))
        self.to_rgbs = nn.ModuleList(ToRGB(self.w_dim, c, clamp) for c in channels)
        self.register_buffer("w_avg", torch.zeros(self.w_dim))

    def styles(self, z: Tensor) -> Tensor:
        """One w for each layer: (B, z_dim) -> (B, n_styles, w_dim)."""
        w = self.mapping(z * (z.square().mean(1, keepdim=True) + 1e-8).rsqrt())
        return w[:, None].expand(-1, self.n_styles, -1)

    def synthesise(self, styles: Tensor) -> Tensor:
        w = styles.unbind(1)
        x = self.convs[0](channels_last(self.const.expand(len(styles), -1, -1, -1), self.precision), w[0])
        image = self.to_rgbs[0](x, w[1])
        for i in range(1, len(self.convs), 2):
            x = self.convs[i + 1](self.convs[i](x, w[i]), w[i + 1])
            image = self.to_rgbs[i // 2 + 1](x, w[i + 2]) + upfirdn2d(image, BLUR_UP, up=2, pad=(2, 1))
        return image

    def forward(self, z: Tensor, truncation: float = 1.0) -> Tensor:
        styles = self.styles(z)
        return self.synthesise(styles if truncation == 1 else self.w_avg.lerp(styles, truncation))

    @torch.no_grad()
    def mean_w(self) -> Tensor:
        return self.styles(fixed_latents(self, 4096))[:, 0].mean(0)


def fixed_latents(G: Generator, count: int, seed: int = 0) -> Tensor:
    """The same on every device; a larger count only adds more."""
    z = np.random.default_rng(seed).standard_normal((count, G.z_dim), dtype=np.float32)
    return torch.from_numpy(z).to(G.const.device)


class DownBlock(nn.Module):
    def __init__(self, c_in: int, c_out: int, clamp: float) -> None:
        super().__init__()
        self.conv1 = Conv(c_in, c_in, 3, clamp=clamp)
        self.conv2 = Conv(c_in, c_out, 3, down=True, clamp=clamp)
        self.skip = Conv(c_in, c_out, 1, down=True, activate=False)

    def forward(self, x: Tensor) -> Tensor:
        return (self.conv2(self.conv1(x)) + self.skip(x)) * math.sqrt(0.5)


class Discriminator(nn.Module):
    """`channels` go from 4 px up, as the generator's do; `group` is that of the minibatch statistic."""

    precision = torch.float32

    def __init__(self, channels: list[int], group: int = 4, clamp: float = math.inf) -> None:
        super().__init__()
        self.channels, self.group, self.clamp = channels, group, clamp
        self.from_rgb = Conv(3, channels[-1], 1, clamp=clamp)
        self.blocks = nn.Sequential(*(DownBlock(a, b, clamp) for a, b in pairwise(channels[::-1])))
        self.conv = Conv(channels[0] + 1, channels[0], 3, clamp=clamp)
        self.dense = Linear(channels[0] * 16, channels[0], activate=True)
        self.out = Linear(channels[0], 1)

    def forward(self, images: Tensor) -> Tensor:
        x = self.blocks(self.from_rgb(channels_last(images, self.precision)))
        group = max(n for n in range(1, self.group + 1) if len(x) % n == 0)
        spread = (x.float().unflatten(0, (group, -1)).var(0, correction=0) + 1e-8).sqrt().mean((1, 2, 3), keepdim=True)
        x = torch.cat([x, spread.repeat(group, 1, 4, 4).to(x.dtype)], 1)
        return self.out(self.dense(self.conv(channels_last(x, x.dtype)).flatten(1).float()))  # (B, 1)


# ======================================================================================================================
# Checkpoints
# ======================================================================================================================

FORMAT = 3  # of generator.pt and state.pt
ADDED = {2: {"shift": 0.0}, 3: {"settle": 0.0}}  # the settings that each format added, as older runs behaved
NVIDIA = "https://nvlabs-fi-cdn.nvidia.com/stylegan2"
PUBLISHED = {
    "ffhq256": f"{NVIDIA}-ada-pytorch/pretrained/transfer-learning-source-nets/ffhq-res256-mirror-paper256-noaug.pkl",
    "ffhq1024": f"{NVIDIA}/networks/stylegan2-ffhq-config-f.pkl",
    "church256": f"{NVIDIA}/networks/stylegan2-church-config-f.pkl",
    "cat256": f"{NVIDIA}/networks/stylegan2-cat-config-f.pkl",
    "horse256": f"{NVIDIA}/networks/stylegan2-horse-config-f.pkl",
    "car512": f"{NVIDIA}/networks/stylegan2-car-config-f.pkl",
}
NEVER_RUN = "it asks to run {}, and code in a checkpoint is never run"
Weights = dict[str, Tensor]
Names = tuple[str, ...]  # of one tensor: here, in rosinality's layout, in NVIDIA's PyTorch one, in TensorFlow's


def generator_names(levels: int = 10, depth: int = 32) -> Iterator[Names]:
    yield "const", "input.input", "synthesis.b4.const", "4x4/Const/const"
    yield "w_avg", "latent_avg", "mapping.w_avg", "dlatent_avg"
    for i in range(depth):
        for p in ("weight", "bias"):
            yield f"mapping.{i}.{p}", f"style.{i + 1}.{p}", f"mapping.fc{i}.{p}", f"Dense{i}/{p}"
    modulated = []
    for i in range(2 * levels - 1):
        n, ours, ros = 4 << (i + 1) // 2, f"convs.{i}", f"convs.{i - 1}" if i else "conv1"
        nv = f"synthesis.b{n}.conv{1 - i % 2}"
        tf = f"{n}x{n}/" + ("Conv0_up" if i % 2 else "Conv1" if i else "Conv")
        modulated.append((ours, ros, nv, tf))
        yield f"{ours}.bias", f"{ros}.activate.bias", f"{nv}.bias", f"{tf}/bias"
        yield f"{ours}.strength", f"{ros}.noise.weight", f"{nv}.noise_strength", f"{tf}/noise_strength"
        yield f"{ours}.noise", f"noises.noise_{i}", f"{nv}.noise_const", f"noise{i}"
    for i in range(levels):
        n, ours, ros = 4 << i, f"to_rgbs.{i}", f"to_rgbs.{i - 1}" if i else "to_rgb1"
        modulated.append((ours, ros, f"synthesis.b{n}.torgb", f"{n}x{n}/ToRGB"))
        yield f"{ours}.bias", f"{ros}.bias", f"synthesis.b{n}.torgb.bias", f"{n}x{n}/ToRGB/bias"
    for ours, ros, nv, tf in modulated:
        yield f"{ours}.weight", f"{ros}.conv.weight", f"{nv}.weight", f"{tf}/weight"
        for p in ("weight", "bias"):
            yield f"{ours}.affine.{p}", f"{ros}.conv.modulation.{p}", f"{nv}.affine.{p}", f"{tf}/mod_{p}"


def discriminator_names(size: int) -> Iterator[Names]:
    for p, at in (("weight", 0), ("bias", 1)):  # rosinality numbers the parts of a layer
        yield f"from_rgb.{p}", f"convs.0.{at}.{p}", f"b{size}.fromrgb.{p}", f"{size}x{size}/FromRGB/{p}"
        for i in range(size.bit_length() - 3):
            n, ours, ros = size >> i, f"blocks.{i}", f"convs.{i + 1}"
            yield f"{ours}.conv1.{p}", f"{ros}.conv1.{at}.{p}", f"b{n}.conv0.{p}", f"{n}x{n}/Conv0/{p}"
            yield f"{ours}.conv2.{p}", f"{ros}.conv2.{at + 1}.{p}", f"b{n}.conv1.{p}", f"{n}x{n}/Conv1_down/{p}"
            yield f"{ours}.skip.{p}", f"{ros}.skip.1.{p}", f"b{n}.skip.{p}", f"{n}x{n}/Skip/{p}"
        yield f"conv.{p}", f"final_conv.{at}.{p}", f"b4.conv.{p}", f"4x4/Conv/{p}"
        yield f"dense.{p}", f"final_linear.0.{p}", f"b4.fc.{p}", f"4x4/Dense0/{p}"
        yield f"out.{p}", f"final_linear.1.{p}", f"b4.out.{p}", f"Output/{p}"


class Record(dict[str, Any]):
    """Stands in for each class that NVIDIA's pickles name. It only holds what it is given."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class NvidiaUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match f"{module}.{name}".replace("numpy._core", "numpy.core"):
            case "collections.OrderedDict":
                return OrderedDict
            case "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_parameter":
                return getattr(torch._utils, name)
            case "torch.storage._load_from_bytes":
                return lambda data: torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            case (
                "torch_utils.persistence._reconstruct_persistent_obj" | "dnnlib.util.EasyDict"
                | "dnnlib.tflib.network.Network" | "builtins.set" | "numpy.dtype" | "numpy.ndarray"
                | "numpy.core.multiarray.scalar" | "numpy.core.multiarray._reconstruct"
            ):  # fmt: skip
                return Record
        raise pickle.UnpicklingError(NEVER_RUN.format(f"{module}.{name}"))


def nvidia_torch(module: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors of a stylegan2-ada-pytorch network, and its two options that matter."""
    state = module.args[0]["state"]
    yield from ((prefix + key, x) for key, x in (state["_parameters"] | state["_buffers"]).items() if x is not None)
    yield from ((key, state[key]) for key in ("conv_clamp", "group_size") if state.get(key))
    for name, child in state["_modules"].items():
        yield from nvidia_torch(child, f"{prefix}{name}.") if child is not None else ()


def nvidia_tf(network: Record) -> Iterator[tuple[str, Any]]:
    """The same for a TensorFlow network, with each tensor turned to torch's order."""
    options = network.state["static_kwargs"]
    if options.get("conv_clamp"):
        yield "conv_clamp", options["conv_clamp"]
    for key, array in network.state["variables"]:
        if key == "lod":  # left over from progressive growing
            continue
        if len(array.args) == 2:  # a numpy scalar
            shape, fortran, (dtype, data) = (), False, array.args
        else:
            _, shape, dtype, fortran, data = array.state
        x = torch.tensor(np.frombuffer(data, dtype.args[0]).reshape(shape, order="F" if fortran else "C"))
        if key.endswith("weight"):
            x = x.T if x.ndim == 2 else x.permute(3, 2, 0, 1)
        yield key, x.flip(2, 3) if key.endswith("Conv0_up/weight") else x + 1 if key.endswith("mod_bias") else x
    for component in network.state.get("components", {}).values():
        yield from nvidia_tf(component)


@contextmanager
def reading(name: str | Path) -> Iterator[None]:
    """A damaged file can make a parser raise anything; report it against the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else None
        raise UserError(f"{name}: {cause or f'damaged, cut short or of an unknown kind ({reason(error)})'}") from error


def read_checkpoint(path: Path) -> Any:
    """What a file holds, told by its first bytes. No code in it is run."""
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not look at the checksums
                raise UserError("damaged: a checksum is wrong")
    elif not head.startswith(b"\x80"):
        kind = "a web page" if head.lstrip().startswith(b"<") else "a Git LFS pointer" if b"git-lfs" in head else None
        raise UserError(f"{kind}, not a checkpoint; download it again" if kind else "empty, or not a checkpoint")
    elif b"\x8a\x0a\x6c\xfc\x9c\x46" not in head:  # the mark of torch's old container
        data = path.read_bytes()
        ops = enumerate(pickletools.genops(data))
        if any(op.name.endswith("PUT") and (index or 0) > n for n, (op, index, _) in ops):
            raise UserError("damaged: it refers to an object that it lacks")  # pickle would allocate up to that index
        return NvidiaUnpickler(io.BytesIO(data)).load()
    try:
        with torch.serialization.safe_globals([argparse.Namespace, PosixPath]):  # training scripts store their flags
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        code = re.search(r"GLOBAL (\S+)", str(error))
        raise UserError(NEVER_RUN.format(code[1]) if code else "damaged") from error
    if isinstance(content, dict) and content.get("pir_format", FORMAT) > FORMAT:
        raise UserError("written by a newer version of PIR; upgrade to open it")
    return content


def split_checkpoint(content: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The averaged generator's and the discriminator's entries, under their format's own names."""
    if isinstance(content, tuple | list):
        group = content[1].state["static_kwargs"].get("mbstd_group_size") or 1024  # as NVIDIA's converter: all
        return dict(nvidia_tf(content[2])), dict(nvidia_tf(content[1]), group_size=group)
    if "G_ema" in content:
        D = content.get("D")
        return dict(nvidia_torch(content["G_ema"])), {} if D is None else dict(nvidia_torch(D))
    encoder = content.get("state_dict", {})  # e4e and pSp
    decoder = {key.removeprefix("decoder."): x for key, x in encoder.items() if key.startswith("decoder.")}
    g, d = content.get("g_ema") or content.get("g") or decoder or content, content.get("d") or {}
    g, d = ({key.removeprefix("module."): x for key, x in net.items()} for net in (g, d))
    if content.get("latent_avg") is not None:
        g["latent_avg"] = torch.atleast_2d(content["latent_avg"])[0]
    return g | content.get("g_options", {}), d | content.get("d_options", {})


def rename(entries: dict[str, Any], table: Iterable[Names]) -> Weights:
    ours = {name: row[0] for row in table for name in row[1:]}
    weights = {}
    for key, x in entries.items():
        if key in ours:
            weights[ours[key]] = x
        elif not key.endswith((".kernel", "resample_filter")):
            raise UserError(f"it holds {key}, which is no part of a standard StyleGAN2")
        elif x.shape != (4, 4) or not torch.allclose((x.float() / x.sum()).sum(0), torch.tensor(BLUR)):
            raise UserError(f"{key} is not StyleGAN2's blur filter [1, 3, 3, 1]")
    return weights


def fill(network: nn.Module, weights: Weights) -> None:
    """Give a network on the meta device exactly these weights. Formats may differ in axes of length 1."""
    shapes = {key: x.shape for key, x in network.state_dict().items()}
    for key in sorted(shapes.keys() | weights.keys()):
        name = f"the {type(network).__name__.lower()}'s {key}"
        if key not in shapes or key not in weights:
            raise UserError(f"{name} is {'missing' if key in shapes else 'left over'}")
        if [n for n in weights[key].shape if n != 1] != [n for n in shapes[key] if n != 1]:
            raise UserError(f"{name} has shape {tuple(weights[key].shape)}, not {tuple(shapes[key])}")
    if sum(map(math.prod, shapes.values())) > 1e9:
        raise UserError("it has more than a billion weights in one network")
    weights = {key: x.detach().reshape(shapes[key]).float().contiguous() for key, x in weights.items()}
    if not all_finite(weights.values()):
        raise UserError("some of its weights are not finite")
    network.load_state_dict(weights, assign=True)
    network.eval()


def all_finite(tensors: Iterable[Tensor]) -> bool:
    return bool(torch.stack([x.sum() for x in tensors]).isfinite().all())


def build_generator(g: dict[str, Any]) -> Generator:
    clamp = float(g.pop("conv_clamp", math.inf))
    weights = rename(g, generator_names())
    mapping = [weights[key].shape for i in range(32) if (key := f"mapping.{i}.weight") in weights]
    channels = [len(weights[key]) for i in range(10) if (key := f"convs.{2 * i}.bias") in weights]
    with torch.device("meta"):
        G = Generator([mapping[0][1], *(shape[0] for shape in mapping)], channels, clamp)
    if G.size < 16:
        raise UserError(f"its images are {G.size} px wide; PIR needs 16 or more")
    rng = torch.Generator().manual_seed(0)
    optional = {key: torch.randn(x.shape, generator=rng) for key, x in G.convs.named_buffers("convs")}
    fill(G, optional | {"w_avg": torch.zeros(G.w_dim)} | weights)
    if "w_avg" not in weights:
        G.w_avg = G.mean_w()
    return G


def build_discriminator(d: dict[str, Any], G: Generator) -> Discriminator:
    group, clamp = min(max(int(d.pop("group_size", 4)), 1), 1024), float(d.pop("conv_clamp", math.inf))
    weights = rename(d, discriminator_names(G.size))
    layers = ["conv", *(f"blocks.{i}.conv1" for i in reversed(range(len(G.channels) - 1)))]
    with torch.device("meta"):
        D = Discriminator([len(weights[f"{layer}.weight"]) for layer in layers], group, clamp)
    fill(D, weights)
    return D


def build_networks(content: Any) -> tuple[Generator, Discriminator | None]:
    g, d = split_checkpoint(content)
    if "synthesis.input.freqs" in g:
        raise UserError("this is a StyleGAN3; PIR needs a StyleGAN2")
    if any(key.startswith(("mapping.embed", "LabelConcat", "LabelEmbed")) for key in g):
        raise UserError("this is a class-conditional model; PIR needs an unconditional one")
    if not any(name in g for name in next(generator_names())):
        raise UserError("there is no StyleGAN2 generator in it")
    if d and not any("skip" in key.lower() for key in d):
        raise UserError("its discriminator has no skip branches; PIR needs the residual kind")

    G = build_generator(g)
    return G, build_discriminator(d, G) if d else None


def locate(source: str | Path) -> Path:
    """The file for a path, URL or published name. A download enters torch's cache only if it loads."""
    url = PUBLISHED.get(str(source), str(source))
    if not url.startswith(("http://", "https://")) or (str(source) in PUBLISHED and os.path.isfile(source)):
        return Path(source).expanduser()
    path = Path(torch.hub.get_dir(), "checkpoints", f"pir-{hashlib.sha256(url.encode()).hexdigest()[:16]}")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            try:
                torch.hub.download_url_to_file(url, str(partial))
            except (OSError, HTTPException, ValueError) as error:
                raise UserError(f"{url}: the download failed ({reason(error)})") from error
            with reading(url):
                build_networks(read_checkpoint(partial))
    return path


def load_networks(source: str | Path) -> tuple[Generator, Discriminator | None]:
    """A checkpoint's generator and, if it has one, discriminator: on the CPU, in eval mode."""
    path = locate(source)
    with reading(source):
        return build_networks(read_checkpoint(path))


def export_networks(G: Generator, D: Discriminator) -> dict[str, Any]:
    """Both networks in rosinality's layout, and beside them the options that it has no place for."""
    g, d = (
        {row[1]: weights[row[0]].cpu().contiguous() for row in table if row[0] in weights}
        for weights, table in ((G.state_dict(), generator_names()), (D.state_dict(), discriminator_names(G.size)))
    )
    g = {key: x[None] if key.endswith(".conv.weight") else x for key, x in g.items() if key != "latent_avg"}
    blur = torch.outer(torch.tensor(BLUR), torch.tensor(BLUR))
    for i in range(len(D.blocks)):
        g[f"convs.{2 * i}.conv.blur.kernel"] = g[f"to_rgbs.{i}.upsample.kernel"] = 4 * blur
        d[f"convs.{i + 1}.conv2.0.kernel"] = d[f"convs.{i + 1}.skip.0.kernel"] = blur
    options = {"g_options": {"conv_clamp": G.clamp}, "d_options": {"conv_clamp": D.clamp, "group_size": D.group}}
    return {"g_ema": g, "d": d, "latent_avg": G.mean_w().cpu(), **options}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes `path`'s place only once it is whole and on the disk."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save turns a full disk into a RuntimeError
        raise UserError(f"{path} could not be written; is the disk full? ({reason(error)})") from error
    finally:
        partial.unlink(missing_ok=True)


# ======================================================================================================================
# Images
# ======================================================================================================================

MAX_IMAGES, MAX_PIXELS = 100_000, 300_000_000
OPENED = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "JPEG2000", "PPM", "PSD", "QOI", "TGA")
PICTURE = re.compile(r"\.(jpe?g?|jfif|mpo|a?png|webp|bmp|gif|tiff?|avif|jp2|j2k|p[bgnp]m|psd|qoi|tga)$", re.I)
UNREADABLE = re.compile(r"\.(hei[cf]|hif|jxl|exr|svg|dng|cr[23w]|nef|arw|raf|orf|rw2|pef|srw)$", re.I)
SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(hei|mif1|avif)", re.S)


def is_picture(path: Path) -> bool:
    """By its name or, failing that, its content. A picture that cannot be read counts, so that it gets reported."""
    if PICTURE.search(path.name) or UNREADABLE.search(path.name):
        return True
    if not path.is_file():
        return False
    with reading(path), path.open("rb") as file:
        return bool(SIGNATURE.match(file.read(16)))


def find_images(target: str | Path) -> list[Path]:
    def fail(error: OSError) -> NoReturn:
        raise UserError(f"{error.filename}: {error.strerror}")

    target = Path(target).expanduser()
    if target.is_file():
        return [target]
    paths, seen = [], set()
    for folder, children, names in os.walk(target, onerror=fail, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not child.startswith("."))
        paths += [Path(folder, name) for name in sorted(names) if name[0] != "." and is_picture(Path(folder, name))]
        if len(paths) > MAX_IMAGES:
            raise UserError(f"{target}: more than {MAX_IMAGES:,} pictures")
    if not paths:
        raise UserError(f"{target}: no pictures found")
    return paths


def as_viewed(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit sRGB, on white."""
    ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    mode = "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.mode.startswith(("I", "F")):
        levels = np.asarray(image, dtype=np.float32)
        if image.mode == "F" or not 0 <= levels.min() <= levels.max() <= 65535:
            raise UserError("32-bit pixels have no set brightness; save it with 8 or 16 bits")
        levels = np.where(levels == image.info.get("transparency"), 65535, levels)
        image = Image.fromarray((levels / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if profile:
        image = from_profile(image, mode, ImageCms.ImageCmsProfile(io.BytesIO(profile)))
    return image if image.mode == "RGB" else image.convert("RGB")


def from_profile(image: Image.Image, mode: str, profile: ImageCms.ImageCmsProfile) -> Image.Image:
    if profile.profile.xcolor_space.strip() != mode.replace("L", "GRAY"):  # viewers ignore a profile that cannot apply
        return image
    transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    chart = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)).convert(mode)
    is_srgb = np.abs(np.asarray(transform.apply(chart), int) - chart.convert("RGB")).max() <= 2  # up to rounding
    return image if is_srgb else transform.apply(image.convert(mode))


def read_image(path: Path, size: int) -> Tensor:
    """A picture's central square: (3, size, size), uint8."""
    with reading(path):
        try:
            if UNREADABLE.search(path.name):  # a raw photo would open as its thumbnail
                raise UnidentifiedImageError
            image = Image.open(path, formats=OPENED)
        except UnidentifiedImageError:
            raise UserError("damaged, or in a format that Pillow cannot open; save it as JPEG or PNG") from None
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(f"{image.width} x {image.height} is more than {MAX_PIXELS:,} pixels")
            square = ImageOps.fit(as_viewed(image), (size, size), Image.Resampling.LANCZOS)
        return torch.from_numpy(np.array(square)).permute(2, 0, 1)


def read_images(paths: list[Path], size: int) -> Tensor:
    Image.MAX_IMAGE_PIXELS = None  # read_image has its own limit, above a 200-megapixel phone's
    images = torch.empty(len(paths), 3, size, size, dtype=torch.uint8)
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(min(torch.get_num_threads(), 4)) as pool:
        for i, image in enumerate(pool.map(lambda path: read_image(path, size), paths)):
            images[i] = image
    return images


def to_float(images: Tensor) -> Tensor:
    return images / 127.5 - 1


def to_bytes(images: Tensor) -> Tensor:
    return ((images + 1) * 127.5).round().clamp(0, 255).byte()


def to_picture(image: Tensor) -> Image.Image:
    return Image.fromarray(to_bytes(image).permute(1, 2, 0).cpu().numpy())


def shrink(images: Tensor, size: int = 256) -> Tensor:
    """F and LPIPS never need more than 256 px."""
    return fn.avg_pool2d(images, images.shape[-1] // size) if images.shape[-1] > size else images


def grid(rows: list[Tensor]) -> Image.Image:
    """One line for each batch of images; short ones end in white."""
    lines = [torch.cat(list(row), 2) for row in rows]
    width = max(line.shape[2] for line in lines)
    return to_picture(torch.cat([fn.pad(line, (0, width - line.shape[2]), value=1) for line in lines], 1))


# ======================================================================================================================
# The translator F (section III-A; FUNIT's architecture)
# ======================================================================================================================


class ReflectConv(nn.Conv2d):
    def __init__(self, c_in: int, c_out: int, k: int, stride: int = 1, bias: bool = False) -> None:
        super().__init__(c_in, c_out, k, stride, bias=bias)  # a norm follows most, and would remove a bias

    def forward(self, x: Tensor) -> Tensor:
        x = fn.pad(x, [(self.kernel_size[0] - 1) // 2] * 4, mode="reflect")
        x = fn.conv2d(x, self.weight.to(x.dtype), stride=self.stride)
        return x if self.bias is None else x + self.bias[:, None, None]


class UpConv(nn.Conv2d):
    """Nearest x2 and then k x k, as one transposed convolution of the small image: 9 taps for 25, or 4 for 9."""

    def forward(self, x: Tensor) -> Tensor:
        weight = fn.avg_pool2d(fn.pad(self.weight, [1] * 4), 2, stride=1) * 4  # (k + 1) x (k + 1)
        weight = weight.flip(2, 3).transpose(0, 1).to(x.dtype)
        return fn.conv_transpose2d(
            fn.pad(x, [1] * 4, mode="replicate"), weight, stride=2, padding=self.kernel_size[0] // 2 + 2
        )


def instance_norm(x: Tensor, style: Tensor | None = None) -> Tensor:
    """With a style (B, 2C), AdaIN. As a group norm of the whole batch, it is one call with a scale per plane."""
    planes = x.flatten(0, 1)[None]  # (1, B * C, H, W)
    shift, scale = (None, None) if style is None else map(torch.flatten, style.to(x).expand(len(x), -1).chunk(2, 1))
    return fn.group_norm(planes, planes.shape[1], scale, shift).view(x.shape)


class ResBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = ReflectConv(channels, channels, 3), ReflectConv(channels, channels, 3)

    def forward(self, x: Tensor, style1: Tensor | None = None, style2: Tensor | None = None) -> Tensor:
        y = instance_norm(self.conv1(x), style1).relu_()
        return x + instance_norm(self.conv2(y), style2)


class Translator(nn.Module):
    """F(content image, style image) = Dec(E_C(content image), E_S(style image))."""

    target_style: Tensor
    precision = torch.float32

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        c1, c2, c4 = width, 2 * width, 4 * width
        self.content_convs = nn.ModuleList(
            [ReflectConv(3, c1, 7), ReflectConv(c1, c2, 4, 2), ReflectConv(c2, c4, 4, 2)]
        )
        self.content_blocks = nn.Sequential(ResBlock(c4), ResBlock(c4))
        halvings = (Conv(a, b, 4, down=True) for a, b in pairwise([c1, c2, c4, c4, c4]))
        self.style_convs = nn.Sequential(Conv(3, c1, 7), *halvings)
        self.style_out = nn.Linear(c4, 64)
        self.mlp = nn.Sequential(nn.Linear(64, c4), nn.ReLU(), nn.Linear(c4, c4), nn.ReLU(), nn.Linear(c4, 8 * c4))
        self.blocks = nn.ModuleList([ResBlock(c4), ResBlock(c4)])
        self.ups = nn.ModuleList([UpConv(c4, c2, kernel, bias=False), UpConv(c2, c1, kernel, bias=False)])
        self.to_rgb = ReflectConv(c1, 3, 7, bias=True)
        self.register_buffer("target_style", torch.zeros(1, 64))  # the mean over G_T's images, for `translate`

    def E_C(self, images: Tensor) -> Tensor:
        x = channels_last(images, self.precision)
        for conv in self.content_convs:
            x = instance_norm(conv(x)).relu_()
        return self.content_blocks(x)  # (B, 4 width, H / 4, W / 4)

    def E_S(self, images: Tensor) -> Tensor:
        return self.style_out(self.style_convs(channels_last(images, self.precision)).float().mean((2, 3)))  # (B, 64)

    def Dec(self, content: Tensor, style: Tensor) -> Tensor:
        styles = self.mlp(style).chunk(4, 1)
        x = self.blocks[1](self.blocks[0](content, *styles[:2]), *styles[2:])
        for up in self.ups:
            x = instance_norm(up(x)).relu_()
        return self.to_rgb(x).tanh()

    def forward(self, content_images: Tensor, style_images: Tensor | None = None) -> Tensor:
        style = self.target_style if style_images is None else self.E_S(style_images)
        return self.Dec(self.E_C(content_images), style)


# ======================================================================================================================
# LPIPS and the patch-level discriminators
# ======================================================================================================================

VGG16 = {"repo_id": "timm/vgg16.tv_in1k", "revision": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"}


def pretrained(repo_id: str, revision: str, prefix: str = "") -> Weights:
    """Weights from huggingface.co, downloaded once."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    try:
        with safe_open(hf_hub_download(repo_id, "model.safetensors", revision=revision), "pt") as file:
            keys = file.keys()
            return {key.removeprefix(prefix): file.get_tensor(key).float() for key in keys if key.startswith(prefix)}
    except Exception as error:
        raise UserError(f"could not get {repo_id} from huggingface.co: {reason(error)}") from error


class WeightedUnit(torch.autograd.Function):
    """weight * x / |x| along the last axis. Autograd's own gradient makes more passes over memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        inverse = 1 / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) + 1e-10)
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, weight, inverse = ctx.saved_tensors
        gradient = gradient * weight
        along_x = (gradient * x).sum(-1, keepdim=True) * inverse * inverse
        return gradient.addcmul_(x, along_x, value=-1).mul_(inverse), None


class LPIPS(nn.Module):
    """LPIPS on VGG16 (Zhang et al. 2018), in two halves so that an image's features are taken once."""

    def __init__(self) -> None:
        super().__init__()
        import lpips  # slow to import, and `sample` does not need it

        with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # no random weights are ever made
            model = lpips.LPIPS(net="vgg", pnet_rand=True, pretrained=False, verbose=False)
        trunk = pretrained(**VGG16, prefix="features.")
        model.net.load_state_dict({key: trunk[key.partition(".")[2]] for key in model.net.state_dict()}, assign=True)
        heads = torch.load(str(files(lpips) / "weights/v0.1/vgg.pth"), map_location="cpu", weights_only=True)
        self.scaling, self.vgg = model.scaling_layer, model.net
        self.heads = nn.ParameterList(heads[f"lin{i}.model.1.weight"].flatten() for i in range(5))
        self.requires_grad_(False)

    def features(self, images: Tensor) -> list[Tensor]:
        """Five layers (B, H, W, C), normalised and weighted so that LPIPS is their squared Euclidean distance."""
        dtype, features = next(self.vgg.parameters()).dtype, []
        for x, head in zip(self.vgg(channels_last(self.scaling(shrink(images)), dtype)), self.heads, strict=True):
            weight = (head / x[0, 0].numel()).sqrt().to(dtype)
            features.append(WeightedUnit.apply(x.permute(0, 2, 3, 1), weight))
        return features

    def forward(self, a: list[Tensor], b: list[Tensor]) -> Tensor:
        """The mean distance over a batch, from two lists of features."""
        layers = [fn.mse_loss(x, y, reduction="sum").float() for x, y in zip(a, b, strict=True)]
        return torch.stack(layers).sum() / len(a[0])


class Batch(NamedTuple):
    """Images and, where a loss will need them, their LPIPS features."""

    images: Tensor
    features: list[Tensor]

    def detach(self) -> "Batch":
        return Batch(self.images.detach(), [x.detach() for x in self.features])

    def split(self, n: int) -> Iterator["Batch"]:
        for i in range(0, len(self.images), n):
            yield Batch(self.images[i : i + n], [x[i : i + n] for x in self.features])


class DPatches(nn.Module):
    """The paper's, from Ojha et al.: a head on D's 32 px block, where a logit sees about a third of the width."""

    def __init__(self, D: Discriminator) -> None:
        super().__init__()
        self.depth = max(len(D.blocks) - 3, 0)
        self.conv = Conv(D.channels[-1 - self.depth], 1, 3)

    def forward(self, D: Discriminator, batch: Batch) -> Tensor:
        x = D.blocks[: self.depth](D.from_rgb(channels_last(batch.images, D.precision)))
        return self.conv(D.get_submodule(f"blocks.{self.depth}.conv1")(x)).flatten(1).float()  # (B, patches)


class VGGPatches(nn.Module):
    """Not in the paper: heads on LPIPS's last four layers, which know more of pictures than ten can teach."""

    def __init__(self, lpips: LPIPS) -> None:
        super().__init__()
        self.norms = [math.sqrt(head.sum()) for head in lpips.heads[1:]]
        self.heads = nn.ModuleList(
            nn.Sequential(Conv(len(head), 64, 1), Conv(64, 1, 1, activate=False)) for head in lpips.heads[1:]
        )

    def forward(self, D: Discriminator, batch: Batch) -> Tensor:
        logits = []
        for level, (x, norm, head) in enumerate(zip(batch.features[1:], self.norms, self.heads, strict=True)):
            x = x.permute(0, 3, 1, 2) * (math.sqrt(x[0].numel()) / norm)  # to a variance near 1
            logits.append(head(x).flatten(1).float().repeat(1, 4**level))  # so that each layer counts the same
        return torch.cat(logits, 1)  # (B, patches)


# ======================================================================================================================
# Losses
# ======================================================================================================================


class Encoded(NamedTuple):
    """All that the reconstructions need of a batch, computed once."""

    content: Tensor
    style: Tensor
    features: list[Tensor]


def encode(F: Translator, batch: Batch) -> Encoded:
    images = shrink(batch.images)
    return Encoded(F.E_C(images), F.E_S(images), batch.features)


def reconstruction(F: Translator, lpips: LPIPS, *terms: tuple[Encoded, Encoded]) -> Tensor:
    """The sum of E[LPIPS(F(x, y), y)] over the terms (x, y), computed as one batch."""
    rebuilt = F.Dec(torch.cat([x.content for x, _ in terms]), torch.cat([y.style for _, y in terms]))
    wanted = [torch.cat(layer) for layer in zip(*(y.features for _, y in terms), strict=True)]
    return lpips(lpips.features(rebuilt), wanted) * len(terms)


# Eq. 1-2. S is G_S(z) and T is G_T(z), for the same z.
def L_rec(F: Translator, lpips: LPIPS, S: Encoded, T: Encoded) -> Tensor:
    return reconstruction(F, lpips, (T, S), (S, T))


# Eq. 5-8, L'_rec.
def L_rec_prime(F: Translator, lpips: LPIPS, S: Encoded, T: Encoded) -> Tensor:
    return reconstruction(F, lpips, (T, S), (S, T), (S, S), (T, T))


# Eq. 4, L_adv, on logits: softplus(-x) is -log(sigmoid(x)).
def L_G(fake: Tensor) -> Tensor:
    return fn.softplus(-fake).mean()


# Eq. 4. The paper prints L_D with its sign and roles garbled; this is the usual loss, which its authors train with.
# It is the sum of a term for the real images and a term for the fake ones.
def L_D(logits: Tensor, real: bool) -> Tensor:
    return fn.softplus(-logits if real else logits).mean()


@torch.no_grad()
def likeness(S: Batch, T: Batch) -> Tensor:
    """Not in the paper: the correlation between how G_S's images differ from each other and how G_T's do."""
    products = []
    for layers in zip(S.features, T.features, strict=True):
        s, t = (x.float() - x.float().mean(0) for x in layers)
        products.append(torch.stack([(s * t).sum(), (s * s).sum(), (t * t).sum()]))
    st, ss, tt = torch.stack(products).sum(0)
    return st / (ss * tt + 1e-12).sqrt()


def R1(critic: Callable[[Tensor], Tensor], real: Tensor) -> Tensor:
    """The squared gradient of an image's mean logit (Mescheder et al. 2018)."""
    real = real.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(critic(real).mean(1).sum(), real, create_graph=True)
    return gradient.square().sum((1, 2, 3)).mean()


def path_length(G: Generator, styles: Tensor, mean_length: Tensor) -> Tensor:
    """StyleGAN2's penalty on uneven |J^T y|. Updates the running `mean_length` in place."""
    images = G.synthesise(styles)
    (gradient,) = torch.autograd.grad((images * torch.randn_like(images)).sum() / G.size, styles, create_graph=True)
    lengths = gradient.square().sum(2).mean(1).sqrt()
    mean_length.lerp_(lengths.detach().mean(), 0.01)
    return (lengths - mean_length).square().mean()


# ======================================================================================================================
# The three steps (section III-C)
# ======================================================================================================================


def adam(parameters: Iterable[Tensor], lr: float, betas: tuple[float, float]) -> torch.optim.Adam:
    parameters = list(parameters)
    return torch.optim.Adam(parameters, lr, betas, fused=True, capturable=parameters[0].is_cuda)


@contextmanager
def updating(optimiser: torch.optim.Optimizer) -> Iterator[None]:
    """Unfreezes the optimiser's weights for the block, and steps it at the end."""
    frozen = [p for group in optimiser.param_groups for p in group["params"] if not p.requires_grad]
    for p in frozen:
        p.requires_grad_(True)
    yield
    optimiser.step()
    optimiser.zero_grad()
    for p in frozen:
        p.requires_grad_(False)


@contextmanager
def gathering() -> Iterator[Callable[[Batch], Batch]]:
    """Lets several losses call backward() in turn, for the memory, while G_T is backpropagated only once.

    Yields `cut`, which detaches a batch. Gradients collect there, and go on into G_T when the block ends.
    """
    cuts: list[tuple[Tensor, Tensor]] = []

    def cut(batch: Batch) -> Batch:
        images, *features = leaves = [x.detach().requires_grad_() for x in (batch.images, *batch.features)]
        cuts.extend(zip((batch.images, *batch.features), leaves, strict=True))
        return Batch(images, features)

    yield cut
    reached = [(x, leaf.grad) for x, leaf in cuts if leaf.grad is not None]
    torch.autograd.backward([x for x, _ in reached], [gradient for _, gradient in reached])


def in_parts(loss: Callable[[Batch, Batch], Tensor], source: Batch, target: Batch) -> Iterator[Tensor]:
    """Terms that add up to loss(source, target), each from as many pairs as keep the device busy."""
    n = batch_size(source.images.shape[-1], source.images.device)
    for S, T in zip(source.split(n), target.split(n), strict=True):
        yield loss(S, T) * (len(S.images) / len(source.images))


def mix(G: Generator, styles: Tensor, chance: float) -> Tensor:
    """Style mixing: with this chance, the layers after a random one take fresh latents' styles."""
    if not chance:
        return styles
    device = styles.device
    after = torch.arange(G.n_styles, device=device)[:, None] >= torch.randint(1, G.n_styles, (), device=device)
    fresh = G.styles(torch.randn(len(styles), G.z_dim, device=device))
    return torch.where(after & (torch.rand((), device=device) < chance), fresh, styles)


def fit_shift(G: Generator, lpips: LPIPS, pictures: Tensor, batch: int) -> Tensor | None:
    """Not in the paper: a generator of faces knows the shape of a baby's better than ten pictures can teach it.

    Returns the move of z that gives G's images the pictures' mean LPIPS features, to within that mean's own
    standard error. None means that no move does: the domain is too far for G to draw.
    """
    moments = [torch.var_mean(x.float(), 0) for x in lpips.features(torch.cat([pictures, pictures.flip(3)]))]
    move, gaps = pictures.new_zeros(G.z_dim, requires_grad=True), []
    for length in tqdm(np.linspace(0.7, 0, 60, endpoint=False), "Shifting z", leave=False, disable=None):
        features = lpips.features(G(torch.randn(batch, G.z_dim, device=move.device) + move))
        errors = [x.float() - mean for x, (_, mean) in zip(features, moments, strict=True)]
        # Only products of two different images' errors count, so that variety costs nothing.
        gap = torch.stack([x.sum(0).square().sum() - x.square().sum() for x in errors]).sum() / (batch * (batch - 1))
        (gradient,) = torch.autograd.grad(gap + 0.0005 * move.square().sum(), move)
        move.detach().sub_(length * fn.normalize(gradient, dim=0))
        gaps.append(gap.detach())
    # Two or three pictures have so large an error that any domain would pass.
    squared_error = sum(variance.sum() for variance, _ in moments) / max(len(pictures), 8)
    return move.detach() if sum(gaps[-30:]) / 30 < squared_error else None


@torch.no_grad()
def shift_latents(G: Generator, move: Tensor) -> None:
    """Have G's first layer replace z's part along `move` by `move`, so that the old arrive where the young do."""
    first, direction = G.mapping[0], fn.normalize(move, dim=0)
    assert isinstance(first, Linear)
    first.bias.add_(first.gain / first.rate * first.weight @ move)
    first.weight.sub_(torch.outer(first.weight @ direction, direction))


def real_batch(images: Tensor, batch: int) -> Tensor:
    """Random training images, half of them mirrored."""
    x = to_float(images[torch.randint(len(images), (batch,), device=images.device)])
    return torch.where(torch.rand(batch, 1, 1, 1, device=x.device) < 0.5, x.flip(3), x)


@torch.no_grad()
def update_average(G_ema: Generator, G: Generator, decay: float) -> None:
    torch._foreach_lerp_(list[Tensor](G_ema.parameters()), list[Tensor](G.parameters()), 1 - decay)


class Plan(NamedTuple):
    """What one iteration does."""

    image_level: bool
    patch_level: bool
    r1: bool
    path_length: bool
    reconstruct: bool


class Trainer(nn.Module):
    """Eq. 3, by alternating steps of D, G_T and F."""

    FLOOR, CEILING = 0.01, 8  # of lambda1, as multiples of its setting
    anchors: Tensor
    lambda1: Tensor
    mean_length: Tensor

    def __init__(self, G: Generator, D: Discriminator | None, images: Tensor, settings: Settings) -> None:
        super().__init__()
        s = self.settings = settings
        self.device = choose_device(s.device)
        torch.manual_seed(s.seed)
        self.G_S, self.G_T, self.G_ema = copy.deepcopy(G).train(), copy.deepcopy(G).train(), copy.deepcopy(G).eval()
        self.D = copy.deepcopy(D) or Discriminator(G.channels)
        self.F = Translator(s.f_width, s.f_kernel)
        self.lpips = LPIPS()
        self.patches = VGGPatches(self.lpips) if s.patches == "vgg" else DPatches(self.D)
        self.images = images.to(self.device)  # (N, 3, H, W), uint8
        self.register_buffer("anchors", torch.randn(len(images), G.z_dim))
        self.register_buffer("lambda1", torch.tensor(float(s.lambda1)))
        self.register_buffer("mean_length", torch.zeros(()))
        logged = ("D", "R1", "G", "rec", "path", "F", "likeness", "lambda1")
        self.losses = {name: torch.zeros((), device=self.device) for name in logged}

        self.requires_grad_(False).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        precision = choose_precision(s.precision, self.device)
        self.G_S.precision = self.G_T.precision = self.D.precision = self.F.precision = precision
        self.lpips.vgg.to(precision)
        self.optimisers = {
            "D": adam(self.D.parameters(), s.lr_d, (0.0, 0.9906)),
            "patches": adam(self.patches.parameters(), s.lr_d * (10 if s.patches == "vgg" else 1), (0.0, 0.9906)),
            "G": adam(self.G_T.requires_grad_().parameters(), s.lr_g, (0.0, 0.992)),
            "F": adam(self.F.parameters(), 0.0016, (s.f_momentum, 0.992)),
        }

    def prepare(self) -> None:
        """Not in the paper: G_T starts nearer the target, and F learns to copy, so that L_rec means something."""
        s, pictures = self.settings, to_float(self.images[:12])
        if s.shift and (move := fit_shift(self.G_S, self.lpips, pictures, max(s.batch, 2))) is not None:
            shift_latents(self.G_T, s.shift * move)
            shift_latents(self.G_ema, s.shift * move)
            self.lambda1 *= self.FLOOR if s.keep else 1  # the domain is near, so G_T's steps are small from the start
        for _ in tqdm(range(s.f_warmup), "Warming up F", leave=False, disable=None):
            x = shrink(self.G_S(self.latents()))
            with updating(self.optimisers["F"]):
                fn.l1_loss(self.F(x, x), x).backward()

    def plan(self, step: int) -> Plan:
        s = self.settings
        image_level = step % s.image_every == 0
        return Plan(
            image_level=image_level,
            patch_level=not image_level or s.patches == "vgg",
            r1=s.r1 > 0 and step % 16 == 0,
            path_length=s.path_length > 0 and step % 4 == 0,
            reconstruct=(step + 1) % s.rec_every == 0,
        )

    def iterate(self, plan: Plan) -> None:
        s = self.settings
        if plan.r1:  # first, while no other activations take memory
            self.step_R1(plan)
        if s.reuse:  # one batch of G_T's images serves all three steps
            z, fake = self.fakes(plan)
            self.step_D(plan, fake.detach())
            pair = (self.as_batch(self.G_S(z)), fake) if plan.reconstruct else None
            self.step_G(plan, fake, pair)
            if pair:
                self.step_F(pair[0], fake.detach())
        else:  # the paper draws fresh ones for each
            with torch.no_grad():
                _, fake = self.fakes(plan)
            self.step_D(plan, fake)
            self.step_G(plan, self.fakes(plan)[1], self.pair() if plan.reconstruct else None)
        fresh_steps = s.f_steps - 1 if s.reuse else s.f_steps
        for _ in range(fresh_steps if plan.reconstruct else 0):
            with torch.no_grad():
                source, target = self.pair()
            self.step_F(source, target)

    def step_D(self, plan: Plan, fake: Batch) -> None:
        """Step 1: the discriminators learn to tell the target's pictures from G_T's."""
        real = self.as_batch(real_batch(self.images, self.settings.batch), features=self.settings.patches == "vgg")
        with updating(self.optimisers["D"]), updating(self.optimisers["patches"]):
            self.minimise("D", (L_D(x, batch is real) for batch in (real, fake) for x in self.logits(plan, batch)))

    def step_R1(self, plan: Plan) -> None:
        """VGG's heads go without, since VGG is frozen and their input is normalised."""
        s = self.settings
        critic = self.D if plan.image_level or s.patches == "vgg" else lambda x: self.patches(self.D, Batch(x, []))
        with updating(self.optimisers["D"]), updating(self.optimisers["patches"]):
            self.minimise("R1", [s.r1 / 2 * 16 * R1(critic, real_batch(self.images, s.batch))])

    def step_G(self, plan: Plan, fake: Batch, pair: tuple[Batch, Batch] | None) -> None:
        """Step 2: G_T takes the target's style from D, and keeps the source's content through F."""
        s = self.settings
        if s.settle and s.lambda1:  # not in the paper: a domain that needs little lambda1 is near, so tread lightly
            rate = s.lr_g * (self.lambda1 / s.lambda1).clamp(max=1) ** s.settle
            self.optimisers["G"].param_groups[0]["lr"] = rate
        with updating(self.optimisers["G"]), gathering() as cut:
            self.minimise("G", map(L_G, self.logits(plan, cut(fake))))
            self.keep_content((pair[0], cut(pair[1])) if pair else None)
        if plan.path_length:
            with updating(self.optimisers["G"]):
                styles = mix(self.G_T, self.G_T.styles(self.latents()[: max(s.batch // 2, 1)]), s.mixing)
                self.minimise("path", [s.path_length * 4 * path_length(self.G_T, styles, self.mean_length)])
        update_average(self.G_ema, self.G_T, s.average)

    def keep_content(self, pair: tuple[Batch, Batch] | None) -> None:
        """The other half of eq. 3: lambda1 * L_rec."""
        if pair:
            self.steer(likeness(*pair))
            self.minimise("rec", (self.lambda1 * term for term in in_parts(self.content_loss, *pair)))

    def content_loss(self, source: Batch, target: Batch) -> Tensor:
        return L_rec(self.F, self.lpips, encode(self.F, source), encode(self.F, target))

    def steer(self, likeness: Tensor) -> None:
        """Not in the paper: no one lambda1 suits both sketches and babies, so raise it while content slips."""
        s = self.settings
        if s.keep and s.batch > 1:  # a single image has no others to differ from
            self.lambda1.mul_((s.keep - likeness).clamp(-0.1, 0.1).mul(0.5).exp())
            self.lambda1.clamp_(s.lambda1 * self.FLOOR, s.lambda1 * self.CEILING)
        self.losses["likeness"].lerp_(likeness, 0.1)
        self.losses["lambda1"].copy_(self.lambda1)

    def step_F(self, source: Batch, target: Batch) -> None:
        """Step 3: F learns to separate content from style. Adam would cancel lambda2, so there is none."""
        with updating(self.optimisers["F"]):
            self.minimise("F", in_parts(self.translator_loss, source, target))

    def translator_loss(self, source: Batch, target: Batch) -> Tensor:
        return L_rec_prime(self.F, self.lpips, encode(self.F, source), encode(self.F, target))

    def logits(self, plan: Plan, batch: Batch) -> Iterator[Tensor]:
        if plan.image_level:
            yield self.D(batch.images)
        if plan.patch_level:
            yield self.patches(self.D, batch)

    def fakes(self, plan: Plan) -> tuple[Tensor, Batch]:
        """Latents, and G_T's images of them for the discriminators."""
        s, z = self.settings, self.latents()
        anchored = plan.image_level and s.anchors
        if anchored:
            z = self.anchors[torch.randint(len(self.anchors), (s.batch,), device=self.device)] + 0.1 * z
        styles = mix(self.G_T, self.G_T.styles(z), 0 if anchored else s.mixing)
        needs_features = s.patches == "vgg" or (s.reuse and plan.reconstruct)
        return z, self.as_batch(self.G_T.synthesise(styles), needs_features)

    def pair(self) -> tuple[Batch, Batch]:
        """G_S(z) and G_T(z) for fresh latents."""
        z = self.latents()
        return self.as_batch(self.G_S(z)), self.as_batch(self.G_T(z))

    def latents(self) -> Tensor:
        return torch.randn(self.settings.batch, self.G_S.z_dim, device=self.device)

    def as_batch(self, images: Tensor, features: bool = True) -> Batch:
        return Batch(images, self.lpips.features(images) if features else [])

    def minimise(self, name: str, terms: Iterable[Tensor]) -> None:
        """Backpropagate a loss term by term, so that only one takes memory, and log the sum."""
        self.losses[name].zero_()
        for term in terms:
            term.backward()
            self.losses[name] += term.detach()


# ======================================================================================================================
# The loop
# ======================================================================================================================


class Stepper:
    """Runs iteration number `step`, with random numbers that depend on the seed and that number alone.

    On a GPU, launching an iteration's thousands of small kernels takes longer than running them, so after a
    warm-up each kind of iteration is recorded as a CUDA graph and replayed.
    """

    def __init__(
        self, plan: Callable[[int], Any], iterate: Callable[[Any], None], seed: int, device: torch.device
    ) -> None:
        self.plan, self.iterate, self.seed = plan, iterate, seed
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" and not torch.version.hip else None
        self.warmed: list[Any] = []
        self.graphs: dict[Any, torch.cuda.CUDAGraph] = {}

    def __call__(self, step: int) -> None:
        torch.manual_seed(zlib.crc32(f"{self.seed} {step}".encode()))
        plan = self.plan(step)
        if self.stream is None:
            self.iterate(plan)
        elif len(self.warmed) < 16 or plan not in self.warmed:  # compiles kernels and creates Adam's state
            self.warmed.append(plan)
            with warnings.catch_warnings(action="ignore"):  # that a capturable Adam is not being captured
                self.iterate(plan)
        else:
            if plan not in self.graphs:
                graph, pool = torch.cuda.CUDAGraph(), next((g.pool() for g in self.graphs.values()), None)
                with torch.cuda.graph(graph, pool, self.stream):
                    self.iterate(plan)
                self.graphs[plan] = graph
            self.graphs[plan].replay()


@torch.no_grad()
def preview(trainer: Trainer) -> Image.Image:
    """Rows: source, adapted and translated images of the same latents; then the training images.

    Also sets the style that F will translate to.
    """
    G_S, G_ema, F = trainer.G_S, trainer.G_ema, trainer.F
    z = fixed_latents(G_S, 10).split(2)
    G_S.eval()
    source, adapted = (torch.cat([shrink(G(part)) for part in z]) for G in (G_S, G_ema))
    G_S.train()
    F.target_style.copy_(F.E_S(adapted).mean(0, keepdim=True))
    return grid([source, adapted, F(source), *shrink(to_float(trainer.images[:20])).split(10)])


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system, and faulting them in again is slow."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch asks for huge pages
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at its maximum


def digest(tensors: Iterable[Tensor]) -> str:
    checksum = hashlib.sha256()
    for x in tensors:
        checksum.update(x.detach().contiguous().numpy().data)
    return checksum.hexdigest()


def restore_moments(optimiser: torch.optim.Optimizer, state: dict[int, Any]) -> None:
    """Only Adam's running state: its options belong to the device in use, which may have changed."""
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})


class Run:
    """A trainer's folder. state.pt is written first, and the other files can be made again from it."""

    FILES = ("state.pt", "generator.pt", "samples.png", "log.csv")

    def __init__(self, out: Path, identity: dict[str, Any]) -> None:
        self.out, self.identity = out, identity
        self.state: dict[str, Any] = {}
        if (out / "state.pt").exists():
            with reading(out / "state.pt"):
                self.state = read_checkpoint(out / "state.pt")
                for newer in range(self.state["pir_format"], FORMAT):
                    self.state["identity"] |= ADDED[newer + 1]
                changed = {key: x for key, value in identity.items() if (x := self.state["identity"][key]) != value}
            if changed:
                flags = (
                    flag(key) if key in ("source", "target") else f"{flag(key)} ({x})" for key, x in changed.items()
                )
                raise UserError(f"{out} holds a run with another {', '.join(flags)}; choose a new --out")
        elif taken := [name for name in self.FILES if os.path.lexists(out / name)]:
            raise UserError(f"{out / taken[0]} is not from a run that can continue; choose a new --out")
        self.step: int = self.state.get("step", 0)
        self.log: list[list[float]] = self.state.get("log", [])

    def restore(self, trainer: Trainer) -> None:
        with reading(self.out / "state.pt"):
            trainer.load_state_dict(trainer.state_dict() | self.state["weights"])
            for name, optimiser in trainer.optimisers.items():
                restore_moments(optimiser, self.state["optimisers"][name])
            for loss, value in zip(trainer.losses.values(), self.log[-1][2:], strict=True):
                loss.fill_(value)
        self.state = {}

    def record(self, trainer: Trainer, seconds: float) -> dict[str, float]:
        losses = dict(zip(trainer.losses, torch.stack(list(trainer.losses.values())).tolist(), strict=True))
        self.require(all(map(math.isfinite, losses.values())))
        self.log.append([self.step, seconds, *losses.values()])
        return losses

    def require(self, finite: bool) -> None:
        if not finite:
            raise UserError(
                f"training is no longer finite at step {self.step}; the last save in {self.out}, if any, is untouched. "
                "Try a lower --lr-g and --lr-d"
            )

    def save(self, trainer: Trainer) -> None:
        samples = preview(trainer)
        weights = {key: x for key, x in trainer.state_dict().items() if not key.startswith(("G_S.", "lpips."))}
        self.require(all_finite(weights.values()))
        optimisers = {name: optimiser.state_dict()["state"] for name, optimiser in trainer.optimisers.items()}
        common = {"pir_format": FORMAT, "step": self.step}
        with replacing(self.out / "state.pt") as path:
            state = {"identity": self.identity, "log": self.log, "weights": weights, "optimisers": optimisers}
            torch.save(common | state, path)
        with replacing(self.out / "generator.pt") as path:
            translator = {key: x.cpu().contiguous() for key, x in trainer.F.state_dict().items()}
            networks = export_networks(trainer.G_ema, trainer.D)
            torch.save(common | networks | {"translator": translator, "settings": asdict(trainer.settings)}, path)
        with replacing(self.out / "samples.png") as path:
            samples.save(path)
        with replacing(self.out / "log.csv") as path:
            header = ",".join(["step", "seconds", *trainer.losses])
            np.savetxt(path, self.log, ["%d", "%.1f"] + ["%.5g"] * len(trainer.losses), ",", header=header, comments="")


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it."""
    from huggingface_hub.utils import WeakFileLock

    with ExitStack() as stack:
        try:
            out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(WeakFileLock(out / ".lock", timeout=1))
        except OSError as error:
            cause = "another run is using it" if isinstance(error, TimeoutError) else error.strerror
            raise UserError(f"cannot write to {out}: {cause}") from error
        yield


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that the loop can finish its iteration and save."""
    received: list[int] = []
    before = {n: signal.signal(n, lambda n, _: received.append(n)) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for n, handler in before.items():
            signal.signal(n, handler)


def train(trainer: Trainer, run: Run) -> None:
    s = trainer.settings
    started = time.monotonic() - (run.log[-1][1] if run.log else 0)
    if run.step:
        run.restore(trainer)
    else:
        trainer.prepare()
    stepper, saved = Stepper(trainer.plan, trainer.iterate, s.seed, trainer.device), time.monotonic()
    with deferred_signals() as stop, tqdm(initial=run.step, total=max(s.steps, run.step), smoothing=0.05) as bar:
        while run.step < s.steps and not stop:
            stepper(run.step)
            run.step += 1
            bar.update()
            due = time.monotonic() - saved >= s.save_every
            if due or run.step % 10 == 0:
                bar.set_postfix(run.record(trainer, time.monotonic() - started), refresh=False)
            if due:
                run.save(trainer)
                saved = time.monotonic()
        if not run.log or run.log[-1][0] < run.step:
            run.record(trainer, time.monotonic() - started)
        if run.step:
            run.save(trainer)
    if stop:
        print(f"Stopped at step {run.step}. The same command continues from there.", file=sys.stderr)
        sys.exit(128 + stop[0])


def adapt(settings: Settings) -> None:
    device, paths = choose_device(settings.device), find_images(settings.target)
    target = Path(os.path.abspath(os.path.expanduser(settings.target)))
    out = Path(settings.out or Path("runs", target.stem if target.is_file() else target.name)).expanduser()
    if out.resolve().is_relative_to(target.resolve()):
        raise UserError(f"{out} is inside --target, where its samples would pass for targets; choose another --out")
    with claimed(out):
        G, D = load_networks(settings.source)
        inputs = {path.resolve() for path in (locate(settings.source), *paths)}
        if any(out.resolve() / name in inputs for name in Run.FILES):
            raise UserError(f"this run would overwrite its own input in {out}; choose another --out")
        images = read_images(paths, G.size)
        images = images[sorted(range(len(images)), key=lambda i: digest([images[i]]))]  # so that names do not matter
        source = digest([*G.parameters(), *(D.parameters() if D else ())])
        free = ("out", "steps", "device", "save_every")  # these may change within a run
        identity = {key: value for key, value in asdict(settings).items() if key not in free}
        run = Run(out, identity | {"source": source, "target": digest([images])})

        precision = str(choose_precision(settings.precision, device)).removeprefix("torch.")
        print(f"{len(images)} image{'s' * (len(images) > 1)}, {G.size} px, {device}, {precision}, {backend(device)}")
        if D is None:
            print("The source has no discriminator, so a fresh one is used.")
        trainer = Trainer(G, D, images, settings)
        del G, D
        train(trainer, run)
    print(f"Step {run.step}: see {out / 'samples.png'}; the generator is {out / 'generator.pt'}")


# ======================================================================================================================
# The command line
# ======================================================================================================================


@dataclass(kw_only=True)
class SampleOptions(Options):
    """Write a generator's images as 00000.png, 00001.png and so on."""

    out: str = setting(MISSING, "the folder for the images")
    count: int = setting(16, "how many", low=1, high=MAX_IMAGES)
    seed: int = setting(0, "decides the latents", high=2**32 - 1)
    truncation: float = setting(1.0, "below 1, images are cleaner and less varied", high=2)
    latents: str = setting("", "an .npy file of shape (N, latent size), in place of --count and --seed")
    interpolate: bool = setting(False, "write interpolation.gif, a loop through the latents, instead")
    beside: str = setting("", "a second checkpoint, such as the source, to show on the left")


@dataclass(kw_only=True)
class TranslateOptions(Options):
    """Redraw photos in the target's style, with the translator in a run's generator.pt."""

    out: str = setting(MISSING, "the folder for the results, each named after its photo")
    photos: list[str] = setting(MISSING, "pictures, or folders of them")


def new_files(folder: str, names: list[str]) -> list[Path]:
    out = Path(folder).expanduser()
    paths = [out / name for name in names]
    if taken := next((path for path in paths if os.path.lexists(path)), None):
        raise UserError(f"{taken} exists and would be overwritten; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    return paths


def write_images(batches: Iterable[Tensor], paths: list[Path]) -> None:
    def write(picture: Image.Image, path: Path) -> None:
        with replacing(path) as partial:
            picture.save(partial, compress_level=1)

    with ThreadPoolExecutor() as pool, tqdm(total=len(paths), disable=None) as bar:
        remaining = iter(paths)
        for batch in batches:
            bar.update(len(list(pool.map(write, map(to_picture, batch.cpu()), remaining))))
    print(f"Wrote {len(paths)} image{'s' * (len(paths) > 1)} to {paths[0].parent}")


def write_animation(batches: Iterable[Tensor], path: Path) -> None:
    frames = (to_picture(image) for batch in batches for image in batch)
    with replacing(path) as partial:
        next(frames).save(partial, save_all=True, append_images=frames, duration=50, loop=0)
    print(f"Wrote {path}")


def read_latents(path: str, G: Generator) -> Tensor:
    with reading(path):
        z = torch.from_numpy(np.atleast_2d(np.load(path)).astype(np.float32)).to(G.const.device)
        if z.shape[1:] != (G.z_dim,) or not 0 < len(z) <= MAX_IMAGES or not all_finite([z]):
            raise UserError(
                f"needs 1 to {MAX_IMAGES:,} rows of {G.z_dim} finite numbers; its shape is {tuple(z.shape)}"
            )
        return z


def loop_through(z: Tensor) -> Tensor:
    """20 latents from each to the next. G normalises z, so a straight line follows the sphere."""
    if not 2 <= len(z) <= 64:
        raise UserError(f"--interpolate takes 2 to 64 latents, not {len(z)}")
    between = torch.arange(20, device=z.device)[:, None] / 20
    return torch.lerp(z[:, None], z.roll(-1, 0)[:, None], between).flatten(0, 1)


@torch.no_grad()
def sample(options: SampleOptions) -> None:
    device = choose_device(options.device)
    new_files(options.out, [])
    generators = [load_networks(source)[0].to(device) for source in (options.beside, options.source) if source]
    G = generators[-1]
    if (generators[0].z_dim, generators[0].size) != (G.z_dim, G.size):
        raise UserError("--beside must have the same latent size and image size as --source")
    z = read_latents(options.latents, G) if options.latents else fixed_latents(G, options.count, options.seed)

    def render(z: Tensor) -> Iterator[Tensor]:
        for part in z.split(batch_size(G.size, device)):
            yield torch.cat([generator(part, options.truncation) for generator in generators], 3)

    if options.interpolate:
        write_animation(render(loop_through(z)), *new_files(options.out, ["interpolation.gif"]))
    else:
        write_images(render(z), new_files(options.out, [f"{i:05}.png" for i in range(len(z))]))


def load_translator(source: str | Path) -> tuple[Translator, int]:
    """A run's translator, and the image size that it was trained at."""
    path = locate(source)
    with reading(source):
        content = read_checkpoint(path)
        if "translator" not in content:
            raise UserError("it has no translator; use the generator.pt of a PIR run")
        F = Translator(content["settings"]["f_width"], content["settings"]["f_kernel"])
        F.load_state_dict(content["translator"])
        return F.eval(), min(build_networks(content)[0].size, 256)


@torch.no_grad()
def translate(options: TranslateOptions) -> None:
    device = choose_device(options.device)
    photos: dict[str, Path] = {}
    for photo in (path for target in options.photos for path in find_images(target)):
        if (other := photos.setdefault(photo.stem.casefold(), photo)) != photo:
            raise UserError(f"{other} and {photo} would both become {photo.stem}.png; rename one")
    paths = new_files(options.out, [f"{photo.stem}.png" for photo in photos.values()])
    F, size = load_translator(options.source)
    F, images = F.to(device), read_images(list(photos.values()), size)
    write_images((F(to_float(part.to(device))) for part in images.split(batch_size(size, device))), paths)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def parse(options: type[Options], arguments: list[str], prog: str | None = None) -> dict[str, Any]:
    """The values given for a dataclass's fields."""
    parser = Parser(prog, description=options.__doc__, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    for spec in fields(options):
        name, help = flag(spec.name), spec.metadata["help"]
        if spec.default not in (MISSING, ""):
            paper = RECIPES["paper"].get(spec.name) if options is Settings else None
            help += f" (default: {spec.default}{'' if paper is None else f'; paper: {paper}'})"
        if spec.type == list[str]:
            parser.add_argument(spec.name, nargs="+", help=help)
        elif spec.type is bool:
            parser.add_argument(name, action=argparse.BooleanOptionalAction, help=help)
        else:
            metavar = "|".join(map(str, spec.metadata["choices"])) or None
            parser.add_argument(name, type=spec.type, required=spec.default is MISSING, help=help, metavar=metavar)
    return vars(parser.parse_args(arguments))


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit("pir: " + "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(error)))
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        sys.exit("pir: out of memory; lower --batch when adapting, or use a smaller source or fewer pictures")
    except KeyboardInterrupt:
        sys.exit(130)


@one_line_errors()
def main(arguments: list[str] | None = None) -> None:
    keep_freed_memory()
    socket.setdefaulttimeout(60)  # a stalled download must end
    match sys.argv[1:] if arguments is None else arguments:
        case ["sample", *rest]:
            sample(SampleOptions(**parse(SampleOptions, rest, "pir sample")))
        case ["translate", *rest]:
            translate(TranslateOptions(**parse(TranslateOptions, rest, "pir translate")))
        case rest:
            given = parse(Settings, rest, "pir")
            adapt(recipe(given.pop("recipe", "fast"), **given))


if __name__ == "__main__":
    main()

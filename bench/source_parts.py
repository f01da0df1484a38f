"""What training a source from scratch and growing one have in common."""

import copy
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

import pir
from stylegan2_ops import checkpoints
from stylegan2_ops.pictures import from_picture, open_picture, sheet, square


def deblocked(path: Path, size: int) -> Tensor:
    """A picture without the blocks of its JPEG: the mean of eight recompressions on shifted grids (Nosratinia 2001)."""
    picture = open_picture(path)
    if tables := getattr(picture, "quantization", None):
        padded, total = np.pad(np.asarray(picture), ((8, 8), (8, 8), (0, 0)), "symmetric"), torch.zeros(())
        for y in range(8):
            file, x = io.BytesIO(), 3 * y % 8
            Image.fromarray(padded[8 - y :, 8 - x :]).save(file, "JPEG", qtables=tables)
            total = total + from_picture(Image.open(file).crop((x, y, x + picture.width, y + picture.height)))
        picture = Image.fromarray((total / 8).round().byte().permute(1, 2, 0).numpy())
    return square(picture, size)


def vgg_head(channels: int, halvings: int) -> nn.Module:
    convs = [nn.Conv2d(channels, 64, 1, bias=False)]
    convs += [nn.Conv2d(128 if i else 64, 128, 3, stride=2, padding=1, bias=False) for i in range(halvings)]
    blocks = (
        nn.Sequential(spectral_norm(c), nn.BatchNorm2d(c.out_channels, track_running_stats=False), nn.LeakyReLU(0.2))
        for c in convs
    )
    return nn.Sequential(*blocks, spectral_norm(nn.Conv2d(convs[-1].out_channels, 1, 3, padding=1)))


class Heads(nn.ModuleList):
    """Discriminators on the LPIPS layers of 64 px images but the first, as in Projected GAN (Sauer et al. 2021)."""

    def __init__(self, lpips: pir.LPIPS, depth: int = 5) -> None:
        super().__init__(vgg_head(len(weight), 3 - i) for i, weight in enumerate(list(lpips.weights)[1:depth]))

    def forward(self, features: list[Tensor]) -> Tensor:
        with torch.autocast(features[0].device.type, torch.bfloat16, features[0].dtype == torch.bfloat16, False):
            scaled = (x.permute(0, 3, 1, 2) * math.sqrt(x[0].numel()) for x in features[1:])
            return torch.cat([head(x) for head, x in zip(self, scaled, strict=True)], 1).float()  # (B, heads, 4, 4)

    def contest(self, optimiser: torch.optim.Optimizer, reals: list[Tensor], fakes: list[Tensor]) -> Tensor:
        """Takes the heads' own step, on the hinge loss, and returns G's loss."""
        with pir.updating(optimiser):
            margins = torch.cat([self(reals), -self([x.detach() for x in fakes])])
            (2 * (1 - margins).relu().mean()).backward()
        return -self(fakes).mean()


def as_source(G: pir.Generator, D: pir.Discriminator) -> dict[str, Any]:
    """A checkpoint in float16. Demodulation cancels a weight's scale, so it is set to the 1 that rates assume."""
    G = copy.deepcopy(G)
    for conv in G.convs:
        weight = conv.get_parameter("weight")
        weight.div_(weight.std())
    networks = checkpoints.export(G, D)
    return {net: {key: x.half() for key, x in networks[net].items()} for net in ("g_ema", "d")}


def faces(G: pir.Generator) -> Image.Image:
    return sheet((("", G(z)) for z in pir.fixed_latents(G, 48).split(12)), G.size)

"""Make data/sketches: pencil drawings of ten faces that ffhq.pt generates."""

import math
import sys
from dataclasses import MISSING, dataclass

import torch
from torch import Tensor
from torch.nn import functional as fn
from torchvision.transforms.functional import gaussian_blur, rgb_to_grayscale

import pir
from stylegan2_ops.files import new_files
from stylegan2_ops.options import one_line_errors, parse, setting
from stylegan2_ops.pictures import write_images

SIZE = 192
SEED, SITTERS = 1, (109, 56, 49, 113, 71, 65, 147, 146, 96, 45)  # picked for their range of pose, hair and age


@dataclass(kw_only=True)
class Options(pir.Options):
    """Draw some of the faces that --source generates."""

    out: str = setting(MISSING, "the folder for the drawings")


def blur(x: Tensor, sigma: float) -> Tensor:
    return gaussian_blur(x, 2 * math.ceil(3 * sigma) + 1, sigma)


def hatching(like: Tensor) -> Tensor:
    """Noise smeared along a diagonal, with unit variance."""
    stroke = torch.eye(21).flip(0)[None, None]
    return fn.conv2d(blur(torch.randn_like(like), 0.7), stroke, padding=10) / 2.5


def pencil(faces: Tensor) -> Tensor:
    """Lines where a face is darker than its surroundings, and hatching where it is darker than its skin."""
    grey = fn.interpolate(rgb_to_grayscale(faces.clamp(-1, 1) / 2 + 0.5), SIZE, mode="bicubic")
    skin = grey[..., SIZE // 2 : SIZE * 2 // 3, SIZE // 3 : SIZE * 2 // 3].mean((2, 3), keepdim=True)
    grey = (grey + 0.1) / (skin + 0.1)
    lines = (4 * (1 - blur(grey, 0.7) / blur(grey, 3)) - 0.02).clamp(min=0)
    shade = 2.4 * (1.15 - blur(grey, 1)).clamp(min=0).square()

    across = torch.linspace(-1, 1, SIZE)
    head = (9 * (1 - (across / 0.88).abs() ** 3 - (across[:, None] / 1.05).abs() ** 3)).sigmoid()  # bare paper outside
    graphite = lines * (1 + 0.2 * torch.randn_like(grey)) + shade * (1 + 0.45 * hatching(grey))
    paper = 0.98 + 0.008 * torch.randn_like(grey)
    return (2 * paper * (-head * graphite.clamp(min=0)).exp() - 1).expand(-1, 3, -1, -1)


@torch.no_grad()
def main(options: Options) -> None:
    G, _ = pir.load_networks(options.source)
    faces = G(pir.fixed_latents(G, max(SITTERS) + 1, SEED)[list(SITTERS)], truncation=0.8)
    torch.manual_seed(0)
    write_images([pencil(faces)], new_files(options.out, [f"{i}.png" for i in range(len(faces))]))


if __name__ == "__main__":
    with one_line_errors():
        main(Options(**parse(Options, sys.argv[1:])))

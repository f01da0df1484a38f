"""Adaptive discriminator augmentation (Karras et al. 2020), with its default blitting, geometry and colour."""

import math

import torch
from torch import Tensor
from torch.nn import functional as fn


def rotation(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)


def augment(x: Tensor, p: Tensor) -> Tensor:
    """Each image takes each transformation with chance p. Every one is a function of a number that is 0 if skipped."""

    def normal(std: float, width: int = 1) -> Tensor:
        return std * torch.randn(len(x), width, device=x.device) * (torch.rand(len(x), 1, device=x.device) < p)

    def uniform(width: int = 1, chance: Tensor = p) -> Tensor:  # in (-1, 1)
        return (2 * torch.rand(len(x), width, device=x.device) - 1) * (torch.rand(len(x), 1, device=x.device) < chance)

    size, twice = x.shape[-1], 1 - (1 - p).sqrt()  # the chance of each of two turns, so that either comes with p
    mirror, stretch = 1 - 2 * (uniform() > 0), normal(0.2).exp2()
    scales = normal(0.2).exp2() * torch.cat([mirror * stretch, 1 / stretch], 1)
    before = (2 * uniform()).round() / 2 + uniform(chance=twice)
    matrix = rotation(math.pi * before) * scales[:, None] @ rotation(math.pi * uniform(chance=twice))
    move = ((uniform(2) * size / 8).round() / size + normal(0.125, 2)) * 2  # the image spans 2
    grid = fn.affine_grid(torch.cat([matrix, move[..., None]], 2), list(x.shape), align_corners=False)
    x = fn.grid_sample(x, grid, padding_mode="reflection", align_corners=False)

    x = (x.flatten(2) + normal(0.2)[..., None]) * normal(0.5).exp2()[..., None]  # brightness and contrast
    luma, hue = x.mean(1, keepdim=True), math.pi * uniform()[..., None]
    chroma = (x - luma) * hue.cos() + (x.roll(1, 1) - x.roll(-1, 1)) / math.sqrt(3) * hue.sin()
    x = luma * (1 - 2 * (uniform() > 0))[..., None] + chroma * normal(1).exp2()[..., None]
    return x.unflatten(2, (size, size))


def adjust(p: Tensor, real_logits: Tensor) -> None:
    """More while D is sure of the pictures, and less otherwise. It takes 100,000 images to go from none to all."""
    p.add_((real_logits.detach().sign().mean() - 0.6).sign() * len(real_logits) / 100_000).clamp_(0, 1)

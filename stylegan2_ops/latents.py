"""Files of latents, as people and the common projectors write them."""

import math
from typing import Any

import torch
from torch import Tensor

from . import containers
from .files import UserError, reading
from .pictures import MAX_IMAGES

NAMES = {"z": "z", "noise": "z", "w": "w", "ws": "w", "wp": "w", "latent": "w", "latents": "w", "dlatents": "w"}


def is_w(x: Tensor, G: Any) -> bool:
    """By its shape or, where z has the same, by its direction."""
    if x.ndim > 2 or x.shape[1] != G.w_dim or G.w_dim != G.z_dim:
        return x.ndim > 2 or x.shape[1] == G.w_dim
    # A random z has a cosine of about 1 / sqrt(length) with the mean w, and a w far more.
    return bool(torch.cosine_similarity(x, G.mean_w(), -1).mean() > 3 / math.sqrt(G.w_dim))


def as_batch(x: Any, kind: str | None, G: Any) -> Tensor:
    x = torch.atleast_2d(containers.as_tensor(x).float().to(G.w_avg.device))
    kind = kind or ("w" if is_w(x, G) else "z")
    if kind == "w" and x.ndim == 2:  # one face's layers, or else several faces
        x = x[None] if len(x) == G.n_styles else x[:, None]
    if x.shape[1:] not in ([(G.z_dim,)] if kind == "z" else [(1, G.w_dim), (G.n_styles, G.w_dim)]):
        wanted = f"rows of {G.z_dim} for z, and rows of {G.w_dim} or blocks of {G.n_styles} x {G.w_dim} for w"
        raise UserError(f"its shape is {tuple(x.shape)}; this generator takes {wanted}")
    return x if kind == "z" else x.expand(-1, G.n_styles, -1)


def gather(content: Any, G: Any) -> Tensor:
    if isinstance(content, list | tuple):
        return torch.cat([gather(item, G) for item in content])
    if isinstance(content, containers.Record) or not isinstance(content, dict):
        return as_batch(content, None, G)
    for name in sorted(content.keys() & NAMES.keys(), key=NAMES.__getitem__):  # a w before a z
        return as_batch(content[name], NAMES[name], G)
    return gather(list(content.values()), G)  # rosinality's projector and pSp have one entry for each photo


def read_latents(path: str, G: Any) -> Tensor:
    """z of shape (N, z_dim), or w of shape (N, n_styles, w_dim), for one of pir.py's generators."""
    with reading(path):
        latents = gather(containers.read(path), G)
        if not 0 < len(latents) <= MAX_IMAGES or not latents.isfinite().all():
            raise UserError(f"it must hold 1 to {MAX_IMAGES:,} latents, all finite")
        return latents

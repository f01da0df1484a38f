"""Train a small source generator from scratch, or with --grow hand one to grow_source.py.

A GAN alone needs millions of images to find what a face is. So each picture gets a fixed code, the codes look like
random latents, and G first learns to draw each picture from its code. Discriminators then add what the codes omit.
"""

import copy
import math
import sys
from dataclasses import MISSING, dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

import pir
from bench.grow_source import Grower
from bench.source_parts import Heads, as_source, deblocked, faces
from stylegan2_ops.devices import choose_device, choose_precision, keep_freed_memory
from stylegan2_ops.files import UserError
from stylegan2_ops.options import one_line_errors, parse, setting
from stylegan2_ops.pictures import find_images, read_images, to_float
from stylegan2_ops.replay import seeded
from stylegan2_ops.runs import claimed, digest, progress

SIZE, Z_DIM, CODE = 64, 128, 64  # a latent is a picture's code, and then random numbers
CHANNELS = [256, 256, 128, 64, 32]  # of G and D, from 4 px up
R1_GAMMA, R1_EVERY = 0.1, 16


class Stage(NamedTuple):
    """G's optimiser and the weights of its losses, until a share of the run is done."""

    until: float
    lr: float
    momentum: float
    lpips: float = 0
    heads: float = 0
    D: float = 0


STAGES = (
    Stage(0.01, lr=0.02, momentum=0.9),
    Stage(0.20, lr=0.02, momentum=0.9, lpips=1),
    Stage(0.60, lr=0.01, momentum=0.5, lpips=1, heads=0.03, D=0.05),
    Stage(0.88, lr=0.006, momentum=0.5, lpips=1, heads=0.03, D=0.05),
    Stage(1.00, lr=0.002, momentum=0.5, lpips=1, heads=0.03, D=0.05),
)


@dataclass(kw_only=True)
class Options(pir.Options):
    """Train a 64 px StyleGAN2 on the pictures in --source, or double one's size. The same command continues."""

    source: str = setting(MISSING, "a folder of pictures")
    grow: str = setting("", "a source of 64 px or more to begin from; the result has twice its size")
    out: str = setting("runs/source", "the run's folder; its generator.pt is the source")
    steps: int = setting(8_000, "iterations; the stages are shares of this number", low=1)
    batch: int = setting(64, "images in each step", low=2, high=1024)
    seed: int = setting(0, "decides every random choice", high=2**32 - 1)
    save_every: float = setting(60.0, "seconds between saves")
    snapshot_every: int = setting(0, "iterations between generators that are kept; 0 keeps none")


def emphasis(x: Tensor) -> Tensor:
    """Weights (H, W) with mean 1 for a batch (..., H, W). Highest in the middle, where the subject is."""
    across = (torch.arange(x.shape[-1], device=x.device) + 0.5) / x.shape[-1] - 0.5
    weights = 1 + 6 * torch.exp(-(across**2 + (across[:, None] - 0.08) ** 2) / (2 * 0.17**2))
    return weights / weights.mean()


def describe(lpips: pir.LPIPS, images: Tensor) -> Tensor:
    """One row for each uint8 image: its LPIPS features and its colours, both on a coarse grid."""
    pixels = to_float(images)
    parts = [0.01 * fn.avg_pool2d(pixels * emphasis(pixels).sqrt(), 4)]
    for x in (layer.permute(0, 3, 1, 2) for layer in lpips.features(pixels)[1:]):
        pool = max(x.shape[-1] // 8, 1)
        parts.append(pool * fn.avg_pool2d(x * emphasis(x).sqrt(), pool))
    return torch.cat([part.flatten(1) for part in parts], 1)


def gaussianise(codes: Tensor) -> Tensor:
    """Moves rows a little, until along any direction they are spread as a standard normal is."""
    quantiles = torch.special.ndtri((torch.arange(len(codes), device=codes.device) + 0.5) / len(codes))
    for _ in range(20):
        rotation = torch.linalg.qr(torch.randn(codes.shape[1], codes.shape[1], device=codes.device)).Q
        codes = quantiles[(codes @ rotation).argsort(0).argsort(0)] @ rotation.T
    return codes


def encode(lpips: pir.LPIPS, images: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's code, from the principal components of its description, and how much each component matters."""
    rows = torch.cat([describe(lpips, part) for part in images[torch.randperm(len(images))[:4000]].split(16)])
    _, strengths, directions = torch.pca_lowrank(rows, CODE, niter=4)
    codes = torch.cat([describe(lpips, part) @ directions for part in images.split(16)])
    return gaussianise((codes - codes.mean(0)) / (codes.std(0) + 1e-8)), strengths


def augment(x: Tensor) -> Tensor:
    """Zhao et al.'s differentiable colour, translation and cutout, which keep D from learning the set by heart."""
    batch, size = len(x), x.shape[-1]
    brightness, saturation, contrast = torch.rand(3, batch, 1, 1, 1, device=x.device)
    x = x + brightness - 0.5
    x = x.mean(1, keepdim=True).lerp(x, 2 * saturation)
    x = x.mean((1, 2, 3), keepdim=True).lerp(x, contrast + 0.5)

    pixels = torch.arange(size, device=x.device)
    shifts = torch.randint(-size // 8, size // 8 + 1, (2, batch, 1, 1, 1), device=x.device)
    down, across = (pixels[:, None] == pixels + shifts).to(x.dtype)  # shift matrices
    x = down @ x @ across

    rows, columns = (pixels + 0.5 - torch.randint(size + 1, (2, batch, 1, 1), device=x.device)).abs() < size // 4
    return x * ~(rows[..., None] & columns[..., None, :])


def as_matrix(x: Tensor) -> Tensor:
    """A view, if a convolution's weight is channels_last."""
    return x.movedim(1, -1).flatten(1)


class SourceTrainer(nn.Module):
    codes: Tensor

    def __init__(self, images: Tensor, options: Options) -> None:
        super().__init__()
        self.images, self.settings, self.device = torch.cat([images, images.flip(3)]), options, images.device
        self.losses = {"G": torch.zeros((), device=self.device)}
        self.G, self.D = pir.Generator([Z_DIM] * 3, CHANNELS), pir.Discriminator(CHANNELS)
        self.G_ema = copy.deepcopy(self.G).eval()
        self.lpips = pir.LPIPS()
        self.heads = Heads(self.lpips)
        self.register_buffer("codes", torch.zeros(len(self.images), CODE))
        self.requires_grad_(False).to(images.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.G.precision = self.D.precision = choose_precision("auto", images.device)
        self.lpips.vgg.to(self.G.precision)

        # Muon takes G's hidden matrices, which it trains sooner than Adam does. They never reach Adam with a gradient.
        hidden = [p for name, p in self.G.convs.named_parameters() if name.endswith("weight")]
        self.matrices = {p: as_matrix(p.data) for p in hidden}
        self.optimisers = {
            "G": pir.adam((p for name, p in self.G.named_parameters() if "mapping" not in name), 0.0, (0.9, 0.99)),
            "mapping": pir.adam(self.G.mapping.parameters(), 0.0, (0.9, 0.99)),
            "matrices": torch.optim.Muon(self.matrices.values(), weight_decay=0, adjust_lr_fn="match_rms_adamw"),
            "heads": pir.adam(self.heads.parameters(), 0.001, (0.0, 0.99)),
            "D": pir.adam(self.D.parameters(), 0.002, (0.0, 0.99)),
        }

    @torch.no_grad()
    def prepare(self) -> None:
        """Find the codes, and start G so that it is faint and heeds their strongest components most."""
        self.codes, strengths = encode(self.lpips, self.images)
        heed = fn.pad(strengths, (0, Z_DIM - CODE), value=float(strengths[-1]) / 2)
        for name, p in self.G.named_parameters():
            if name.startswith("mapping") and name.endswith("weight"):
                nn.init.orthogonal_(p, float(p.std()) * math.sqrt(Z_DIM))
        self.G.get_parameter("mapping.0.weight").mul_(fn.normalize(heed, dim=0) * math.sqrt(Z_DIM))
        for level in range(len(CHANNELS)):
            self.G.get_parameter(f"to_rgbs.{level}.weight").mul_(0.1)
        pir.update_average(self.G_ema, self.G, 0)

    def plan(self, step: int) -> tuple[Stage, bool]:
        stage = next(stage for stage in STAGES if step < stage.until * self.settings.steps)
        return stage, stage.D > 0 and step % R1_EVERY == 0

    def iterate(self, plan: tuple[Stage, bool]) -> None:
        stage, r1 = plan
        chosen = torch.randint(len(self.images), (self.settings.batch,), device=self.images.device)
        real, code = to_float(self.images[chosen]), self.codes[chosen]
        if r1:
            with pir.updating(self.optimisers["D"]):
                (R1_GAMMA / 2 * R1_EVERY * pir.R1(self.D, augment(real))).backward()

        for name, scale in (("G", 1), ("mapping", 10), ("matrices", 2)):
            options = {"lr": scale * stage.lr, "betas": (stage.momentum, 0.99), "momentum": stage.momentum}
            self.optimisers[name].param_groups[0].update(options)
        with pir.updating(self.optimisers["G"], self.optimisers["mapping"]):
            fake = self.G(torch.cat([code, torch.randn(len(code), Z_DIM - CODE, device=code.device)], 1))
            (loss := self.loss(stage, real, fake)).backward()
            self.losses["G"].copy_(loss.detach())
            with pir.updating(self.optimisers["matrices"]):
                for p, matrix in self.matrices.items():
                    assert p.grad is not None
                    matrix.grad, p.grad = as_matrix(p.grad), None
        pir.update_average(self.G_ema, self.G, 0.5 ** (50 / self.settings.steps))

    def loss(self, stage: Stage, real: Tensor, fake: Tensor) -> Tensor:
        """G's loss. Each discriminator in use takes its own step first."""
        loss = 0.5 * ((fake - real).abs() * emphasis(real)).mean()
        if stage.lpips:
            reals, fakes = self.lpips.features(real), self.lpips.features(fake)
            for x, y in zip(reals, fakes, strict=True):
                errors = fn.mse_loss(y, x, reduction="none").sum(3)
                loss += stage.lpips * (errors * emphasis(errors)).sum() / len(real)
        if stage.heads:
            loss += stage.heads * self.heads.contest(self.optimisers["heads"], reals, fakes)
        if stage.D:
            real, fake = augment(real), augment(fake)
            with pir.updating(self.optimisers["D"]):
                (pir.L_D([self.D(real)], True) + pir.L_D([self.D(fake.detach())], False)).backward()
            loss += stage.D * pir.L_G([self.D(fake)])
        return loss


def main(options: Options) -> None:
    keep_freed_memory()
    device, out = choose_device(options.device), Path(options.out)
    if out.resolve().is_relative_to(Path(options.source).resolve()):
        raise UserError("--out must be outside --source")
    if len(paths := find_images(options.source)) < CODE:
        raise UserError(f"{options.source}: a source needs {CODE} pictures or more, and thousands to be good")
    with claimed(out) as run, seeded(options.seed, device):
        identity = {"steps": options.steps, "seed": options.seed}
        if options.grow:
            small = pir.load_networks(options.grow)[0]
            if small.size < SIZE:
                raise UserError(f"{options.grow}: --grow needs a source of {SIZE} px or more")
            images = torch.stack([deblocked(path, 2 * small.size) for path in progress(paths, "Reading")])
            run.identify(identity | {"source": digest([images]), "grow": digest(small.parameters())})
            trainer: Grower | SourceTrainer = Grower(small, images.to(device), options)
        else:
            images = read_images(paths, SIZE)
            run.identify(identity | {"source": digest([images])})
            trainer = SourceTrainer(images.to(device), options)
        run.train(trainer, partial(faces, trainer.G_ema), partial(as_source, trainer.G_ema, trainer.D))


if __name__ == "__main__":
    with one_line_errors():
        main(Options(**parse(Options, sys.argv[1:])))

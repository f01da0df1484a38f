"""Train a small source generator from scratch."""

import copy
import sys
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as fn
from tqdm import tqdm

import pir
from bench.metrics import load_folder
from pir import setting

MAPPING = [128] * 3
G_CHANNELS, D_CHANNELS = [256, 256, 192, 96, 48], [256, 256, 128, 64, 32]  # from 4 to 64 px
LAZY = 16  # iterations between R1 penalties


@dataclass(kw_only=True)
class Options(pir.Options):
    """Train a 64 px StyleGAN2 on the pictures in --source. Ctrl-C saves, and the same command continues."""

    source: str = setting(MISSING, "a folder of pictures")
    out: str = setting("runs/source", "the folder for source.pt, samples.png and training.pt")
    steps: int = setting(40_000, "iterations, the autoencoder's included", low=1)
    autoencoder: int = setting(0, "how many of them train G as an autoencoder's decoder: a head start for a CPU")
    batch: int = setting(64, "images in each step", low=2, high=1024)
    lr: float = setting(0.0025, "both networks' learning rate", high=1)
    r1: float = setting(0.1, "gamma of the R1 penalty")
    half_life: float = setting(300.0, "of the averaged generator, in iterations", low=1)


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


def principal_components(images: Tensor, count: int) -> Callable[[Tensor], Tensor]:
    """A linear encoder. Its codes are white, so that random latents decode to pictures too; a trained one's are not."""
    bump = torch.hann_window(34, periodic=False, device=images.device)[1:-1].sqrt()  # the middle matters most

    def pixels(x: Tensor) -> Tensor:
        return (pir.shrink(x, 32) * bump * bump[:, None]).flatten(1)

    rows = torch.cat([pixels(images), pixels(images.flip(3))])
    _, strengths, directions = torch.pca_lowrank(rows, min(count, len(rows) - 1), niter=4)
    mean, whitening = rows.mean(0), directions / (strengths / len(rows) ** 0.5 + 1e-4)
    return lambda x: (pixels(x) - mean) @ whitening


class SourceTrainer(nn.Module):
    def __init__(self, images: Tensor, options: Options) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.images, self.options = images, options
        self.G, self.D = pir.Generator(MAPPING, G_CHANNELS), pir.Discriminator(D_CHANNELS)
        self.G_ema = copy.deepcopy(self.G).eval()
        self.lpips = pir.LPIPS()
        self.requires_grad_(False).to(images.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.G.precision = self.D.precision = pir.choose_precision("auto", images.device)
        self.lpips.vgg.to(self.G.precision)
        self.optimisers = {
            "G": pir.adam(self.G.parameters(), options.lr, (0.0, 0.99)),
            "D": pir.adam(self.D.parameters(), options.lr, (0.0, 0.99)),
            "autoencoder": pir.adam(self.G.parameters(), 4 * options.lr, (0.9, 0.99)),
        }

        self.encoder = principal_components(pir.to_float(images[:5000]), 48) if options.autoencoder else None

    def plan(self, step: int) -> str:
        return "autoencoder" if step < self.options.autoencoder else "GAN" if step % LAZY else "GAN and R1"

    def iterate(self, plan: str) -> None:
        real = pir.real_batch(self.images, self.options.batch)
        if plan == "autoencoder":
            self.step_autoencoder(real)
        else:
            self.step_GAN(real, plan == "GAN and R1")
        pir.update_average(self.G_ema, self.G, 0.5 ** (1 / self.options.half_life))

    def step_autoencoder(self, real: Tensor) -> None:
        assert self.encoder
        with pir.updating(self.optimisers["autoencoder"]):
            code = self.encoder(real)
            rest = torch.randn(len(code), self.G.z_dim - code.shape[1], device=code.device)
            rebuilt = self.G(torch.cat([code, rest], 1))
            perceptual = self.lpips(self.lpips.features(rebuilt), self.lpips.features(real))
            (perceptual + fn.l1_loss(rebuilt, real)).backward()

    def step_GAN(self, real: Tensor, r1: bool) -> None:
        G, D = self.G, self.D

        with pir.updating(self.optimisers["G"]):
            fake = G(torch.randn(len(real), G.z_dim, device=real.device))
            with pir.updating(self.optimisers["D"]):
                pir.L_D(D(augment(real)), D(augment(fake.detach()))).backward()
            pir.L_G(D(augment(fake))).backward()
        if r1:
            with pir.updating(self.optimisers["D"]):
                (self.options.r1 / 2 * LAZY * pir.R1(D, augment(real))).backward()

    def save(self, out: Path, step: int) -> None:
        if not pir.all_finite(self.parameters()):
            raise pir.UserError(f"training is no longer finite at step {step}; try a lower --lr")
        with pir.replacing(out / "training.pt") as path:
            optimisers = [optimiser.state_dict()["state"] for optimiser in self.optimisers.values()]
            data = pir.digest([self.images.cpu()])
            torch.save({"step": step, "data": data, "weights": self.state_dict(), "optimisers": optimisers}, path)
        with pir.replacing(out / "source.pt") as path:
            networks = pir.export_networks(self.G_ema, self.D)
            torch.save({net: {key: x.half() for key, x in networks[net].items()} for net in ("g_ema", "d")}, path)
        with pir.replacing(out / "samples.png") as path:
            pir.grid(list(self.G_ema(pir.fixed_latents(self.G, 96)).split(16))).save(path)

    def restore(self, path: Path) -> int:
        with pir.reading(path):
            state = pir.read_checkpoint(path)
            if state["data"] != pir.digest([self.images.cpu()]):
                raise pir.UserError("this run had other pictures; choose a new --out")
            self.load_state_dict(state["weights"])
            for optimiser, saved in zip(self.optimisers.values(), state["optimisers"], strict=True):
                pir.restore_moments(optimiser, saved)
            return state["step"]


def main(options: Options) -> None:
    pir.keep_freed_memory()
    device, out = pir.choose_device(options.device), Path(options.out)
    if out.resolve().is_relative_to(Path(options.source).resolve()):
        raise pir.UserError("--out must be outside --source")
    if any(out.glob("[!.]*")) and not (out / "training.pt").exists():
        raise pir.UserError(f"{out} holds other files; choose a new --out")
    with pir.claimed(out):
        trainer = SourceTrainer(load_folder(options.source, 64).to(device), options)
        step = trainer.restore(out / "training.pt") if (out / "training.pt").exists() else 0
        stepper = pir.Stepper(trainer.plan, trainer.iterate, 0, device)
        with pir.deferred_signals() as stop, tqdm(initial=step, total=options.steps, mininterval=5) as bar:
            while step < options.steps and not stop:
                stepper(step)
                step += 1
                bar.update()
                if step % 500 == 0:
                    trainer.save(out, step)
            trainer.save(out, step)


if __name__ == "__main__":
    with pir.one_line_errors():
        main(Options(**pir.parse(Options, sys.argv[1:])))

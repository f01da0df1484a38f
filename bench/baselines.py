"""PIR's rivals, each as a variation on pir.Trainer."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

import pir
from stylegan2_ops.pictures import to_float

# They share the paper's StyleGAN2 settings. They have no translator, and their average is scaled to short runs.
OWN_LOSS: dict[str, Any] = dict(rec_every=1, f_steps=0, f_width=1, lambda1=1.0, keep=0.0)
WITH_PATCHES = OWN_LOSS | dict(recipe="paper", average=0.98)
IMAGE_LEVEL_ONLY = WITH_PATCHES | dict(image_every=1, anchors=False)


class FineTuning(pir.Trainer):
    """The adversarial loss alone. The other rivals build on this, so none spends time on pairs or the likeness."""

    def batches(self, plan: pir.Plan) -> Any:
        real, fake, _ = super().batches(plan._replace(reconstruct=False))
        return real, fake, lambda: (None, None)

    def content_loss(self, S: Any, T: Any) -> Tensor:
        return self.lambda1.new_zeros(())

    def steer(self) -> None:
        pass


class FreezeD(FineTuning):
    """Mo et al. 2020: D's blocks above 32 px stay as they are."""

    def prepare(self) -> None:
        late = nn.ModuleList([self.D.blocks[-3:], self.D.conv, self.D.dense, self.D.out])
        self.optimisers["D"].param_groups[0]["params"] = list(late.parameters())


class MineGAN(FineTuning):
    """Wang et al. 2020: an MLP before the mapping. First it trains alone against D, then everything does."""

    mining_steps = 100

    def prepare(self) -> None:
        n = self.G_T.z_dim
        self.miner = nn.Sequential(pir.Linear(n, n, activate=True), pir.Linear(n, n), nn.RMSNorm(n, None, False))
        self.G_T.mapping.insert(0, self.miner.requires_grad_(False).to(self.device))
        self.G_ema.mapping.insert(0, copy.deepcopy(self.miner))
        self.mining_adam = pir.adam(self.miner.parameters(), self.settings.lr_g, (0.0, 0.992))
        self.full_adam = pir.adam(self.G_T.parameters(), self.settings.lr_g, (0.0, 0.992))

    def plan(self, step: int) -> Any:
        return super().plan(step), step < self.mining_steps

    def iterate(self, plan: Any) -> None:
        plan, mining = plan
        self.optimisers["G"] = self.mining_adam if mining else self.full_adam
        super().iterate(plan)


def activations(G: pir.Generator, styles: Tensor) -> list[Tensor]:
    """The output of each of G's convolutions."""
    outputs: list[Tensor] = []
    hooks = [conv.register_forward_hook(lambda _, __, x: outputs.append(x.float())) for conv in G.convs]
    G.synthesise(styles)
    for hook in hooks:
        hook.remove()
    return outputs


def distance_consistency(source: list[Tensor], target: list[Tensor], layers: Tensor) -> Tensor:
    """CDC's KL divergence between softmaxes of sample i's similarities to the others, in layers[i]."""
    samples = torch.arange(len(layers), device=layers.device)
    others = (samples[:, None] + samples[1:]) % len(samples)

    def log_softmax(features: list[Tensor]) -> Tensor:
        units = (fn.normalize(x.permute(0, 2, 3, 1).flatten(1)) for x in features)
        similarities = torch.stack([(x[:, None] * x).sum(2) for x in units])  # (layers, B, B)
        return similarities[layers, samples].gather(1, others).log_softmax(1)

    return fn.kl_div(log_softmax(target), log_softmax(source), reduction="none", log_target=True).mean()


class CDC(FineTuning):
    """Ojha et al. 2021: cross-domain distance consistency in place of L_rec."""

    def content_loss(self, S: Any, T: Any) -> Tensor:
        z = self.latents()
        source = activations(self.G_S, self.G_S.styles(z))
        target = activations(self.G_T, self.G_T.styles(z))
        layers = torch.randint(1, len(source), (len(z),), device=self.device)
        return 1000 * distance_consistency(source, target, layers)


def windows(x: Tensor, n: int) -> Tensor:
    """(B, C, H, W) cut into n x n squares: (B, n * n, pixels, C)."""
    return x.unflatten(3, (n, -1)).unflatten(2, (n, -1)).permute(0, 2, 4, 3, 5, 1).flatten(3, 4).flatten(1, 2)


def self_correlation(source: Tensor, target: Tensor) -> Tensor:
    """RSSA: pixels of one image should resemble each other as in the source, within each quarter and the centre."""

    def correlations(x: Tensor) -> list[Tensor]:
        x = fn.avg_pool2d(fn.normalize(x), 2)
        edge = x.shape[-1] // 4
        return [w @ w.mT for w in (windows(x, 2), windows(x[..., edge:-edge, edge:-edge], 1))]

    return torch.stack(list(map(fn.smooth_l1_loss, correlations(target), correlations(source)))).sum()


def disturbance_correlation(source: Tensor, target: Tensor, n: int) -> Tensor:
    """RSSA: and so should the pixels of two images with nearby latents."""
    s, t = windows(fn.normalize(source), n), windows(fn.normalize(target), n)
    pairs = combinations(range(len(s)), 2)
    terms = [fn.l1_loss((t[i] @ t[j].mT).softmax(2), (s[i] @ s[j].mT).softmax(2)) for i, j in pairs]
    return torch.stack(terms).mean() * s.shape[2]


class RSSA(FineTuning):
    """Xiao et al. 2022: two structural losses, and styles pulled toward the span of the inverted pictures."""

    inversion_steps = 60
    pulls = (0, 0, 0, 0.05, 0.05, 0.05, 0.05, 0.45, 0.45, 0.65, 0.65, 0.85, 0.85, 0.85)  # by layer, at 256 px

    def prepare(self) -> None:
        fits = [pir.invert(self.G_S, self.lpips, to_float(x), self.inversion_steps) for x in self.images.split(5)]
        basis = torch.linalg.qr(torch.cat([self.G_S.styles(z) + offsets for z, offsets in fits]).mean(1).T).Q
        n = self.G_S.n_styles
        pulls = basis.new_tensor([self.pulls[round(i * 13 / (n - 1))] for i in range(n)])[:, None]

        def pulled(styles: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
            w = styles(z)
            return w.lerp(fn.normalize(w @ basis @ basis.T, dim=2) * w.norm(dim=2, keepdim=True), pulls)

        for G in (self.G_S, self.G_T, self.G_ema):
            G.styles = partial(pulled, G.styles)  # type: ignore[method-assign]

    def plan(self, step: int) -> Any:
        return super().plan(step), step % 6 == 0

    def iterate(self, plan: Any) -> None:
        plan, self.disturb = plan
        super().iterate(plan)

    def content_loss(self, S: Any, T: Any) -> Tensor:
        def layers(z: Tensor) -> list[tuple[Tensor, Tensor]]:
            return list(zip(*(activations(G, G.styles(z)) for G in (self.G_S, self.G_T)), strict=True))

        size = self.G_S.size
        terms = [0.8 * self_correlation(s, t) for s, t in layers(self.latents()) if s.shape[-1] >= max(size // 4, 8)]
        if self.disturb:
            for s, t in layers(0.85 * self.latents()[:1] + 0.15 * self.latents())[:-2]:
                terms.append(0.4 * disturbance_correlation(s, t, 4 if s.shape[-1] >= max(size // 4, 8) else 1))
        return torch.stack(terms).sum()

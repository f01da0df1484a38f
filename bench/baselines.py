"""The rivals that adapt the generator, each as a variation on pir.Trainer."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

import pir
from bench import ada
from stylegan2_ops.pictures import to_float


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
        for name, network in (("miner", self.miner), ("G", self.G_T)):
            self.optimisers[name] = pir.adam(network.parameters(), self.settings.lr_g, (0.0, 0.992))

    def plan(self, step: int) -> Any:
        return super().plan(step), step < self.mining_steps

    def iterate(self, plan: Any) -> None:
        (plan, mining), optimisers = plan, self.optimisers
        self.optimisers = optimisers | {"G": optimisers["miner" if mining else "G"]}
        super().iterate(plan)
        self.optimisers = optimisers


@contextmanager
def recording(modules: Iterable[nn.Module]) -> Iterator[list[Tensor]]:
    """A list that takes each output of these modules."""
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda _, __, x: outputs.append(x.float())))
        yield outputs


def activations(G: pir.Generator, styles: Tensor) -> list[Tensor]:
    """The output of each of G's convolutions."""
    with recording(G.convs) as outputs:
        G.synthesise(styles)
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
        source, target = (activations(G, G.styles(z)) for G in (self.G_S, self.G_T))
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
        generators, z, large = (self.G_S, self.G_T), self.latents(), max(self.G_S.size // 4, 8)
        layers = zip(*(activations(G, G.styles(z)) for G in generators), strict=True)
        terms = [0.8 * self_correlation(s, t) for s, t in layers if s.shape[-1] >= large]
        if self.disturb:  # its latents are not pulled
            z = 0.85 * self.latents()[:1] + 0.15 * self.latents()
            for s, t in zip(*(activations(G, pir.Generator.styles(G, z))[:-2] for G in generators), strict=True):
                terms.append(0.4 * disturbance_correlation(s, t, 4 if s.shape[-1] >= large else 1))
        return torch.stack(terms).sum()


class RICK(FineTuning):
    """Zhao et al. 2023: by Fisher information, the top --keep of the filters are frozen, and the least are pruned."""

    warmup, rank_every, pruned_share = 250, 50, 0.001

    def prepare(self) -> None:
        convs = self.G_T.convs[1:]
        self.kinds = [  # each is ranked apart. A layer is its weight, and its bias if that belongs to the filter
            [[conv.get_parameter("weight")] for conv in convs],
            [list(conv.get_submodule("affine").parameters()) for conv in convs],
            [list(conv.parameters()) for block in self.D.blocks for conv in block.children()],
        ]
        ranked = [p for kind in self.kinds for layer in kind for p in layer]
        self.free, self.alive = ({p: torch.ones_like(p) for p in ranked} for _ in range(2))
        for i, mask in enumerate([*self.free.values(), *self.alive.values()]):  # so that they are saved
            self.register_buffer(f"mask{i}", mask)
        self.last = set(nn.ModuleList([self.D.conv, self.D.dense, self.D.out]).parameters())
        self.open = self.last | {*convs.parameters(), *self.D.blocks.parameters()}
        for name in ("G", "D"):
            self.optimisers[name].register_step_pre_hook(self.mask)

    def plan(self, step: int) -> Any:
        warm = step >= self.warmup
        return super().plan(step), warm, warm and (step - self.warmup) % self.rank_every == 0

    def iterate(self, plan: Any) -> None:
        plan, self.warm, rank = plan
        if rank:
            self.rank(self.fisher(plan))
        if self.warm:
            super().iterate(plan)
            return
        if plan.r1:
            self.step_R1(plan)
        real, fake, _ = self.batches(plan)
        with pir.updating(self.optimisers["D"], self.optimisers["patches"]):
            (pir.L_D(self.judge(plan, fake()), False) + pir.L_D(self.judge(plan, real()), True)).backward()

    def fisher(self, plan: pir.Plan) -> dict[Tensor, Tensor]:
        """The squared gradients of G's loss and of D's, summed over five pairs of single images."""
        plan = plan._replace(image_level=True, scale=0)
        information: dict[Tensor, Tensor] = {p: torch.zeros_like(p) for p in self.free}
        of_D = [p for layer in self.kinds[2] for p in layer]
        of_G = [p for kind in self.kinds[:2] for layer in kind for p in layer]
        with pir.unfrozen(information):
            for _ in range(5):
                images = self.G_T(self.latents()[:1]), pir.real_batch(self.images, 1)
                fake, real = (self.judge(plan, self.look(x, plan.patch_level)) for x in images)
                for loss, weights in ((pir.L_G(fake), of_G), (pir.L_D(fake, False) + pir.L_D(real, True), of_D)):
                    for p, gradient in zip(weights, torch.autograd.grad(loss, weights, retain_graph=True), strict=True):
                        information[p] += gradient.square()
        return information

    def rank(self, information: dict[Tensor, Tensor]) -> None:
        for kind in self.kinds:
            filters = [sum(information[p].reshape(len(p), -1).mean(1) for p in layer) / len(layer) for layer in kind]
            ordered = torch.cat(filters).sort().values  # type: ignore[arg-type]
            low, high = (ordered[int(q * (len(ordered) - 1))] for q in (self.pruned_share, 1 - self.settings.keep))
            for layer, x in zip(kind, filters, strict=True):
                for p in layer:
                    rows = x.view(-1, *[1] * (p.ndim - 1))  # type: ignore[union-attr]
                    self.free[p].copy_(self.alive[p].mul_(rows > low) * (rows <= high))
                    p.mul_(self.alive[p])

    def mask(self, optimiser: torch.optim.Optimizer, *_: Any) -> None:
        """Before a step. Adam has no momentum here, so a weight without a gradient stays."""
        for p in (p for group in optimiser.param_groups for p in group["params"] if p.grad is not None):
            if p not in (self.open if self.warm else self.last):
                p.grad = None
            elif p in self.free:
                p.grad.mul_(self.free[p])


class WeditGAN(FineTuning):
    """Duan et al. 2024: G is frozen but for one offset of w for each layer, and D sees augmented images."""

    def prepare(self) -> None:
        def moved(styles: Callable[[Tensor], Tensor], offsets: Tensor, z: Tensor) -> Tensor:
            return styles(z) + offsets

        for G in (self.G_ema, self.G_T):
            offsets = nn.Parameter(G.w_avg.new_zeros(G.n_styles, G.w_dim), requires_grad=False)
            G.offsets, G.styles = offsets, partial(moved, G.styles, offsets)  # type: ignore[method-assign]
        self.optimisers["G"] = pir.adam([offsets], self.settings.lr_g, (0.0, 0.992))
        self.chance = nn.Buffer(self.lambda1.new_zeros(()))

    def judge(self, plan: pir.Plan, batch: pir.Batch) -> list[Tensor]:
        logits = super().judge(plan, batch._replace(view=ada.augment(batch.view, self.chance)))
        if batch is self.real and plan.image_level:
            ada.adjust(self.chance, logits[0])
        return logits

    def batches(self, plan: pir.Plan) -> Any:
        real, *others = super().batches(plan)
        self.real = real()
        return lambda: self.real, *others

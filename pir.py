"""PIR: Few-shot Image Generation via Style Adaptation and Content Preservation.

He, Yang, Liu and Lin, arXiv 2311.18169. Equation numbers are the paper's.

    python pir.py --source ffhq.pt --target data/sketches
    python pir.py sample --source runs/sketches/generator.pt --out samples
    python pir.py translate --source runs/sketches/generator.pt --out drawn my-pictures

A copy G_T of a pretrained generator G_S learns the style of a few pictures from a discriminator D. Alone, that ends in
copies of the pictures. So a translator F must be able to rebuild each of G_S(z) and G_T(z) from the other's content
and its own style, which it can do only while G_T keeps the content of G_S. `Trainer.iterate` has the three steps.

The method:   settings, the translator, LPIPS and the discriminators' heads, the equations, one iteration
Beside it:    what the default recipe adds to the paper, StyleGAN2's regularisers and networks
The program:  framing and inverting photos, runs, commands
Elsewhere:    stylegan2_ops/ has what any StyleGAN2 program needs: the ops, file formats, flags and the run's folder
"""

import copy
import math
import os
import socket
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, asdict, dataclass
from functools import cache, cached_property, partial
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as fn
from tqdm import tqdm

from stylegan2_ops import backend, checkpoints, conv2d, fused_bias_act, pictures, upfirdn2d
from stylegan2_ops.checkpoints import BLUR, MAPPING_RATE
from stylegan2_ops.devices import batch_size, choose_device, choose_precision, keep_freed_memory
from stylegan2_ops.files import UserError, new_files, reading
from stylegan2_ops.formats import read_saved
from stylegan2_ops.latents import read_latents
from stylegan2_ops.options import Options, one_line_errors, parse, setting
from stylegan2_ops.pictures import to_float
from stylegan2_ops.replay import seeded
from stylegan2_ops.runs import claimed, digest, progress

# ======================================================================================================================
# Settings
# ======================================================================================================================


@dataclass(kw_only=True)
class Settings(Options):
    """Adapt a generator to a few pictures. Other commands: sample, translate."""

    target: str = setting(MISSING, "a folder of pictures, or one picture")
    out: str = setting("", "the run's folder (default: runs/<target's name>)")
    recipe: str = setting("fast", "which defaults the other settings take", choices=("fast", "paper"))
    frame: str = setting("auto", "crop to the subject, or to the centre", paper="centre", choices=("auto", "centre"))
    keep: float = setting(0.3, "how much of the source's content to keep; 0 fixes lambda1", paper=0.0, high=1)
    steps: int = setting(300, "iterations; a larger number extends a finished run", paper=5000, low=1)
    batch: int = setting(4, "images in each step", low=1, high=1024)
    seed: int = setting(0, "decides every random choice", high=2**32 - 1)
    precision: str = setting("auto", "auto is bfloat16 where it is fast", choices=("auto", "float32", "bfloat16"))
    save_every: float = setting(60.0, "seconds between saves")
    snapshot_every: int = setting(0, "iterations between generators that are kept; 0 keeps none", paper=500)

    lr_g: float = setting(0.003, "the generator's learning rate", paper=0.0016, high=1, heading="the recipe")
    lr_d: float = setting(0.005, "the discriminator's learning rate", paper=0.00188, high=1)
    view: int = setting(64, "the losses see images at this size or less", paper=2048, choices=(64, 128, 256, 2048))
    shift: float = setting(1.3, "how far latents first move toward a near domain; 1 fits best", paper=0.0, high=4)
    settle: float = setting(2.0, "G_T's rate falls with a domain's distance, to this power", paper=0.0, high=4)
    patches: str = setting("vgg", "whose features the patch-level heads read", paper="d", choices=("vgg", "d"))
    image_every: int = setting(2, "iterations between those with the image-level discriminator", paper=4, low=1)
    anchors: bool = setting(False, "that discriminator sees only latents near one anchor per picture", paper=True)
    mixing: float = setting(0.0, "chance of style mixing", paper=0.9, high=1)
    r1: float = setting(0.5, "gamma of the R1 penalty, applied every 16 iterations", paper=10.0)
    path_length: float = setting(0.0, "weight of the path-length penalty, applied every 4 iterations", paper=2.0)
    average: float = setting(0.97, "decay of the averaged generator", paper=0.99778, high=1)
    lambda1: float = setting(30.0, "weight of L_rec while the likeness equals --keep", paper=0.6)
    rec_every: int = setting(4, "iterations between those with L_rec and steps of F", paper=1, low=1)
    reuse: bool = setting(True, "the three steps share one batch of generated images", paper=False)
    f_steps: int = setting(1, "steps of F in an iteration that has any", paper=4, high=100)
    f_width: int = setting(16, "channels of F's first layer", paper=64, low=1, high=256)
    f_kernel: int = setting(3, "size of F's up-convolutions", paper=5, choices=(3, 5))
    f_recolour: bool = setting(True, "F corrects a recoloured copy of the content image", paper=False)
    f_momentum: float = setting(0.5, "beta1 of F's Adam", paper=0.0, high=0.99)
    f_warmup: int = setting(0, "steps of F as an autoencoder before the first iteration, for --no-f-recolour")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reuse and self.mixing:
            raise UserError("--mixing needs --no-reuse, since a mixed image has no single latent to pair by")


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

    precision = torch.float32

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        c1, c2, c4 = width, 2 * width, 4 * width
        self.content_convs = nn.Sequential(ReflectConv(3, c1, 7), ReflectConv(c1, c2, 4, 2), ReflectConv(c2, c4, 4, 2))
        self.content_blocks = nn.Sequential(ResBlock(c4), ResBlock(c4))
        halvings = (Conv(a, b, 4, down=True) for a, b in pairwise([c1, c2, c4, c4, c4]))
        self.style_convs = nn.Sequential(Conv(3, c1, 7), *halvings)
        self.style_out = nn.Linear(c4, 64)
        self.mlp = nn.Sequential(nn.Linear(64, c4), nn.ReLU(), nn.Linear(c4, c4), nn.ReLU(), nn.Linear(c4, 8 * c4))
        self.blocks = nn.ModuleList([ResBlock(c4), ResBlock(c4)])
        self.ups = nn.ModuleList([UpConv(c4, c2, kernel, bias=False), UpConv(c2, c1, kernel, bias=False)])
        self.to_rgb = ReflectConv(c1, 3, 7, bias=True)
        self.target_style = nn.Buffer(torch.zeros(1, 64))  # the mean over G_T's images, for `translate --quick`

    def E_C(self, images: Tensor) -> Tensor:
        x = channels_last(images, self.precision)
        for conv in self.content_convs:
            x = instance_norm(conv(x)).relu_()
        return self.content_blocks(x)  # (B, 4 width, H / 4, W / 4)

    def E_S(self, images: Tensor) -> Tensor:
        return self.style_out(self.style_convs(channels_last(images, self.precision)).float().mean((2, 3)))  # (B, 64)

    def Dec(self, content: Tensor, style: Tensor) -> Tensor:
        return self.to_rgb(instance_norm(self.expand(content, style)).relu_()).tanh()

    def expand(self, content: Tensor, style: Tensor) -> Tensor:
        """Most of the decoder: AdaIN gives the content the style, and two convolutions bring it to the image's size."""
        styles = self.mlp(style).chunk(4, 1)
        x = self.blocks[1](self.blocks[0](content, *styles[:2]), *styles[2:])
        return self.ups[1](instance_norm(self.ups[0](x)).relu_())  # (B, width, H, W)

    def forward(self, content_images: Tensor, style_images: Tensor | None = None) -> Tensor:
        style = self.target_style if style_images is None else self.E_S(style_images)
        return self.Dec(self.E_C(content_images), style)


# ======================================================================================================================
# LPIPS and the discriminators' heads
# ======================================================================================================================

VGG16 = {"repo_id": "timm/vgg16.tv_in1k", "revision": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"}


class LPIPS(nn.Module):
    """LPIPS on VGG16 (Zhang et al. 2018), in two halves so that an image's features are taken once."""

    def __init__(self) -> None:
        super().__init__()
        import lpips  # slow to import, and `sample` does not need it

        with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # no random weights are ever made
            model = lpips.LPIPS(net="vgg", pnet_rand=True, pretrained=False, verbose=False)
        trunk = checkpoints.pretrained(**VGG16, prefix="features.")
        model.net.load_state_dict({key: trunk[key.partition(".")[2]] for key in model.net.state_dict()}, assign=True)
        weights = torch.load(str(files(lpips) / "weights/v0.1/vgg.pth"), map_location="cpu", weights_only=True)
        self.scaling, self.vgg = model.scaling_layer, nn.ModuleList(model.net.children())
        self.weights = nn.ParameterList(weights[f"lin{i}.model.1.weight"].flatten() for i in range(5))
        self.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def blocks(self, images: Tensor, depth: int) -> Iterator[Tensor]:
        """The outputs (B, C, H, W) of VGG's first blocks."""
        x = channels_last(self.scaling(images), next(self.vgg.parameters()).dtype)
        for block in self.vgg[:depth]:
            yield (x := block(x))

    def features(self, images: Tensor, depth: int = 5) -> list[Tensor]:
        """Layers (B, H, W, C), normalised and weighted so that LPIPS is their squared Euclidean distance."""
        features = []
        for x, weight in zip(self.blocks(images, depth), self.weights, strict=False):
            x, scale = x.permute(0, 2, 3, 1), (weight / x[0, 0].numel()).sqrt().to(x.dtype)
            features.append(x * (x.norm(dim=3, keepdim=True) + 1e-10).reciprocal() * scale)
        return features

    def forward(self, a: list[Tensor], b: list[Tensor]) -> Tensor:
        """The mean distance over a batch, from two lists of features."""
        layers = [fn.mse_loss(x, y, reduction="sum").float() for x, y in zip(a, b, strict=True)]
        return torch.stack(layers).sum() / len(a[0])


class Batch(NamedTuple):
    """Images as the losses see them. `Trainer.look` makes one."""

    view: Tensor  # (B, 3, H, W), for the discriminators
    images: Tensor  # the same at 256 px or less, for F
    features: list[Tensor]  # their LPIPS features
    crops: list[Tensor]  # those of a small crop of each, where the view lacks some of their detail

    def detach(self) -> "Batch":
        features, crops = [x.detach() for x in self.features], [x.detach() for x in self.crops]
        return Batch(self.view.detach(), self.images.detach(), features, crops)


class DPatches(nn.Module):
    """The paper's, from Ojha et al.: a head on D's 32 px block, where a logit sees about a third of the width."""

    def __init__(self, D: "Discriminator") -> None:
        super().__init__()
        self.depth = max(len(D.blocks) - 3, 0)
        self.conv = Conv(D.channels[-1 - self.depth], 1, 3)

    def forward(self, D: "Discriminator", images: Tensor) -> Tensor:
        x = D.blocks[: self.depth](D.from_rgb(channels_last(images, D.precision)))
        return self.conv(D.get_submodule(f"blocks.{self.depth}.conv1")(x)).flatten(1).float()  # (B, patches)


class Head(nn.Sequential):
    """A logit for each position of a layer (B, H, W, C). It learns sooner with each channel standardised."""

    def __init__(self, examples: Tensor) -> None:
        super().__init__(Conv(examples.shape[3], 64, 1), Conv(64, 1, 1, activate=False))
        variance, mean = torch.var_mean(examples.float(), (0, 1, 2))
        floor = 0.05 * variance.mean()  # some channels are silent in all the examples
        self.mean, self.scale = nn.Buffer(mean), nn.Buffer((variance + floor).rsqrt())

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(((x - self.mean.to(x)) * self.scale.to(x)).permute(0, 3, 1, 2)).flatten(1).float()


class VGGPatches(nn.Module):
    """The default's: a small head on each LPIPS layer but the first. VGG knows more of pictures than ten can teach."""

    def __init__(self, examples: list[Tensor]) -> None:
        super().__init__()
        self.heads = nn.ModuleList(map(Head, examples[1:]))

    def forward(self, features: list[Tensor]) -> Tensor:
        logits = [head(x) for head, x in zip(self.heads, features[1:], strict=True)]
        return torch.cat([x.repeat(1, 4**level) for level, x in enumerate(logits)], 1)  # each layer counts the same


# ======================================================================================================================
# The equations. S is a batch of G_S(z), and T is G_T(z) for the same z
# ======================================================================================================================


def reconstruction(F: Translator, lpips: LPIPS, S: Batch, T: Batch, *terms: str) -> Tensor:
    """A sum of terms, in which "TS" is E[LPIPS(F(T, S), S)]: S rebuilt from T's content and its own style."""
    batches = {"S": S, "T": T}
    content = {name: F.E_C(batch.images) for name, batch in batches.items()}  # each image is encoded once
    style = {name: F.E_S(batch.images) for name, batch in batches.items()}
    rebuilt = (F.Dec(content[term[0]], style[term[1]]) for term in terms)
    errors = [lpips(lpips.features(x), batches[term[1]].features) for x, term in zip(rebuilt, terms, strict=True)]
    return torch.stack(errors).sum()


# Eq. 1-2: each image of a pair is rebuilt from the other's content.
def L_rec(F: Translator, lpips: LPIPS, S: Batch, T: Batch) -> Tensor:
    return reconstruction(F, lpips, S, T, "TS", "ST")


# Eq. 5-8, L'_rec: the same, and each image from itself.
def L_rec_prime(F: Translator, lpips: LPIPS, S: Batch, T: Batch) -> Tensor:
    return reconstruction(F, lpips, S, T, "TS", "ST", "SS", "TT")


# Eq. 4, L_adv, summed over the discriminators' logits. softplus(-x) is -log(sigmoid(x)).
def L_G(logits: list[Tensor]) -> Tensor:
    return torch.stack([fn.softplus(-x).mean() for x in logits]).sum()


# Eq. 4 prints L_D with its sign and roles garbled. This is the usual loss, which the authors train with.
def L_D(logits: list[Tensor], real: bool) -> Tensor:
    return torch.stack([fn.softplus(-x if real else x).mean() for x in logits]).sum()


# ======================================================================================================================
# One iteration (section III-C)
# ======================================================================================================================


@contextmanager
def unfrozen(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Every network is frozen but in such a block, so no gradient is computed for one that is not being trained."""
    parameters = [p.requires_grad_() for p in parameters]
    yield
    for p in parameters:
        p.requires_grad_(False)


@contextmanager
def updating(*optimisers: torch.optim.Optimizer) -> Iterator[None]:
    """Unfreezes the optimisers' weights for the block, and steps them at its end."""
    with unfrozen(p for optimiser in optimisers for group in optimiser.param_groups for p in group["params"]):
        yield
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


class Plan(NamedTuple):
    """What one iteration does. It depends on the step's number alone, so a GPU can record each kind once."""

    image_level: bool
    patch_level: bool
    scale: int  # the size of the image from which detail is cropped; 0 for none
    reconstruct: bool
    r1: bool
    path_length: bool
    steer: bool


class Trainer(nn.Module):
    """Eq. 3, by alternating steps of D, G_T and F."""

    def iterate(self, plan: Plan) -> None:
        s, opt, log = self.settings, self.optimisers, self.log
        judge = partial(self.judge, plan)
        if plan.r1:
            self.step_R1(plan)
        real, fake, pair = self.batches(plan)

        # Step 1: D learns to tell the pictures from G_T's images (eq. 4).
        with updating(opt["D"], opt["patches"]):
            log("D", L_D(judge(fake().detach()), real=False) + L_D(judge(real()), real=True)).backward()

        # Step 2: G_T takes their style from D, and keeps G_S's content through F (eq. 3).
        with updating(opt["G"]):
            L_adv = log("G", L_G(judge(fake())))
            L_content = log("rec", self.lambda1 * self.content_loss(*pair())) if plan.reconstruct else 0
            (L_adv + L_content).backward()
        if plan.path_length:
            self.step_path_length()

        # Step 3: F learns to separate content from style (eq. 5-8). Adam would cancel lambda2, so there is none.
        for _ in range(s.f_steps if plan.reconstruct else 0):
            with updating(opt["F"]):
                S, T = pair()
                log("F", self.translator_loss(S, T.detach())).backward()

        update_average(self.G_ema, self.G_T, s.average)  # the result is this running average of G_T
        if plan.steer:
            self.steer()

    def content_loss(self, S: Batch, T: Batch) -> Tensor:
        return L_rec(self.F, self.lpips, S, T)

    def translator_loss(self, S: Batch, T: Batch) -> Tensor:
        return L_rec_prime(self.F, self.lpips, S, T)

    def judge(self, plan: Plan, batch: Batch) -> list[Tensor]:
        """The logits of each discriminator that this iteration uses: on whole images, on patches, and on detail."""
        logits = [self.D(batch.view)] if plan.image_level else []
        if plan.patch_level:
            on_vgg = self.settings.patches == "vgg"
            logits.append(self.patches(batch.features) if on_vgg else self.patches(self.D, batch.view))
        if plan.scale:
            logits += 2 * [self.details[str(plan.scale)](batch.crops)]  # counted twice, as the scales take turns
        return logits

    def look(self, images: Tensor, features: bool = True, crop: Callable[[Tensor], Tensor] | None = None) -> Batch:
        """VGG sees a fixed number of pixels, so a view of a fixed size makes each loss mean the same at any size."""
        view = shrink(images, self.settings.view)
        small = shrink(view, 256)  # the paper has no larger images
        crops = self.lpips.features(crop(images), CROP_DEPTH) if crop else []
        return Batch(view, small, self.lpips.features(small) if features else [], crops)

    def batches(self, plan: Plan) -> tuple[Callable[[], Batch], Callable[[], Batch], Callable[[], tuple[Batch, Batch]]]:
        """Three functions that give the steps their images: real ones, G_T's, and a pair (S, T)."""
        s, on_vgg = self.settings, self.settings.patches == "vgg"
        crop = random_crop(plan.scale, s.view, s.batch, self.device) if plan.scale else None

        def real() -> Batch:
            return self.look(real_batch(self.images, s.batch), on_vgg, crop)

        def fake(z: Tensor, features: bool = on_vgg) -> Batch:
            mixing = 0 if plan.image_level and s.anchors else s.mixing
            return self.look(self.G_T.synthesise(mix(self.G_T, self.G_T.styles(z), mixing)), features, crop)

        def pair(z: Tensor) -> tuple[Batch, Batch]:
            return self.look(self.G_S(z)), self.look(self.G_T(z))

        if not s.reuse:  # the paper draws fresh latents each time
            return real, lambda: fake(self.latents(plan)), lambda: pair(self.latents())
        with unfrozen(self.G_T.parameters()):  # the default draws once, and keeps the graph for step 2
            T = fake(z := self.latents(plan), on_vgg or plan.reconstruct)
        return real, lambda: T, cache(lambda: (self.look(self.G_S(z)), T))

    def latents(self, plan: Plan | None = None) -> Tensor:
        """Random z. The paper's image-level D sees only those near an anchor, so that it cannot make all z copy."""
        z = torch.randn(self.settings.batch, self.G_S.z_dim, device=self.device)
        if plan and plan.image_level and self.settings.anchors:
            return self.anchors[torch.randint(len(self.anchors), (len(z),), device=self.device)] + 0.1 * z
        return z

    def plan(self, step: int) -> Plan:
        s, scales = self.settings, [int(scale) for scale in self.details] or [0]
        return Plan(
            image_level=step % s.image_every == 0,
            patch_level=step % s.image_every != 0 or s.patches == "vgg",
            scale=scales[step % len(scales)],
            reconstruct=(step + 1) % s.rec_every == 0,
            r1=s.r1 > 0 and step % 16 == 0,
            path_length=s.path_length > 0 and step % 4 == 0,
            steer=step % 16 == 0,
        )

    def __init__(self, G: "Generator", D: "Discriminator | None", images: Tensor, settings: Settings) -> None:
        super().__init__()
        s = self.settings = settings
        self.device, size = choose_device(s.device), min(G.size, s.view)
        self.G_S, self.G_T, self.G_ema = copy.deepcopy(G).train(), copy.deepcopy(G).train(), copy.deepcopy(G).eval()
        narrow = [min(512 >> level, 256) for level in range(size.bit_length() - 2)]  # 256 at 4 px, to 32 at 64 px
        self.D = copy.deepcopy(D) if D and D.size == size else Discriminator(G.channels if size == G.size else narrow)
        self.F = (RecolouringTranslator if s.f_recolour else Translator)(s.f_width, s.f_kernel)
        self.lpips = LPIPS()
        self.images = images.to(self.device)  # (N, 3, H, W), uint8
        self.anchors = nn.Buffer(torch.randn(len(images), G.z_dim))
        self.lambda1 = nn.Buffer(torch.tensor(s.lambda1))
        self.pace = nn.Buffer(torch.ones(()))  # the share of its learning rate that G_T takes; see `prepare`
        self.mean_length = nn.Buffer(torch.zeros(()))  # for the path-length penalty
        logged = ("D", "R1", "G", "rec", "path", "F", "likeness", "lambda1")
        self.losses = {name: torch.zeros((), device=self.device) for name in logged}

        self.requires_grad_(False).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        precision = choose_precision(s.precision, self.device)
        self.G_S.precision = self.G_T.precision = self.D.precision = self.F.precision = precision
        self.lpips.vgg.to(precision)

        # The heads come last: those on VGG take their statistics from some pictures and some of the source's images.
        x = torch.cat([to_float(self.images[:12]), *map(self.G_S, fixed_latents(self.G_S, 4).split(1))])
        self.patches = VGGPatches(self.look(x).features) if s.patches == "vgg" else DPatches(self.D)
        self.details = nn.ModuleDict()
        for scale in (2**n for n in range(size.bit_length(), G.size.bit_length())):  # the sizes above the view's
            crop = random_crop(scale, size, len(x), self.device)
            self.details[str(scale)] = VGGPatches(self.look(x, features=False, crop=crop).crops)
        self.requires_grad_(False).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def log(self, name: str, value: Tensor) -> Tensor:
        self.losses[name].copy_(value.detach())
        return value

    # ------------------------------------------------------------------------------------------------------------------
    # Not in the paper: where G_T starts, how fast it learns, and the weight of L_rec
    # ------------------------------------------------------------------------------------------------------------------

    def prepare(self) -> None:
        """Before the first iteration: move G_T toward a domain that G_S can draw, and go gently in a near one."""
        s = self.settings
        if s.shift or s.settle:
            wanted = to_float(self.images[:12])
            move, gap, reached = fit_shift(self.G_S, lambda images: self.look(images).features, wanted)
            if shifting := reached and s.shift > 0:
                shift_latents(self.G_T, s.shift * move)
                shift_latents(self.G_ema, s.shift * move)
            self.pace.fill_(min(max(gap / FAR, 1 / 4), 1) ** s.settle)  # large steps would only distort a near domain
            shifted = "were shifted toward the pictures" if shifting else "were not shifted"
            print(f"The latents {shifted}, and G_T learns at {float(self.pace):.0%} of its rate.", flush=True)
        for _ in range(s.f_warmup):
            with updating(self.optimisers["F"]):
                x = self.look(self.G_S(self.latents()), features=False).images
                fn.l1_loss(self.F(x, x), x).backward()

    @cached_property
    def optimisers(self) -> dict[str, torch.optim.Optimizer]:
        """Made at first use, when `pace` is known. G_T's layers above the view see few crops, so they step further."""
        s = self.settings
        fine = [p for conv in self.G_T.convs if conv.size > s.view for p in conv.parameters()]  # type: ignore[operator]
        coarse = [p for p in self.G_T.parameters() if all(p is not other for other in fine)]
        heads, rate = [*self.patches.parameters(), *self.details.parameters()], s.lr_g * float(self.pace)
        return {
            "D": adam(self.D.parameters(), s.lr_d, (0.0, 0.9906)),
            "patches": adam(heads, s.lr_d * (4 if s.patches == "vgg" else 1), (0.0, 0.9906)),
            "G": adam(coarse, rate, (0.0, 0.992), {"params": fine, "lr": 6 * rate}),
            "F": adam(self.F.parameters(), 0.0016, (s.f_momentum, 0.992)),
        }

    def steer(self) -> None:
        """No one lambda1 suits all domains, so it is larger while the likeness is below --keep, and smaller above."""
        s, z = self.settings, torch.randn(4, self.G_S.z_dim, device=self.device)  # its own four, whatever the batch
        now = self.log("likeness", likeness(self.look(self.G_S(z)), self.look(self.G_T(z))))
        if s.keep and s.lambda1:
            wanted = s.lambda1 * (8 * (s.keep - now)).exp()
            self.lambda1.mul_((wanted / self.lambda1) ** (1 / 3))  # a part of the way, since four images are noisy
        self.log("lambda1", self.lambda1)

    # ------------------------------------------------------------------------------------------------------------------
    # StyleGAN2's regularisers, each as a step of its own
    # ------------------------------------------------------------------------------------------------------------------

    def step_R1(self, plan: Plan) -> None:
        """The heads on VGG go without, since VGG is frozen and their input is normalised."""
        s = self.settings
        critic = self.D if plan.image_level or s.patches == "vgg" else partial(self.patches, self.D)
        with updating(self.optimisers["D"], self.optimisers["patches"]):
            self.log("R1", s.r1 / 2 * 16 * R1(critic, shrink(real_batch(self.images, s.batch), s.view))).backward()

    def step_path_length(self) -> None:
        s = self.settings
        with updating(self.optimisers["G"]):
            styles = mix(self.G_T, self.G_T.styles(self.latents()[: max(s.batch // 2, 1)]), s.mixing)
            self.log("path", s.path_length * 4 * path_length(self.G_T, styles, self.mean_length)).backward()


# ======================================================================================================================
# What the default recipe adds to the paper
# ======================================================================================================================

CROP_DEPTH = 4  # how many of VGG's blocks read a crop
FAR = 0.06  # the LPIPS between mean features from which a domain counts as far


def shrink(images: Tensor, size: int) -> Tensor:
    return fn.avg_pool2d(images, images.shape[-1] // size) if images.shape[-1] > size else images


def random_crop(scale: int, size: int, batch: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function that shrinks images to `scale` and cuts a square from each: real and fake ones at the same places."""
    centres = torch.randint(scale, (2, batch, 1), device=device)  # drawn so that the edges get their share
    rows, columns = (centres - size // 2).clamp(0, scale - size) + torch.arange(size, device=device)
    index = (rows[:, :, None] * scale + columns[:, None, :]).view(batch, 1, -1).expand(-1, 3, -1)
    return lambda images: shrink(images, scale).flatten(2).gather(2, index).unflatten(2, (size, size))


class RecolouringTranslator(Translator):
    """A short run gives F too few steps to learn to draw, so this one corrects a recoloured copy of the content.

    The copy is AdaIN on the pixels, along brightness and two axes of hue (Reinhard et al. 2001).
    """

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__(width, kernel)
        self.axes = nn.Buffer(fn.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]])))
        self.from_pixels, self.last_style = ReflectConv(3, width, 3), nn.Linear(6 + 64, 2 * width)
        self.target_style = nn.Buffer(torch.zeros(1, 6 + 64))
        for p in self.to_rgb.parameters():  # no correction at first
            nn.init.zeros_(p)

    def colours(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The pixels, normalised, and the means and deviations (B, 6) that this removed."""
        x = torch.einsum("ac,bchw->bahw", self.axes, images)
        variance, mean = torch.var_mean(x, (2, 3), keepdim=True)
        deviation = (variance + 0.001).sqrt()
        return (x - mean) / deviation, torch.cat([mean, deviation], 1).flatten(1)

    def E_C(self, images: Tensor) -> Tensor:  # the pixels travel as 48 more channels of the content code
        return torch.cat([fn.pixel_unshuffle(self.colours(images)[0], 4), super().E_C(images)], 1)

    def E_S(self, images: Tensor) -> Tensor:
        return torch.cat([self.colours(images)[1], super().E_S(images)], 1)

    def Dec(self, content: Tensor, style: Tensor) -> Tensor:
        pixels, code = fn.pixel_shuffle(content[:, :48], 4), channels_last(content[:, 48:], self.precision)
        recoloured = torch.einsum(
            "ac,bahw->bchw", self.axes, pixels * style[:, 3:6, None, None] + style[:, :3, None, None]
        )
        x = self.expand(code, style[:, 6:]) + self.from_pixels(pixels.to(code.dtype))
        return recoloured + self.to_rgb(instance_norm(x, self.last_style(style)).relu_())


def likeness(S: Batch, T: Batch) -> Tensor:
    """The correlation between how G_S's images differ from each other and how G_T's do. A common style drops out."""
    s, t = (as_rows(batch.features) for batch in (S, T))
    return fn.cosine_similarity((s - s.mean(0)).flatten(), (t - t.mean(0)).flatten(), dim=0)


def as_rows(features: list[Tensor]) -> Tensor:
    """One row for each image. LPIPS is the squared distance between rows."""
    return torch.cat([layer.flatten(1) for layer in features], 1).float()


def fit_shift(G: "Generator", features: Callable[[Tensor], list[Tensor]], wanted: Tensor) -> tuple[Tensor, float, bool]:
    """A generator of faces knows the shape of a baby's better than ten pictures can teach it.

    Returns the move of z that brings the mean features of G's images nearest to the pictures', the gap that is left,
    and whether that is within the standard error of the pictures' mean.
    """
    variance, mean = torch.var_mean(as_rows(features(torch.cat([wanted, wanted.flip(3)]))), 0)
    move, gaps = mean.new_zeros(G.z_dim, requires_grad=True), []
    for length in progress(np.linspace(0.7, 0, 60, endpoint=False).tolist(), "Shifting z"):
        errors = as_rows(features(G(torch.randn(4, G.z_dim, device=move.device) + move))) - mean
        # Only the 12 products of two different images' errors count, so that variety costs nothing.
        gap = (errors.sum(0).square().sum() - errors.square().sum()) / 12
        (gradient,) = torch.autograd.grad(gap + 0.0005 * move.square().sum(), move)
        move.detach().sub_(length * fn.normalize(gradient, dim=0))
        gaps.append(gap.detach())
    left = float(sum(gaps[-30:]) / 30)
    return move.detach(), left, left < float(variance.sum()) / max(len(wanted), 8)  # with fewer, any domain would pass


@torch.no_grad()
def shift_latents(G: "Generator", move: Tensor) -> None:
    """Have G's first layer replace z's part along `move` by `move`, so that every latent ends up equally far along."""
    first, direction = G.mapping[0], fn.normalize(move, dim=0)
    assert isinstance(first, Linear)
    first.bias.add_(first.gain / first.rate * first.weight @ move)
    first.weight.sub_(torch.outer(first.weight @ direction, direction))


# ======================================================================================================================
# StyleGAN2 (Karras et al. 2020): its training, and its networks
#
# Weights are float32. A network's `precision` is that of its activations; images and logits are float32 again.
# ======================================================================================================================

BLUR_UP = tuple(2 * tap for tap in BLUR)  # makes up for the zeros that upsampling inserts


def R1(critic: Callable[[Tensor], Tensor], real: Tensor) -> Tensor:
    """The squared gradient of an image's mean logit (Mescheder et al. 2018)."""
    real = real.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(critic(real).mean(1).sum(), real, create_graph=True)
    return gradient.square().sum((1, 2, 3)).mean()


def path_length(G: "Generator", styles: Tensor, mean_length: Tensor) -> Tensor:
    """StyleGAN2's penalty on uneven |J^T y|. Updates the running `mean_length` in place."""
    images = G.synthesise(styles)
    (gradient,) = torch.autograd.grad((images * torch.randn_like(images)).sum() / G.size, styles, create_graph=True)
    lengths = gradient.square().sum(2).mean(1).sqrt()
    mean_length.lerp_(lengths.detach().mean(), 0.01)
    return (lengths - mean_length).square().mean()


def mix(G: "Generator", styles: Tensor, chance: float) -> Tensor:
    """Style mixing: with this chance, the layers after a random one take fresh latents' styles."""
    if not chance:
        return styles
    device = styles.device
    after = torch.arange(G.n_styles, device=device)[:, None] >= torch.randint(1, G.n_styles, (), device=device)
    fresh = G.styles(torch.randn(len(styles), G.z_dim, device=device))
    return torch.where(after & (torch.rand((), device=device) < chance), fresh, styles)


def real_batch(images: Tensor, batch: int) -> Tensor:
    """Random training images, half of them mirrored."""
    x = to_float(images[torch.randint(len(images), (batch,), device=images.device)])
    return torch.where(torch.rand(batch, 1, 1, 1, device=x.device) < 0.5, x.flip(3), x)


@torch.no_grad()
def update_average(G_ema: nn.Module, G: nn.Module, decay: float) -> None:
    torch._foreach_lerp_(list[Tensor](G_ema.parameters()), list[Tensor](G.parameters()), 1 - decay)


def adam(
    parameters: Iterable[Tensor], lr: float, betas: tuple[float, float], *groups: dict[str, Any]
) -> torch.optim.Adam:
    first = list(parameters)
    return torch.optim.Adam([{"params": first}, *groups], lr, betas, fused=True, capturable=first[0].is_cuda)


def channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).contiguous(memory_format=torch.channels_last)


def random_weights(*shape: int, std: float = 1) -> Tensor:
    x = torch.empty(shape)
    return x if x.is_meta else x.normal_(0, std)  # a network that is about to be loaded needs none


class Linear(nn.Module):
    """A dense layer with an equalised learning rate."""

    def __init__(self, c_in: int, c_out: int, activate: bool = False, rate: float = 1, bias: float = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(random_weights(c_out, c_in, std=1 / rate))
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
        self.weight = nn.Parameter(random_weights(c_out, c_in, k, k))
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

    def __init__(self, w_dim: int, c_in: int, c_out: int, size: int, up: bool, clamp: float) -> None:
        super().__init__()
        self.affine = Linear(w_dim, c_in, bias=1)
        self.weight = nn.Parameter(random_weights(c_out, c_in, 3, 3))
        self.bias = nn.Parameter(torch.zeros(c_out))
        self.strength = nn.Parameter(torch.zeros(1))
        self.noise = nn.Buffer(random_weights(1, 1, size, size))
        self.size, self.up, self.clamp, self.gain = size, up, clamp, 1 / math.sqrt(c_in * 9)

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        style = self.affine(w) * self.gain  # (B, c_in)
        demodulation = (style.square() @ self.weight.square().sum((2, 3)).T + 1e-8).rsqrt()  # (B, c_out)
        style, demodulation = style[..., None, None], demodulation[..., None, None]
        # Scaling the activations equals scaling each sample's weights, so do the cheaper. When only a latent is being
        # fitted, the first also spares a gradient for the weights.
        if x[0].numel() < self.LARGE or (style.requires_grad and not self.weight.requires_grad):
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
        self.weight = nn.Parameter(random_weights(3, c_in, 1, 1))
        self.bias = nn.Parameter(torch.zeros(1, 3, 1, 1))
        self.clamp, self.gain = clamp, 1 / math.sqrt(c_in)

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        weights = (self.affine(w) * self.gain)[..., None] * self.weight.flatten(1).T  # (B, c_in, 3)
        rgb = (x.flatten(2).mT @ weights.to(x.dtype)).mT.unflatten(2, x.shape[2:]) + self.bias
        return rgb.clamp(-self.clamp, self.clamp) if self.clamp < math.inf else rgb


class Generator(nn.Module):
    """`widths` are the mapping's, from z to w; `channels` go from 4 px up."""

    precision = torch.float32

    def __init__(self, widths: list[int], channels: list[int], clamp: float = math.inf) -> None:
        super().__init__()
        self.z_dim, self.w_dim, self.channels, self.clamp = widths[0], widths[-1], channels, clamp
        self.size, self.n_styles = 2 << len(channels), 2 * len(channels)
        self.mapping = nn.Sequential(*(Linear(a, b, activate=True, rate=MAPPING_RATE) for a, b in pairwise(widths)))
        self.const = nn.Parameter(random_weights(1, channels[0], 4, 4))
        self.convs = nn.ModuleList([StyledConv(self.w_dim, channels[0], channels[0], 4, False, clamp)])
        for level, (c_in, c_out) in enumerate(pairwise(channels)):
            self.convs.append(StyledConv(self.w_dim, c_in, c_out, 8 << level, True, clamp))
            self.convs.append(StyledConv(self.w_dim, c_out, c_out, 8 << level, False, clamp))
        self.to_rgbs = nn.ModuleList(ToRGB(self.w_dim, c, clamp) for c in channels)
        self.w_avg = nn.Buffer(torch.zeros(self.w_dim))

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
        styles = self.styles(z) if z.ndim == 2 else z  # a projector's w, one for each layer, needs no mapping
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
        self.channels, self.size, self.group, self.clamp = channels, 2 << len(channels), group, clamp
        self.from_rgb = Conv(3, channels[-1], 1, clamp=clamp)
        self.blocks = nn.Sequential(*(DownBlock(a, b, clamp) for a, b in pairwise(channels[::-1])))
        self.conv = Conv(channels[0] + 1, channels[0], 3, clamp=clamp)
        self.dense = Linear(channels[0] * 16, channels[0], activate=True)
        self.out = Linear(channels[0], 1)

    def forward(self, images: Tensor) -> Tensor:
        x = self.blocks(self.from_rgb(channels_last(shrink(images, self.size), self.precision)))
        group = max(n for n in range(1, self.group + 1) if len(x) % n == 0)
        spread = (x.float().unflatten(0, (group, -1)).var(0, correction=0) + 1e-8).sqrt().mean((1, 2, 3), keepdim=True)
        x = torch.cat([x, spread.repeat(group, 1, 4, 4).to(x.dtype)], 1)
        return self.out(self.dense(self.conv(channels_last(x, x.dtype)).flatten(1).float()))  # (B, 1)


def build_networks(content: Any) -> tuple[Generator, Discriminator | None]:
    g, d = checkpoints.networks(content)
    with torch.device("meta"):  # no weights are made until the file's are known to fit
        G, D = Generator(**g.arguments), d and Discriminator(**d.arguments)
    checkpoints.fill(G, {"w_avg": torch.zeros(G.w_dim)} | g.weights)
    if "w_avg" not in g.weights:
        G.w_avg.copy_(G.mean_w())
    if d and D:
        checkpoints.fill(D, d.weights)
    return G, D


def locate(source: str | Path) -> Path:
    return checkpoints.locate(source, check=lambda path: build_networks(read_saved(path)))


def load_networks(source: str | Path) -> tuple[Generator, Discriminator | None]:
    """A checkpoint's generator and, if it has one, discriminator: on the CPU, in eval mode."""
    path = locate(source)
    with reading(source):
        return build_networks(read_saved(path))


# ======================================================================================================================
# Photos: finding the subject, and the latents that draw it
# ======================================================================================================================


class Match(NamedTuple):
    """A square of a picture. The source's own images score 1 on average."""

    score: float
    x: float
    y: float
    side: float


class Framer:
    """Finds the source's subject in a picture, by a template: the mean VGG features of the source's own images."""

    def __init__(self, G: Generator, lpips: LPIPS) -> None:
        self.lpips, self.device, self.templates = lpips, G.const.device, {}
        images = torch.cat([fn.interpolate(G(z), 64, mode="area") for z in fixed_latents(G, 16).split(2)])
        for size, border in ((32, 1), (64, 2)):  # a rough one for whole pictures, and a fine one
            x = self.describe(shrink(torch.cat([images, images.flip(3)]), size), size).mean(0, keepdim=True)
            x = x[..., border:-border, border:-border]
            x = x - x.mean((2, 3), keepdim=True)  # what all positions share tells nothing of the place
            self.templates[size] = x / x.square().sum()

    def describe(self, images: Tensor, size: int) -> Tensor:
        """VGG's third block, and for the fine template its fourth, of unit length: (B, C, H / 4, W / 4)."""
        blocks = list(self.lpips.blocks(images.to(self.device), 3 if size == 32 else 4))[2:]
        return torch.cat([fn.interpolate(fn.normalize(x), blocks[0].shape[2:], mode="bilinear") for x in blocks], 1)

    def scan(self, picture: Image.Image, near: Match, reach: float, size: int = 64) -> Match:
        """Slide a template over the picture, for the best square of `near`'s side within `reach` sides of it."""
        zoom, margin = size / near.side, near.side * (0.5 + reach)
        left, top = max(near.x - margin, 0), max(near.y - margin, 0)
        right, bottom = min(near.x + margin, picture.width), min(near.y + margin, picture.height)
        part = picture.resize(
            (round((right - left) * zoom), round((bottom - top) * zoom)), box=(left, top, right, bottom)
        )
        scores = fn.conv2d(self.describe(to_float(pictures.from_picture(part))[None], size), self.templates[size])
        scores = fn.interpolate(scores, [4 * n - 3 for n in scores.shape[2:]], mode="bicubic", align_corners=True)[0, 0]
        scores = scores[size // 8 : -size // 8, size // 8 : -size // 8] if reach == 0 else scores  # one for each pixel
        row, column = divmod(int(scores.argmax()), scores.shape[1])
        return Match(
            float(scores.max()), left + (column + size * 3 / 8) / zoom, top + (row + size * 3 / 8) / zoom, near.side
        )

    def search(self, picture: Image.Image) -> tuple[Match, Match]:
        """The central square, and the best one."""
        centre = Match(0, picture.width / 2, picture.height / 2, side := float(min(picture.size)))
        best = centre = centre._replace(score=self.scan(picture, centre, reach=0).score)
        while centre.score < 0.85 and side > max(centre.side / 8, 32) and (best.score < 0.6 or side > 0.6 * best.side):
            rough = self.scan(picture, centre._replace(side=side), reach=math.inf, size=32)  # from large to small
            best, side = max(best, self.scan(picture, rough, reach=0.2)), side / 2 ** (1 / 3)
        for step in (1.12, 1.06, 1.03) if best is not centre else ():
            sides = min(best.side * step, centre.side), best.side / step
            best = max(best, *(self.scan(picture, best._replace(side=side), reach=0.1) for side in sides))
        return centre, best

    def __call__(self, path: Path, central: Tensor) -> Tensor:
        """The picture's best square, at the size of its central one. That is kept unless another is clearly better."""
        picture = pictures.open_picture(path, draft=True)
        factor = max(min(picture.size) // 512, 1)  # the search needs no more pixels
        centre, best = self.search(picture.reduce(factor))
        if best.score < 0.45:
            tqdm.write(f"{str(path)!r}: the source's subject was not found, so the central square is used", sys.stderr)
        if best.score < max(0.45, centre.score + 0.15):
            return central
        return pictures.square(picture, central.shape[-1], (best.x * factor, best.y * factor, best.side * factor))


@torch.no_grad()
def framed(paths: list[Path], centres: Tensor, G: Generator, lpips: LPIPS, enough: float = math.inf) -> Tensor:
    """The pictures, cropped to their subjects. If `enough` of them have nearly all been fine, the rest are trusted."""
    framer, images, changed = Framer(G, lpips), centres.clone(), 0
    for i in progress(range(len(paths)), "Framing"):
        if i >= enough and changed <= i / 10:
            tqdm.write(f"{i - changed} of {i} pictures kept their central squares, so the rest do too", sys.stderr)
            break
        images[i] = framer(paths[i], centres[i])
        changed += not torch.equal(images[i], centres[i])
    return images


@torch.enable_grad()
def invert(G: Generator, lpips: LPIPS, photos: Tensor, steps: int = 60) -> tuple[Tensor, Tensor]:
    """Latents z, and offsets to each layer's w, with which G draws the photos.

    z is fitted first, since an adapted generator knows what to do with any z. The offsets add what z cannot say.
    """
    photos = shrink(photos, 64)
    wanted, candidates = lpips.features(photos), fixed_latents(G, 256)
    w = G.styles(candidates)[:, 0]
    z = candidates[(w - w.mean(0)).norm(dim=1).argmin()].repeat(len(photos), 1)  # start from a typical face
    offsets = w.new_zeros(len(photos), G.n_styles, G.w_dim)
    fits = adam([z], 0.25, (0.9, 0.99)), adam([offsets], 0.12, (0.9, 0.99))
    for step in progress(range(steps), "Fitting"):
        with updating(*fits[: 1 if step < steps // 3 else 2]):
            images = shrink(G.synthesise(G.styles(z) + offsets * w.std(0)), 64)
            error = lpips(lpips.features(images), wanted) + fn.mse_loss(images, photos)
            (len(photos) * (error + 0.1 * offsets.square().mean())).backward()
    return z, offsets * w.std(0)


# ======================================================================================================================
# Runs
# ======================================================================================================================


@torch.no_grad()
def preview(trainer: Trainer) -> Image.Image:
    """The content of samples.png. This also sets the style that F will translate to."""
    G_S, F, lpips = trainer.G_S.eval(), trainer.F, trainer.lpips
    z, real = fixed_latents(G_S, 10).split(2), shrink(to_float(trainer.images[:50]), 256)
    source, adapted = (torch.cat([shrink(G(part), 256) for part in z]) for G in (G_S, trainer.G_ema))
    G_S.train()
    F.target_style.copy_(F.E_S(shrink(adapted, trainer.settings.view)).mean(0, keepdim=True))
    a, b = (torch.cat([as_rows(lpips.features(x)) for x in shrink(x, 64).split(5)]) for x in (adapted, real))
    rows = [("Source", source), ("Adapted", adapted), ("Nearest training picture", real[torch.cdist(a, b).argmin(1)])]
    rows += [("Source through the translator", F(shrink(source, trainer.settings.view)))]
    rows += [("Training pictures, as cropped", part) for part in real[:20].split(10)]
    return pictures.sheet(rows, max(source.shape[-1], 128))


def result(trainer: Trainer, D: Discriminator | None) -> dict[str, Any]:
    """The content of generator.pt. A D of the generator's full size, as other programs expect, if there is one."""
    networks = checkpoints.export(trainer.G_ema, D if D and trainer.D.size < D.size else trainer.D)
    translator = {key: x.cpu().contiguous() for key, x in trainer.F.state_dict().items()}
    extras = {"source": checkpoints.export(trainer.G_S), "translator": translator, "settings": asdict(trainer.settings)}
    return networks | extras


def run_folder(s: Settings) -> Path:
    target = Path(os.path.abspath(os.path.expanduser(s.target)))
    out = Path(s.out or Path("runs", target.stem if target.is_file() else target.name)).expanduser()
    if out.resolve().is_relative_to(target.resolve()):
        raise UserError(f"{out} is inside --target, among the pictures; choose another --out")
    return out


def read_target(paths: list[Path], size: int, draft: bool) -> tuple[list[Path], Tensor, str]:
    """The distinct pictures and their central squares, in an order that names do not affect, and a checksum of all."""
    images = pictures.read_images(paths, size, draft)
    digests = [digest([image]) for image in images]
    order = sorted(range(len(images)), key=digests.__getitem__)
    distinct = list({digests[i]: i for i in order}.values())
    return [paths[i] for i in distinct], images[distinct], digest(images[i] for i in order)


@torch.inference_mode(False)
@torch.enable_grad()
def adapt(source: str | Path, target: str | Path, *, trainer: type[Trainer] = Trainer, **settings: Any) -> Generator:
    """Adapt a generator to some pictures, or continue doing so, and return it as `load_networks` would."""
    given = {"source": source, "target": target, **settings}
    s = Settings(**given)
    device, paths, out = choose_device(s.device), pictures.find_images(s.target), run_folder(s)
    with claimed(out) as run:
        s = Settings(**{key: x for key, x in run.stored.items() if key != "trainer"} | given)  # a run keeps its own
        if s.batch == 1 and s.keep and not run.step:
            raise UserError("--batch 1 is too noisy for --keep to hold the content; use --batch 2, or add --keep 0")
        G, D = load_networks(s.source)
        if locate(s.source).resolve() in {path.resolve() for path in out.glob("generator*.pt")}:
            raise UserError(f"this run would overwrite its own input in {out}; choose another --out")
        paths, images, checksum = read_target(paths, G.size, draft=s.frame == "auto")

        # A run continues only with the networks, pictures, trainer and settings that it began with.
        identity = {key: x for key, x in asdict(s).items() if key not in ("out", "device", "save_every")}
        identity |= {"source": digest([*G.parameters(), *(D.parameters() if D else ())]), "target": checksum}
        identity["trainer"] = "/".join(kind.__name__ for kind in trainer.__mro__ if issubclass(kind, Trainer))
        run.identify(identity)

        precision = str(choose_precision(s.precision, device)).removeprefix("torch.")
        print(f"{len(paths)} image{'s' * (len(paths) > 1)}, {G.size} px, {device}, {precision}, {backend(device)}")
        if run.step:
            print(f"Continuing from step {run.step}, with the run's own settings, to step {max(s.steps, run.step)}.")
            if "anchors" in (weights := run.state.get("weights", {})):  # before format 4, copies had one each
                weights["anchors"] = weights["anchors"][: len(paths)]
        elif not D or D.size != min(G.size, s.view):
            print(f"The source has no discriminator for {min(G.size, s.view)} px, so a fresh one is used.")
        if s.frame == "auto":
            images = framed(paths, images, G.to(device), LPIPS().to(device), enough=50)
        with seeded(s.seed, device):
            training = trainer(G, D, images, s)
            run.train(training, partial(preview, training), partial(result, training, D))
    print(f"Step {run.step}: see {out / 'samples.png'}; the generator is {out / 'generator.pt'}")
    return load_networks(out / "generator.pt")[0]


# ======================================================================================================================
# Commands
# ======================================================================================================================

STRENGTH = "0 is the source, 1 the adapted generator"
RENEW = "If it is from an earlier release, its run's own command writes it anew with them."


@dataclass(kw_only=True)
class SampleOptions(Options):
    """Write a generator's images as 00000.png, 00001.png and so on."""

    out: str = setting(MISSING, "the folder for the images")
    count: int = setting(16, "how many", low=1, high=pictures.MAX_IMAGES)
    seed: int = setting(0, "decides the latents", high=2**32 - 1)
    strength: float = setting(1.0, STRENGTH, high=1.5)
    truncation: float = setting(1.0, "below 1, images are cleaner and less varied", high=2)
    latents: str = setting("", "a file of z, w or per-layer w, in place of --count and --seed")
    interpolate: bool = setting(False, "write interpolation.gif, a loop through the latents, instead")
    beside: str = setting("", "a second checkpoint, such as the source, to show on the left")


@dataclass(kw_only=True)
class TranslateOptions(Options):
    """Redraw photos in the target's style, with a run's generator.pt."""

    out: str = setting(MISSING, "the folder for the results, each named after its photo")
    strength: float = setting(1.0, STRENGTH, high=1.5)
    frame: str = setting("auto", "crop to the subject, or to the centre", choices=("auto", "centre"))
    quick: bool = setting(False, "use the translator F alone, which is faster and much rougher")
    photos: list[str] = setting(MISSING, "pictures, or folders of them")


def load_result(source: str, strength: float, device: torch.device) -> tuple[Generator, Generator | None, Any]:
    """A file's generator at this strength, the source that it came from if the file has that, and all its content."""
    path = locate(source)
    with reading(source):
        content = read_saved(path)
        G, has_source = build_networks(content)[0].to(device), "pir_format" in content and "source" in content
        G_S = build_networks(content["source"])[0].to(device) if has_source else None
        if strength != 1:
            if G_S is None:
                raise UserError(f"--strength needs the source's weights, which it lacks. {RENEW}")
            G.load_state_dict({key: x.lerp(G.state_dict()[key], strength) for key, x in G_S.state_dict().items()})
    return G.requires_grad_(False), G_S and G_S.requires_grad_(False), content


@torch.no_grad()
def sample(options: SampleOptions) -> None:
    device = choose_device(options.device)
    new_files(options.out, [])
    G = load_result(options.source, options.strength, device)[0]
    generators = [load_networks(options.beside)[0].to(device), G] if options.beside else [G]
    if (generators[0].z_dim, generators[0].size) != (G.z_dim, G.size):
        raise UserError("--beside must have the same latent size and image size as --source")
    latents = read_latents(options.latents, G) if options.latents else fixed_latents(G, options.count, options.seed)
    if options.interpolate:  # 20 frames from each to the next. G normalises z, so a straight line follows the sphere
        if not 2 <= len(latents) <= 64:
            raise UserError(f"--interpolate takes 2 to 64 latents, not {len(latents)}")
        latents = torch.stack([latents.lerp(latents.roll(-1, 0), i / 20) for i in range(20)], 1).flatten(0, 1)
    parts = progress(latents.split(batch_size(G.size, device)), "Drawing")
    images = (torch.cat([generator(part, options.truncation) for generator in generators], 3) for part in parts)
    if options.interpolate:
        pictures.write_animation(images, *new_files(options.out, ["interpolation.gif"]))
    else:
        pictures.write_images(images, new_files(options.out, [f"{i:05}.png" for i in range(len(latents))]))


@torch.no_grad()
def translate(options: TranslateOptions) -> None:
    device, photos = choose_device(options.device), dict[str, Path]()
    for photo in (path for target in options.photos for path in pictures.find_images(target)):
        if (other := photos.setdefault(photo.stem.casefold(), photo)) != photo:
            raise UserError(f"{other} and {photo} would both become {photo.stem}.png; rename one")
    paths = new_files(options.out, [f"{photo.stem}.png" for photo in photos.values()])
    G, G_S, content = load_result(options.source, options.strength, device)
    if "translator" not in content:
        raise UserError(f"{options.source}: it has no translator; use the generator.pt of a PIR run")
    s, lpips = content["settings"], LPIPS().to(device)
    size = min(G.size, 64 if G_S and not options.quick else min(s["view"], 256))
    images = pictures.read_images([*photos.values()], size, draft=options.frame == "auto")
    if options.frame == "auto":
        images = framed([*photos.values()], images, G_S or G, lpips)
    if not G_S and not options.quick:
        print(f"{options.source} lacks the source's weights, so this is --quick. {RENEW}", file=sys.stderr)
    F = (RecolouringTranslator if s["f_recolour"] else Translator)(s["f_width"], s["f_kernel"]).to(device)
    with reading(options.source):
        F.load_state_dict(content["translator"])

    def redraw(photos: Tensor) -> Tensor:
        if options.quick or not G_S:
            return photos.lerp(F(photos), options.strength)
        z, offsets = invert(G_S, lpips, photos)  # fitted in the source, and drawn by the adapted generator
        return G.synthesise(G.styles(z) + offsets)

    parts = progress(images.split(batch_size(G.size, device)), "Translating")
    pictures.write_images((redraw(to_float(part.to(device))) for part in parts), paths)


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
            adapt(**parse(Settings, rest, "pir"))


if __name__ == "__main__":
    main()

"""The two rivals of the paper's figure 6 that leave the generator alone, and restyle each image that it draws."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

import pir
from bench.baselines import FineTuning
from stylegan2_ops.pictures import to_float


class Restyling(FineTuning):
    """G_ema stays the source, and hands its images to `restyle`."""

    def prepare(self) -> None:
        self.G_ema.register_forward_hook(lambda _, inputs, images: self.restyle(images, inputs[0]))

    def restyle(self, images: Tensor, z: Tensor) -> Tensor:
        raise NotImplementedError

    def plan(self, step: int) -> Any:
        return None  # all iterations are alike


def moments(x: Tensor) -> Tensor:
    """Each channel's mean, and then its deviation: (B, 2C)."""
    variance, mean = torch.var_mean(x.float(), (2, 3), correction=0)
    return torch.cat([mean, (variance + 1e-5).sqrt()], 1)


class AdaIN(Restyling):
    """Huang and Belongie 2017: a decoder learns to draw VGG features that were given a picture's moments."""

    def prepare(self) -> None:
        super().prepare()
        self.encoder = nn.Sequential(*(layer for block in self.lpips.vgg[:4] for layer in block.children()))[:19]
        self.decoder = nn.Sequential()
        for layer in reversed(self.encoder):  # its mirror image
            if isinstance(layer, nn.Conv2d):
                self.decoder.extend([pir.ReflectConv(layer.out_channels, layer.in_channels, 3, bias=True), nn.ReLU()])
            elif isinstance(layer, nn.MaxPool2d):
                self.decoder.append(nn.Upsample(scale_factor=2))
        self.decoder = self.decoder[:-1].requires_grad_(False).to(self.device)
        for weight in (p for p in self.decoder.parameters() if p.ndim == 4):
            nn.init.kaiming_normal_(weight)  # or its input fades away, and it learns to draw one picture
        self.units = [1.0] * 4
        self.units = [float(x.mean()) for x in self.encode(self.G_S(self.latents()))]  # its VGG has means of 1
        self.optimisers["F"] = pir.adam(self.decoder.parameters(), self.settings.lr_g, (0.9, 0.999))

    def encode(self, images: Tensor) -> list[Tensor]:
        """relu1_1, relu2_1, relu3_1 and relu4_1."""
        x = pir.channels_last(self.lpips.scaling(images), self.G_S.precision)
        layers = [x := self.encoder[start:end](x) for start, end in ((0, 2), (2, 7), (7, 12), (12, 19))]
        return [layer / unit for layer, unit in zip(layers, self.units, strict=True)]

    def restyle(self, images: Tensor, z: Tensor) -> Tensor:
        style = to_float(self.images[z[:, : len(self.images)].argmax(1)])  # the latent picks the picture
        return self.decoder(pir.instance_norm(self.encode(images)[-1], moments(self.encode(style)[-1])))

    def iterate(self, plan: Any) -> None:
        styles = [moments(x) for x in self.encode(pir.real_batch(self.images, self.settings.batch))]
        wanted = pir.instance_norm(self.encode(self.G_S(self.latents()))[-1], styles[-1])
        with pir.updating(self.optimisers["F"]):
            layers = self.encode(self.decoder(wanted))
            style = sum(2 * fn.mse_loss(moments(x), y) for x, y in zip(layers, styles, strict=True))
            self.log("F", fn.mse_loss(layers[-1].float(), wanted.float()) + self.lambda1 * style).backward()


class FUNIT(Restyling):
    """Liu et al. 2019: F, trained adversarially on two classes, the source's images and the pictures."""

    def prepare(self) -> None:
        super().prepare()
        self.F_ema, depth = copy.deepcopy(self.F), len(self.D.blocks) - 1  # patches of an 8 x 8 grid
        self.trunk = nn.Sequential(self.D.from_rgb, *self.D.blocks[:depth])
        self.classes = pir.Conv(self.D.channels[1], 2, 1, activate=False).requires_grad_(False).to(self.device)
        judging = [*self.trunk.parameters(), *self.classes.parameters()]
        self.optimisers["D"] = pir.adam(judging, self.settings.lr_d, (0.0, 0.99))

    def restyle(self, images: Tensor, z: Tensor) -> Tensor:
        style = self.F_ema.E_S(to_float(self.images)).mean(0, keepdim=True)
        return self.F_ema.Dec(self.F_ema.E_C(images), style)

    def critic(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """For a batch of the source's class and then the pictures': each image's logits in its class, and features."""
        x = self.trunk(pir.channels_last(images, self.D.precision))
        source, target = self.classes(x).float().chunk(2)
        return torch.cat([source[:, 0], target[:, 1]]).flatten(1), x.float().mean((2, 3))

    def iterate(self, plan: Any) -> None:
        s, F = self.settings, self.F
        real = torch.cat([self.G_S(self.latents()), pir.real_batch(self.images, s.batch)])
        with pir.unfrozen(F.parameters()):  # each half takes the other's content
            content, style = F.E_C(real), F.E_S(real)
            translated, rebuilt = F.Dec(content.roll(s.batch, 0), style), F.Dec(content, style)

        with pir.updating(self.optimisers["D"]):
            hinge = (1 - self.critic(real)[0]).relu().mean() + (1 + self.critic(translated.detach())[0]).relu().mean()
            self.log("D", hinge + s.r1 * pir.R1(lambda x: self.critic(x)[0], real) / len(real) ** 2).backward()

        with pir.updating(self.optimisers["F"]):
            loss, wanted = self.lambda1 * fn.l1_loss(rebuilt, real), self.critic(real)[1]
            for logits, features in map(self.critic, (translated, rebuilt)):
                loss = loss - logits.mean() / 2 + fn.l1_loss(features, wanted)
            self.log("F", loss).backward()
        pir.update_average(self.F_ema, F, s.average)
